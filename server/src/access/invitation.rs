//! The link that lets whoever started a server into its console, before there are any tokens.

use std::time::{Duration, Instant};

use aws_lc_rs::constant_time::verify_slices_are_equal;
use parking_lot::Mutex;
use waypost_engine::log::Actor;

use super::oidc::random_word;

const LIFE: Duration = Duration::from_secs(15 * 60);

#[derive(Default)]
pub(crate) struct Invitation(Mutex<Option<(String, Actor, Instant)>>);

impl Invitation {
    pub fn issue(&self, name: &str) -> String {
        let actor =
            Actor { name: name.into(), authenticated: true, service: false, roles: vec!["admin".into()] };
        self.0.lock().insert((random_word(), actor, Instant::now())).0.clone()
    }

    pub fn redeem(&self, code: &str) -> Option<Actor> {
        let fits = |(issued, _, at): &mut (String, _, Instant)| {
            at.elapsed() < LIFE && verify_slices_are_equal(issued.as_bytes(), code.as_bytes()).is_ok()
        };
        self.0.lock().take_if(fits).map(|(_, actor, _)| actor)
    }
}
