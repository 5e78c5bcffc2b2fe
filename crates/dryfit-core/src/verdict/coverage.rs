//! How much of the real run a rehearsal stands for, and the doubts that skipping leaves.

use dryfit_trace::Note;

use super::{Judgement, Observation};
use crate::analysis::Process;
use crate::report::{Coverage, Report, counted};

pub fn of(seen: &Observation, judgement: &Judgement) -> Coverage {
    let batches = |process: &Process| match (process.batches, process.backward_passes) {
        (0, 0) => process.forward_passes,
        (0, passes) => passes,
        (batches, _) => batches + process.skips.batches_read,
    };
    let unread = seen.most(|process| process.skips.batches_unread);
    let mut unseen = Vec::new();
    if unread > 0 {
        let batches = counted(unread, "batch", "batches");
        unseen.push(format!("{batches} that there was no time to read (--time-limit gives more)"));
    }
    for note in seen.notes() {
        if let Note::Unseen(text) = note
            && !unseen.contains(text)
        {
            unseen.push(text.clone());
        }
    }
    Coverage {
        steps_run: Some(seen.most(|process| process.steps - process.skips.steps)),
        steps_skipped: seen.most(|process| process.skips.steps),
        batches_seen: Some(seen.most(batches)),
        complete: seen.is_complete() && !matches!(judgement, Judgement::OutOfMemory(..)),
        unseen,
    }
}

/// Skipped batches would have left the allocator's cache in another state.
pub fn close_call(seen: &Observation, report: &Report) -> Option<String> {
    let usable = report.gpu.usable_bytes()?;
    let margin = report.headroom_bytes.or(report.needed_bytes.map(|needed| needed.saturating_sub(usable)))?;
    let has_skipped = seen.processes.iter().any(|process| !process.skips.all.is_empty());
    (has_skipped && (margin < usable / 10 || report.tight == Some(true))).then(|| {
        "This is a close call, and skipping batches changes the allocator's history. --all runs every step.".into()
    })
}

pub fn unseeded(seen: &Observation, judgement: &Judgement) -> Option<String> {
    seen.notes().find(|note| **note == Note::Unseeded)?;
    let lead = "The order of the data isn't seeded";
    let failure = match judgement {
        Judgement::Fits => return Some(format!("{lead}, so a real run will put other rows together.")),
        Judgement::OutOfMemory(_, failure) => failure,
        Judgement::Unknown(..) => return None,
    };
    let chance = match failure.suspect.as_ref().and_then(|suspect| suspect.chance_per_epoch) {
        Some(chance) => format!(" The chance of failing is about {:.0}% per epoch.", chance * 100.0),
        None => String::new(),
    };
    Some(format!("{lead}, so a real run may fail at another step.{chance}"))
}
