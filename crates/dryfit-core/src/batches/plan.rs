//! Each epoch's batches, in the order that the ranks take them.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::ops::Range;

use super::Budget;
use super::pools::{self, Pool};
use super::random::{GOLDEN, Random, hash};
use super::rows::{Extent, Rows};
use crate::Error;
use crate::pieces::Shape;

/// From this many batches on, one more is a fair price for moving the cuts between them.
const SPARE_FROM: usize = 8;
/// Each try halves the shift.
const SHIFT_TRIES: u32 = 8;

#[derive(Clone, Debug)]
pub struct Settings {
    pub budget: Budget,
    /// None keeps one grouping, from the costliest batch down.
    pub seed: Option<u64>,
    pub skip_oversize: bool,
}

#[derive(Clone, Debug)]
pub struct Plan {
    settings: Settings,
    rows: Rows,
    skipped: Vec<u32>,
    fingerprint: u64,
    tight: Vec<Pool>,
    /// Unshifted, and empty if there is no shuffle.
    loose: Vec<Pool>,
}

/// The batches of all ranks: the first step's for each rank in turn, then the second's.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Epoch {
    indices: Vec<u32>,
    batches: Vec<Range<usize>>,
}

impl Epoch {
    pub fn batch(&self, number: usize) -> Option<&[u32]> {
        self.batches.get(number).map(|range| &self.indices[range.clone()])
    }
}

impl Plan {
    /// `lengths` has `axes` numbers for each row.
    pub fn new(lengths: &[u32], axes: usize, settings: Settings) -> Result<Self, Error> {
        if axes == 0 || !lengths.len().is_multiple_of(axes) {
            return Err(Error::Fault(format!("{} lengths don't make rows of {axes}", lengths.len())));
        }
        let (kept, skipped) = sift(lengths, axes, &settings)?;
        let (rows, tight) = least_padded(lengths, axes, &kept, &settings.budget);
        let loose = settings.seed.map_or_else(Vec::new, |_| pools::loose(&rows, &settings.budget, 0));
        let fingerprint = lengths.iter().fold(axes as u64, |state, length| hash(state, u64::from(*length)));
        Ok(Self { settings, rows, skipped, fingerprint, tight, loose })
    }

    pub fn skipped(&self) -> &[u32] {
        &self.skipped
    }

    /// Of the lengths alone.
    pub fn fingerprint(&self) -> u64 {
        self.fingerprint
    }

    /// The batches that each rank gets, which are as many in every epoch.
    pub fn steps(&self, ranks: usize) -> Result<usize, Error> {
        let (rows, fewest) = (self.rows.len(), pools::count(&self.tight));
        let loose = pools::count(&self.loose).max(fewest);
        let spare = loose >= SPARE_FROM && self.loose.iter().any(Pool::is_stuck);
        let mut steps = [loose + usize::from(spare), loose, fewest].into_iter().map(|n| n.div_ceil(ranks));
        steps.find(|steps| steps.saturating_mul(ranks) <= rows).ok_or_else(|| {
            Error::Usage(format!(
                "{ranks} ranks can't get equal numbers of batches without repeating rows: there are only \
                 {rows} rows, and they need {fewest} batches. Use fewer ranks or a bigger budget, or make \
                 the number of rows a multiple of {ranks}."
            ))
        })
    }

    pub fn epoch(&self, epoch: u64, ranks: usize) -> Result<Epoch, Error> {
        let count = self.steps(ranks)? * ranks;
        let mut random = self.settings.seed.map(|seed| Random::new(seed, epoch));
        let mut indices = self.rows.indices.clone();
        let mut places: Vec<_> = (0..indices.len() as u32).collect();
        let pools = self.pools(epoch, count);
        if let Some(random) = &mut random {
            self.shuffle_equals(&mut indices, random);
            pools.iter().for_each(|pool| random.shuffle(&mut places[pool.places.clone()]));
        }
        let batches = pools.iter().flat_map(|Pool { places, size, .. }| {
            places.clone().step_by(*size).map(|start| start..start.saturating_add(*size).min(places.end))
        });
        let batches = self.split(batches.collect(), &mut places, count);
        let batches = self.deal(batches, &places, ranks, random);
        places.iter_mut().for_each(|place| *place = indices[*place as usize]);
        Ok(Epoch { indices: places, batches })
    }

    /// With at most `count` batches.
    fn pools(&self, epoch: u64, count: usize) -> Vec<Pool> {
        let Some(seed) = self.settings.seed else { return self.tight.clone() };
        let shift = (hash(1, seed).wrapping_add(epoch.wrapping_mul(GOLDEN)) >> 32) as u32;
        let tries = if self.loose.iter().any(Pool::is_stuck) { SHIFT_TRIES } else { 0 };
        (0..tries)
            .map(|halvings| pools::loose(&self.rows, &self.settings.budget, shift >> halvings))
            .chain(std::iter::once_with(|| self.loose.clone()))
            .find(|pools| pools::count(pools) <= count)
            .unwrap_or_else(|| self.tight.clone())
    }

    /// Rows of the same lengths may trade places across pools.
    fn shuffle_equals(&self, indices: &mut [u32], random: &mut Random) {
        let mut start = 0;
        for end in 1..=indices.len() {
            if end == indices.len() || self.rows.at(end).iter().ne(self.rows.at(start)) {
                random.shuffle(&mut indices[start..end]);
                start = end;
            }
        }
    }

    /// Halves the most padded batches until there are `count`.
    fn split(&self, mut batches: Vec<Range<usize>>, places: &mut [u32], count: usize) -> Vec<Range<usize>> {
        if batches.len() == count {
            return batches;
        }
        let entry = |number: usize, places: &[u32]| {
            (places.len() > 1).then(|| (self.extent(places).padding(), places.len(), number))
        };
        let mut waiting: BinaryHeap<_> =
            batches.iter().enumerate().filter_map(|(n, batch)| entry(n, &places[batch.clone()])).collect();
        while batches.len() < count
            && let Some((.., number)) = waiting.pop()
        {
            let Range { start, end } = batches[number];
            places[start..end].sort_unstable();
            let middle = start.midpoint(end);
            batches[number].end = middle;
            waiting.extend(entry(number, &places[start..middle]));
            waiting.extend(entry(batches.len(), &places[middle..end]));
            batches.push(middle..end);
        }
        batches
    }

    /// A step takes batches of like cost, so that no rank waits. The costliest step is first. The longest row
    /// follows, because it can fail in ways that the budget doesn't count.
    fn deal(
        &self,
        batches: Vec<Range<usize>>,
        places: &[u32],
        ranks: usize,
        random: Option<Random>,
    ) -> Vec<Range<usize>> {
        let budget = &self.settings.budget;
        let weigh = |batch: Range<usize>| {
            let length = budget.length(&self.extent(&places[batch.clone()]).widths);
            (budget.cost(Shape { rows: batch.len() as u64, length }), length, batch)
        };
        let mut weighed: Vec<_> = batches.into_iter().map(weigh).collect();
        weighed.sort_by_key(|(cost, length, _)| Reverse((*cost, *length)));
        let mut steps: Vec<_> = weighed.chunks(ranks).collect();
        let longest =
            (0..steps.len()).min_by_key(|&step| Reverse(steps[step].iter().map(|batch| batch.1).max()));
        if let Some(longest) = longest {
            steps[1..=longest].rotate_right(longest.min(1));
            if let Some(mut random) = random {
                random.shuffle(&mut steps[1 + longest.min(1)..]);
            }
        }
        steps.into_iter().flatten().map(|(.., batch)| batch.clone()).collect()
    }

    fn extent(&self, places: &[u32]) -> Extent {
        let mut extent = self.rows.empty_extent();
        for &place in places {
            extent.add(self.rows.at(place as usize));
        }
        extent
    }
}

/// The rows that fit alone, and those that don't.
fn sift(lengths: &[u32], axes: usize, settings: &Settings) -> Result<(Vec<u32>, Vec<u32>), Error> {
    let count = u32::try_from(lengths.len() / axes)
        .map_err(|_| Error::Usage(format!("A sampler takes at most {} rows.", u32::MAX)))?;
    let (budget, longest) = (&settings.budget, settings.budget.longest());
    let length = |index: u32| budget.length(&lengths[index as usize * axes..][..axes]);
    let (kept, skipped): (Vec<_>, Vec<_>) = (0..count).partition(|&index| length(index) <= longest);
    let Some(&worst) = skipped.iter().min_by_key(|&&index| Reverse(length(index))) else {
        return Ok((kept, skipped));
    };
    if settings.skip_oversize && !kept.is_empty() {
        return Ok((kept, skipped));
    }
    let others: Vec<_> =
        skipped.iter().filter(|&&index| index != worst).take(5).map(u32::to_string).collect();
    let others = match skipped.len() - 1 {
        0 => String::new(),
        _ if kept.is_empty() => " No other row fits either.".to_owned(),
        1 => format!(" Nor does row {}.", others[0]),
        2..=5 => format!(" Nor do rows {}.", others.join(", ")),
        more => format!(" Nor do {more} more, from rows {} on.", others.join(", ")),
    };
    let remedy = match longest {
        0 => "Raise the budget.".to_owned(),
        _ if kept.is_empty() => format!("Raise the budget, or truncate the rows to {longest}."),
        _ => format!("Raise the budget, truncate to {longest}, or pass `skip_oversize=True`."),
    };
    let reason = budget.refusal(length(worst));
    Err(Error::Usage(format!("Row {worst} does not fit in a batch alone: {reason}.{others} {remedy}")))
}

/// The best number of strips depends on how the axes spread and go together, so it is found by trying.
fn least_padded(lengths: &[u32], axes: usize, kept: &[u32], budget: &Budget) -> (Rows, Vec<Pool>) {
    let attempt = |strips| {
        let rows = Rows::sorted(lengths, axes, kept, strips);
        let tight = pools::tight(&rows, budget);
        (tight.iter().map(|pool| pool.padding).sum::<u128>(), rows, tight)
    };
    let mut best = attempt(1);
    let mut strips = 2;
    while axes > 1 && strips <= best.2.len() as u64 * 2 {
        let next = attempt(strips);
        if next.0 > best.0 + best.0 / 4 {
            break;
        }
        best = if next.0 < best.0 { next } else { best };
        strips *= 2;
    }
    (best.1, best.2)
}
