//! `dryfit max`: the largest number that fits in place of `{}`.

mod answer;
mod search;

use std::ffi::OsString;

use dryfit_trace::Category;

use super::attempt::Attempt;
use super::{Installation, Request, Watcher};
use crate::Error;
use crate::report::{SCHEMA, Verdict};
use crate::verdict::Observation;
use answer::Rehearsed;
use search::{Next, Reading, Search};

pub use answer::Answer;

const PLACEHOLDER: &str = "{}";
const MAX_VALUE: u64 = 1 << 40;

/// The values that may be tried.
#[derive(Clone, Copy)]
pub struct Range {
    pub at_least: u64,
    pub at_most: Option<u64>,
    pub multiple_of: u64,
}

pub fn find(
    request: &Request,
    range: Range,
    installation: &Installation,
    watcher: &mut dyn Watcher,
) -> Result<Answer, Error> {
    if filled(&request.command, 0) == request.command {
        let example = "dryfit max --gpu t4 -- train.py --batch-size {}";
        return Err(Error::Usage(format!("Put {{}} in the command where the number goes: {example}")));
    }
    let unit = range.multiple_of.max(1);
    let (least, most) = (range.at_least.div_ceil(unit).max(1), range.at_most.unwrap_or(MAX_VALUE) / unit);
    if least > most {
        return Err(Error::Usage("--at-least, --at-most and --multiple-of leave no value to try.".into()));
    }
    let seed = fastrand::u32(..);
    let attempt = |count: u64| {
        let request = Request { command: filled(&request.command, count * unit), ..request.clone() };
        Attempt::new(&request, installation, seed).map(Attempt::silent)
    };
    let mut search = Search::new(least, most, attempt(least)?.gpu.usable_bytes());
    let (mut rehearsals, mut best) = (Vec::new(), None);
    let mut count = search.first();
    let (largest, reason, report) = loop {
        let (value, mut attempt) = (count * unit, attempt(count)?);
        watcher.progress(&format!("trying {value}"));
        let seen = attempt.observe(watcher)?;
        let report = attempt.report(&seen, None);
        rehearsals.push(Rehearsed::of(value, &report));
        watcher.progress(&format!("{value} {}", Rehearsed::of(value, &report).outcome()));
        match report.verdict {
            Verdict::Unknown => break (None, Some(without_verdict(value, best.is_some())), report),
            Verdict::Oom => search.learn(count, None),
            Verdict::Fits => {
                search.learn(count, Some(reading(&seen, attempt.gpu.usable_bytes())));
                best = Some(report);
            }
        }
        match (search.next(), best.take()) {
            (Next::Try(next), kept) => (count, best) = (next, kept),
            (Next::Found(count), Some(report)) => {
                let reason =
                    (count == most).then(|| "No larger value is in the range that was asked for.".into());
                break (Some(count * unit), reason, report);
            }
            (Next::NoEdge(count), Some(report)) => break (None, Some(without_edge(count * unit)), report),
            _ => {
                break (
                    None,
                    Some(format!("Even {value} fails, as told above.")),
                    attempt.conclude(&seen, watcher)?,
                );
            }
        }
    };
    Ok(Answer { schema: SCHEMA, kind: "max", largest, reason, rehearsals, report })
}

fn filled(command: &[OsString], value: u64) -> Vec<OsString> {
    let fill = |word: &OsString| Some(word.to_str()?.replace(PLACEHOLDER, &value.to_string()).into());
    command.iter().map(|word| fill(word).unwrap_or_else(|| word.clone())).collect()
}

fn reading(seen: &Observation, usable: u64) -> Reading {
    let Some((_, device)) = seen.fullest() else { return Reading { lasting: 0, forward: 0, peak: usable } };
    let lasting = device
        .holdings_at_peak()
        .filter(|it| matches!(it.category, Category::Parameters | Category::Optimizer));
    Reading {
        lasting: lasting.map(|block| block.bytes).sum(),
        forward: device.forward_peak,
        peak: device.peak_pinned,
    }
}

fn without_verdict(value: u64, has_any_fitted: bool) -> String {
    let bound = if has_any_fitted { "--at-most" } else { "--at-least" };
    format!(
        "{value} got no verdict. `dryfit run` with that value shows the script's own output. If the script can't \
         take it, rule it out with {bound} or --multiple-of."
    )
}

fn without_edge(value: u64) -> String {
    format!(
        "Everything up to {value} fitted, and memory has stopped rising. The script may ignore the value, have \
         fewer rows than that, or run its batches in pieces."
    )
}
