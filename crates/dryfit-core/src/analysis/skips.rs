//! What look-ahead passed over.

use dryfit_trace::{Reading, Skip};

#[derive(Default)]
pub struct Skips {
    pub all: Vec<Skip>,
    pub steps: u64,
    pub batches_read: u64,
    pub batches_unread: u64,
    pub carried_bytes: u64,
    /// Whether the script's counters have been tampered with.
    pub have_begun: bool,
    /// The skip that is under way.
    pub reading: Option<Reading>,
    /// Rises whenever a skip makes progress.
    pub news: u64,
}

impl Skips {
    pub fn read(&mut self, reading: Reading) {
        self.reading = Some(reading);
        self.news += 1;
    }

    pub fn add(&mut self, skip: Skip) {
        self.steps += skip.steps;
        self.batches_read += skip.batches_read;
        self.batches_unread += skip.batches_unread;
        self.carried_bytes += skip.carried_bytes;
        self.all.push(skip);
        self.reading = None;
    }

    /// The bytes per turn that the latest skip carried, and whether those turns were steps.
    pub fn carried_rate(&self) -> Option<(u64, bool)> {
        let last = self.all.last().filter(|skip| skip.carried_bytes > 0)?;
        Some((last.carried_bytes / last.turns.max(1), last.steps > 0))
    }
}
