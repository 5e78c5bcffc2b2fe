//! The allocator's account in words, for the terminal and the page alike.

pub mod blocks;
mod growths;
pub mod segments;
mod terminal;

use dryfit_trace::{Phase, Site};

use super::details::{Details, Fall, Group, Moment, Release, Rule};
use super::terminal::moment;
use super::{Report, counted, grouped};
use crate::size::show_closely;

/// One change, or a group of them.
pub struct Entry<'a> {
    /// As in "+20 MiB".
    pub change: String,
    /// When, and to what total.
    pub context: String,
    pub text: String,
    /// Where the block that it tells of was made.
    pub site: Option<&'a Site>,
}

pub struct Chapter<'a> {
    pub title: &'static str,
    pub lesson: &'static str,
    pub entries: Vec<Entry<'a>>,
}

impl Details {
    /// Nothing where the input tells no phases.
    pub(super) fn when(&self, at: Moment) -> Option<String> {
        moment(self.has_steps.then_some(at.step), self.has_phases.then_some(at.phase))
    }

    fn span<T>(&self, group: &Group<T>) -> Option<String> {
        let (first, last) = group.steps;
        if let Some(phase) = group.phase.filter(|_| first == last || !self.has_steps) {
            return self.when(Moment { step: first, phase });
        }
        let phase = match group.phase {
            Some(Phase::Forward) => "forward passes of ",
            Some(Phase::Backward) => "backward passes of ",
            Some(Phase::Optimizer) => "optimizer updates of ",
            Some(Phase::Evaluation) => "evaluations among ",
            Some(Phase::Other) => "the gaps between passes, ",
            Some(Phase::Setup) | None => "",
        };
        let steps = if first == last {
            format!("step {first}")
        } else {
            format!("steps {} to {}", grouped(first), grouped(last))
        };
        self.has_steps.then(|| format!("{phase}{steps}"))
    }

    /// `totals` are those before and after the example, and `text` tells of it.
    fn entry<'a, T>(
        &self,
        sign: char,
        group: &Group<T>,
        totals: Option<(u64, u64)>,
        text: String,
        site: Option<&'a Site>,
    ) -> Entry<'a> {
        let are_equal = group.example_bytes.checked_mul(group.count) == Some(group.bytes);
        let each = show_closely(group.example_bytes);
        let extent = match group.count {
            0 | 1 => totals
                .map(|(before, after)| format!("from {} to {}", show_closely(before), show_closely(after))),
            count if are_equal => Some(format!("{} times {each}", grouped(count))),
            count => Some(format!("{} times, by up to {each}", grouped(count))),
        };
        let context = extent.into_iter().chain(self.span(group).map(|span| format!("in {span}")));
        let lead = match group.count {
            0 | 1 => "",
            _ if are_equal => "The first: ",
            _ => "The largest: ",
        };
        // A loop frees the same memory again and again, so the sum of its falls means nothing.
        let bytes = if sign == '+' { group.bytes } else { group.example_bytes };
        let change = format!("{sign}{}", show_closely(bytes));
        Entry { change, context: context.collect::<Vec<_>>().join(", "), text: format!("{lead}{text}"), site }
    }
}

fn release_text(release: &Release, bytes: u64, usable_bytes: Option<u64>) -> String {
    let wanted = release
        .next_segment_bytes
        .map(|next| release.reserved_after.saturating_add(bytes).saturating_add(next));
    match (release.next_segment_bytes, wanted.zip(usable_bytes)) {
        _ if release.before_failure => {
            "Empty segments went back to the driver, as they do before the allocator gives up. The next request \
             still ran out of memory."
                .into()
        }
        (Some(next), Some((wanted, usable))) if wanted > usable => format!(
            "Empty segments went back to the driver. Without that, the card had no room for the {} that was \
             reserved next.",
            show_closely(next)
        ),
        _ => "Empty segments went back to the driver. torch.cuda.empty_cache() does that, and so does the allocator \
              when it is refused more memory."
            .into(),
    }
}

fn fall_text(fall: &Fall, bytes: u64) -> String {
    let largest = blocks::sized(&fall.largest);
    let freed = fall.freed.iter().fold(0_u64, |sum, part| sum.saturating_add(*part));
    if fall.freed_blocks == 1 {
        let successor = fall
            .successor
            .as_ref()
            .map(|block| format!(" The same line had just made one of {}.", blocks::sized(block)));
        return format!("A block of {largest} was freed.{}", successor.unwrap_or_default());
    }
    let made = Some(freed.saturating_sub(bytes)).filter(|made| *made > freed / 100);
    let made =
        made.map(|made| format!(", while {} was made and kept", show_closely(made))).unwrap_or_default();
    let blocks = counted(fall.freed_blocks, "block", "blocks");
    format!("{blocks} were freed, with {}{made}. The biggest was {largest}.", blocks::mixture(&fall.freed))
}

impl Report {
    pub(super) fn account<'a>(&self, details: &'a Details) -> Vec<Chapter<'a>> {
        let (account, mut explainer) = (&details.account, growths::Explainer::default());
        let growths = account.growths.iter().map(|group| {
            let (growth, bytes) = (&group.example, group.example_bytes);
            let totals = (growth.reserved_after.saturating_sub(bytes), growth.reserved_after);
            let site = growth.block.as_ref().map(|block| &block.site);
            let totals = (growth.rule != Rule::Outside).then_some(totals);
            details.entry('+', group, totals, explainer.explain(growth, bytes), site)
        });
        let releases = account.releases.iter().map(|group| {
            let (after, bytes) = (group.example.reserved_after, group.example_bytes);
            let text = release_text(&group.example, bytes, self.gpu.usable_bytes());
            details.entry('-', group, Some((after.saturating_add(bytes), after)), text, None)
        });
        let falls = account.falls.iter().map(|group| {
            let (fall, bytes) = (&group.example, group.example_bytes);
            let totals = (fall.allocated_after.saturating_add(bytes), fall.allocated_after);
            details.entry('-', group, Some(totals), fall_text(fall, bytes), Some(&fall.largest.site))
        });
        let chapters = [
            Chapter {
                title: "Why reserved memory rose",
                lesson: "PyTorch reserves whole segments of the card, and cuts a block from them for each tensor. It \
                         takes a new segment only when no free gap in the request's pool will do.",
                entries: growths.collect(),
            },
            Chapter {
                title: "Why reserved memory fell",
                lesson: "A segment can go back only when it holds no live block.",
                entries: releases.collect(),
            },
            Chapter {
                title: "Why allocated memory fell",
                lesson: "A tensor is freed when the last reference to it goes, as when a variable takes the next \
                         batch. Its block becomes a gap for later tensors, so reserved memory stays as it was.",
                entries: falls.collect(),
            },
        ];
        chapters.into_iter().filter(|chapter| !chapter.entries.is_empty()).collect()
    }
}
