//! Seeded randomness that tasks can share.

use std::ops::Range;

use parking_lot::Mutex;
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};

pub(crate) struct Dice(Mutex<SmallRng>);

impl Dice {
    pub fn new(seed: u64) -> Self {
        Self(Mutex::new(SmallRng::seed_from_u64(seed)))
    }

    pub fn roll(&self, range: Range<u64>) -> u64 {
        self.0.lock().random_range(range)
    }

    pub fn percent(&self, chance: u64) -> bool {
        self.roll(0..100) < chance
    }

    pub fn pick<T: Copy>(&self, choices: &[T]) -> T {
        choices[self.roll(0..choices.len() as u64) as usize]
    }

    pub fn millis(&self, range: Range<u64>) -> std::time::Duration {
        std::time::Duration::from_millis(self.roll(range))
    }
}
