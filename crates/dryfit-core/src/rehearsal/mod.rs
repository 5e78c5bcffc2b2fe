//! Running a command on the virtual GPU.
//!
//! The calling process only reads the trace. A supervisor process starts the command in the
//! sandbox, and ends it and all its children when told to, or when the caller dies.

mod caches;
mod command;
mod environment;
mod folder;
mod progress;
mod run;
mod stopping;
pub mod supervisor;

use std::ffi::OsString;
use std::path::PathBuf;

use dryfit_trace::{MAX_DEVICES, Machine, Plan};

use crate::findings::long_sample;
use crate::report::{Gpu, Report};
use crate::verdict::{self, End, Judgement, Observation};
use crate::{Error, cards, size};
use run::Run;

pub use stopping::Length;

/// What the user asked for.
pub struct Request {
    pub command: Vec<OsString>,
    pub gpu: String,
    pub gpus: usize,
    pub memory: Option<String>,
    pub length: Length,
    /// Look-ahead's time limit, in seconds.
    pub time_limit: Option<f64>,
    pub strict: bool,
    pub unprotected: bool,
}

/// Where the parts of dryfit are installed.
pub struct Installation {
    pub python: PathBuf,
    /// A command that calls [`supervisor::main`] with the folder that is appended to it.
    pub supervisor: Vec<OsString>,
    pub virtual_gpu: PathBuf,
    /// The folder whose `sitecustomize.py` starts the hooks.
    pub startup: PathBuf,
}

/// The front end, while it waits.
pub trait Watcher {
    fn is_interrupted(&mut self) -> bool;
    fn progress(&mut self, message: &str);
    /// A line that the next one replaces, several times a second. An empty one clears it.
    fn status(&mut self, line: &str);
}

fn virtual_machine(request: &Request) -> Result<(Gpu, Machine), Error> {
    let card = cards::find(&request.gpu)?;
    let capacity_bytes = request.memory.as_deref().map_or(Ok(card.capacity_bytes), size::parse)?;
    let (count, overhead_bytes) = (request.gpus, card.overhead_bytes());
    if capacity_bytes <= overhead_bytes {
        return Err(Error::Usage(format!(
            "A memory of {} leaves nothing after the {} that CUDA itself takes on this card. Give more, with its \
             unit, like 24GiB.",
            size::show(capacity_bytes),
            size::show(overhead_bytes)
        )));
    }
    if !(1..=MAX_DEVICES).contains(&count) {
        return Err(Error::Usage(format!("The number of GPUs must be from 1 to {MAX_DEVICES}.")));
    }
    let machine = Machine {
        product: card.product.clone(),
        count,
        capacity_bytes,
        overhead_bytes,
        capability: card.capability,
        multiprocessors: card.multiprocessors,
        unlimited_after_failures: None,
    };
    Ok((Gpu { name: card.name.clone(), count, capacity_bytes, overhead_bytes }, machine))
}

pub fn rehearse(
    request: &Request,
    installation: &Installation,
    watcher: &mut dyn Watcher,
) -> Result<Report, Error> {
    let (gpu, machine) = virtual_machine(request)?;
    let looks_ahead = request.length == Length::Default;
    let mut first = Run {
        installation,
        command: command::resolve(&request.command, &installation.python)?,
        machine,
        length: request.length,
        plan: Plan {
            reads_on: looks_ahead,
            may_skip: looks_ahead,
            seconds: request.time_limit,
            ..Plan::default()
        },
        unprotected: request.unprotected,
        seed: fastrand::u32(..),
        replayed_step: None,
    };
    let mut seen = first.observe(watcher)?;
    let derailment = seen.derailment().map(String::from);
    if derailment.is_some() {
        watcher.progress("that failure may come from skipping steps; starting again, and running each one");
        first.plan.may_skip = false;
        seen = first.observe(watcher)?;
    }
    let replay = replay_failure(first, &gpu, &seen, watcher)?;
    let mut report = verdict::report(gpu, &seen, replay.as_ref(), request.strict);
    if let Some(error) = derailment.filter(|_| report.reason.is_none() && report.ran_to_its_end != Some(true))
    {
        report.caveats.insert(0, format!(
            "No steps were skipped, since the script failed when they were: {error}. It may fail so in a real run too."
        ));
    }
    Ok(report)
}

/// Runs the script again, silently, letting the allocation that failed succeed.
fn replay_failure(
    mut run: Run,
    gpu: &Gpu,
    seen: &Observation,
    watcher: &mut dyn Watcher,
) -> Result<Option<Observation>, Error> {
    let Judgement::OutOfMemory(process, failure) = verdict::judge(seen, false) else { return Ok(None) };
    let Some(requested) = failure.requested else { return Ok(None) };
    let probes = long_sample::probes(gpu, failure);
    if (failure.leak.is_some() && probes.is_none()) || seen.end == End::Interrupted {
        return Ok(None);
    }
    watcher.progress(&format!(
        "out of memory in step {}; running once more, silently, to measure what it needs",
        failure.step
    ));
    run.length = Length::Steps(failure.step);
    let skips = process.skips.all.clone();
    run.plan =
        Plan { reads_on: false, may_skip: !skips.is_empty(), seconds: None, skips, probes, ..run.plan };
    run.replayed_step = Some(failure.step);
    run.machine.unlimited_after_failures = Some(failure.ordinal);
    let replay = run.observe(watcher)?;
    if replay.needed(process, failure).is_some() || replay.end == End::Interrupted {
        return Ok(Some(replay));
    }
    // A card that still reports its true size suits scripts that adapt to it. But PyTorch derives a
    // memory fraction and an expandable segment's room from that size, so try a bigger one too.
    run.machine.capacity_bytes = run.machine.capacity_bytes.max(requested).saturating_mul(16).min(4 << 40);
    run.observe(watcher).map(Some)
}
