//! Host memory, which only `--ram` has judged.

use dryfit_trace::Phase;

use super::Observation;
use super::growth::HORIZON;
use crate::findings::host_memory;
use crate::report::{OutOfMemory, Report, Verdict, grouped};
use crate::size::show;

pub fn add_to(report: &mut Report, seen: &Observation, ram: Option<u64>) {
    let growth: u64 = seen.processes.iter().map(|process| process.host.growth_per_step()).sum();
    report.host_peak_bytes = seen.host_peak.map(|peak| peak.bytes);
    report.host_growth_bytes = seen.host_peak.map(|_| growth);
    let Some(ram) = ram else { return };
    let Some(peak) = seen.host_peak else {
        return withhold(report, "The RAM could not be read from /proc. Rehearse without --ram.".into());
    };
    report
        .caveats
        .push("RAM is sampled, so a brief peak may be missed. A real driver takes some more.".into());
    let (steps, skipped) = (seen.most(|process| process.steps), report.coverage.steps_skipped);
    // Skipped steps added nothing here.
    let full_at = match ram.checked_sub(peak.bytes) {
        None => peak.step,
        Some(room) => match room.checked_div(growth) {
            Some(more) if more < HORIZON => steps - skipped.min(steps) + more + 1,
            _ => return,
        },
    };
    let is_reached = peak.bytes > ram || full_at <= steps;
    if !is_reached && report.ran_to_its_end == Some(true) {
        return;
    }
    let finding = host_memory::find(peak, growth, ram);
    let gpu_fails_at = report.oom.as_ref().and_then(|oom| oom.step);
    if is_reached && report.verdict != Verdict::Unknown && gpu_fails_at.is_none_or(|step| full_at < step) {
        report.findings.insert(0, finding);
        (report.verdict, report.headroom_bytes, report.tight, report.needed_bytes) =
            (Verdict::Oom, None, None, None);
        report.oom = Some(OutOfMemory {
            step: Some(full_at),
            phase: Some(Phase::Other),
            extrapolated: peak.bytes <= ram,
            ..OutOfMemory::default()
        });
        return;
    }
    report.findings.push(finding);
    withhold(
        report,
        format!(
            "What ran fitted, but RAM grows by {} with each step, which fills it at about step {}. Mend the growth, or \
         rehearse with --all.",
            show(growth),
            grouped(full_at)
        ),
    );
}

fn withhold(report: &mut Report, reason: String) {
    if report.verdict == Verdict::Fits {
        (report.verdict, report.reason) = (Verdict::Unknown, Some(reason));
        (report.headroom_bytes, report.tight) = (None, None);
    }
}
