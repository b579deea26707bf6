//! The randomness that can change what a worker does, which a simulation must be able to seed.
//! Keys, tokens and nonces never come from here.

use rand::distr::{Distribution, StandardUniform};

#[cfg(feature = "simulation")]
thread_local! {
    static SEEDED: std::cell::RefCell<Option<rand::rngs::StdRng>> = const { std::cell::RefCell::new(None) };
}

/// From now on, this thread's salts, worker ids and pauses follow from `seed`.
#[cfg(feature = "simulation")]
pub fn seed(seed: u64) {
    SEEDED.set(Some(rand::SeedableRng::seed_from_u64(seed)));
}

pub(crate) fn random<T>() -> T
where
    StandardUniform: Distribution<T>,
{
    #[cfg(feature = "simulation")]
    if let Some(drawn) = SEEDED.with_borrow_mut(|seeded| Some(StandardUniform.sample(seeded.as_mut()?))) {
        return drawn;
    }
    rand::random()
}
