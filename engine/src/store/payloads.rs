//! A run's payloads in memory.

use crate::Json;

/// By seq. Those between the run's opening and where its workflow last started over may be left out.
#[derive(Default)]
pub(crate) struct Payloads {
    all: Vec<Option<Json>>,
    /// The last seq before those, and how many they are.
    gap: (u64, u64),
}

impl Payloads {
    pub fn push(&mut self, payload: Option<Json>) {
        self.all.push(payload);
    }

    /// The next to be pushed is that of event `seq`.
    pub fn skip_to(&mut self, seq: u64) {
        let last = self.all.len() as u64;
        self.gap = (last, seq.saturating_sub(last + 1));
    }

    pub fn get(&self, seq: u64) -> Option<&Json> {
        self.all.get(self.place(seq)?)?.as_ref()
    }

    pub fn forget(&mut self, seq: u64) {
        self.place(seq).and_then(|place| self.all.get_mut(place)).map(Option::take);
    }

    fn place(&self, seq: u64) -> Option<usize> {
        let (last, length) = self.gap;
        let place = if seq <= last { seq } else { seq.checked_sub(length).filter(|place| *place > last)? };
        usize::try_from(place).ok()?.checked_sub(1)
    }
}
