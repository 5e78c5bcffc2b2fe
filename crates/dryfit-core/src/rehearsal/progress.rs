//! One line on how far a rehearsal has got.

use std::time::Duration;

use crate::analysis::Process;
use crate::report::grouped;
use crate::size;

const BAR_WIDTH: u64 = 20;

/// `goal` is the number of steps that the user asked for.
pub fn of(processes: &[Process], elapsed: Duration, goal: Option<u64>) -> String {
    let seconds = elapsed.as_secs();
    let Some(peak) = processes.iter().filter_map(|process| Some(process.fullest()?.1.peak.allocated)).max()
    else {
        return format!("{seconds} s, waiting for the script to use the GPU");
    };
    let steps = processes.iter().map(|process| process.steps).max().unwrap_or(0);
    let Some(reading) = processes.iter().find_map(|process| process.skips.reading.as_ref()) else {
        let goal = goal.map(|goal| format!(" of {goal}")).unwrap_or_default();
        return format!("{seconds} s, in step {}{goal}, peak {} so far", steps + 1, size::show(peak));
    };
    let batch = grouped(reading.batch);
    let place = match reading.batches.filter(|batches| *batches > 0) {
        Some(batches) => {
            let full = (reading.batch.min(batches) * BAR_WIDTH / batches) as usize;
            format!(
                "[{:.<width$}] batch {batch} of {}",
                "#".repeat(full),
                grouped(batches),
                width = BAR_WIDTH as usize
            )
        }
        None => format!("batch {batch}"),
    };
    let what =
        if reading.trains { format!("step {}", steps + reading.steps + 1) } else { "evaluation".into() };
    format!("{seconds} s, looking ahead {place}, {what}")
}

#[cfg(test)]
mod tests {
    use dryfit_trace::{Event, Reading};

    use super::*;

    #[test]
    fn a_skip_shows_a_bar_and_the_step_that_it_has_reached() {
        let mut process = Process::new(None);
        process.receive(Event::Allocated { device: 0, address: 0, bytes: 1, reserved: 1, thread: 0 });
        process.receive(Event::Step);
        process.receive(Event::Reading(Reading {
            batch: 2500,
            batches: Some(10_000),
            steps: 1249,
            trains: true,
        }));
        assert_eq!(
            of(&[process], Duration::from_secs(9), None),
            "9 s, looking ahead [#####...............] batch 2,500 of 10,000, step 1251"
        );
    }
}
