//! What look-ahead passed over.

use dryfit_trace::{Reading, Skip};

/// As in `lookahead/growth.py`.
const BALLAST_BLOCK: u64 = 64 << 20;

#[derive(Default)]
pub struct Skips {
    pub all: Vec<Skip>,
    pub steps: u64,
    pub batches_read: u64,
    pub batches_unread: u64,
    pub carried_bytes: u64,
    /// Whether a loop with no DataLoader was skipped, so that its batches are unknown.
    pub are_blind: bool,
    /// Of that, what has yet to be allocated.
    ballast_due: u64,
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
        self.ballast_due = skip.carried_bytes;
        self.are_blind |= skip.feed.is_none();
        self.all.push(skip);
        self.reading = None;
    }

    /// Whether a new block is ballast, which is the first thing to be allocated after a skip.
    pub fn takes_as_ballast(&mut self, bytes: u64) -> bool {
        let is_due = self.ballast_due > 0;
        // Ballast comes in whole blocks and one remainder, each of which the allocator may round up.
        self.ballast_due = self.ballast_due.saturating_sub(bytes.min(BALLAST_BLOCK));
        is_due
    }
}
