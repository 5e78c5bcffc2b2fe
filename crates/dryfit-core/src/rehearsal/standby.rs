//! A replay that starts before there is a failure, on a spare core, while look-ahead reads.
//!
//! It repeats the imports and the steps that the first run has finished, and waits there. If a later step
//! fails, only that step is left to replay. If none does, it is dropped.

use std::time::{Duration, Instant};

use crate::analysis::{HostPeak, Process};
use crate::host_memory;

use super::run::{Run, Started};

/// A run that has read for less is likely to end before a second one is ready.
const READING_BEFORE_START: Duration = Duration::from_secs(2);

pub struct Standby<'a> {
    run: Run<'a>,
    started: Option<Started>,
    first_reading: Option<Instant>,
    has_had_its_chance: bool,
}

impl<'a> Standby<'a> {
    pub fn behind(first: &Run<'a>) -> Self {
        let mut run = first.replay(None, Vec::new(), 0);
        run.plan.may_skip = true;
        // Unprotected, the two would write the same files at once.
        let has_had_its_chance = first.unprotected || first.is_silent;
        Self { run, started: None, first_reading: None, has_had_its_chance }
    }

    /// Keeps up with the first run's `processes`.
    pub fn follow(&mut self, processes: &[Process], ram: Option<HostPeak>) {
        let mut on_gpu = processes.iter().filter(|process| process.allocations > 0);
        let (Some(leader), None) = (on_gpu.next(), on_gpu.next()) else { return };
        if leader.skips.reading.is_none() || leader.failures.count > 0 || leader.skips.are_blind {
            return;
        }
        let since = self.first_reading.get_or_insert_with(Instant::now);
        let is_due = !self.has_had_its_chance && since.elapsed() >= READING_BEFORE_START;
        if !is_due && (self.started.is_none() || self.run.plan.waits_after == Some(leader.steps)) {
            return;
        }
        (self.run.plan.skips, self.run.plan.waits_after) = (leader.skips.all.clone(), Some(leader.steps));
        if is_due {
            self.has_had_its_chance = true;
            self.started = ram.filter(has_room_for_another).and_then(|_| self.run.start().ok());
        } else {
            self.started = self.started.take().filter(|started| started.redirect(&self.run).is_ok());
        }
    }

    /// The waiting run, now on its way to do what `replay` would. None if it can't.
    pub fn turn_into(self, replay: &Run) -> Option<Started> {
        let is_behind = self.run.plan.waits_after < replay.replayed_step;
        // A loop with no DataLoader must know of a skip some turns before it.
        let is_alike =
            self.run.machine == replay.machine && replay.plan.skips.iter().all(|skip| skip.feed.is_some());
        self.started.filter(|started| is_behind && is_alike && started.redirect(replay).is_ok())
    }
}

fn has_room_for_another(first: &HostPeak) -> bool {
    let cores = std::thread::available_parallelism().map_or(1, |cores| cores.get() as u64);
    let resident = first.bytes - first.weights;
    cores > first.processes && host_memory::available().is_some_and(|free| free / 2 > resident)
}
