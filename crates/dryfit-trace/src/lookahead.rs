//! What the watcher asks of look-ahead, and what look-ahead reports.

use std::path::Path;
use std::{fs, io};

use serde::{Deserialize, Serialize};

use crate::Remedy;

/// `lookahead/plan.py` is the other side.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Plan {
    /// The optimizer steps that must run. None is all of them.
    pub steps: Option<u64>,
    /// Whether to go on past the first steps, through an epoch and its evaluation.
    pub reads_on: bool,
    pub may_skip: bool,
    /// The time limit, if the user set one.
    pub seconds: Option<f64>,
    /// For a replay, which repeats the first run's.
    pub skips: Vec<Skip>,
    pub probes: Option<Probes>,
    /// Changes to make from outside the script.
    pub remedies: Vec<Remedy>,
    /// For a replay that began early: after this step it waits for a newer plan.
    pub waits_after: Option<u64>,
}

impl Plan {
    pub fn save(&self, folder: &Path) -> io::Result<()> {
        // A waiting replay may be reading the old one.
        let draft = folder.join("lookahead.draft");
        fs::write(&draft, serde_json::to_vec(self)?)?;
        fs::rename(draft, folder.join("lookahead.json"))
    }
}

/// Turns of a training or evaluation loop that were not run.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Skip {
    /// Passes over DataLoaders are numbered in the order of their first batches. A loop may have none.
    pub feed: Option<u32>,
    /// How many batches that pass had delivered before, or else how many turns the loop had made.
    pub position: u64,
    pub turns: u64,
    pub steps: u64,
    pub batches_read: u64,
    pub batches_unread: u64,
    /// Ballast for the memory that those turns would have kept.
    pub carried_bytes: u64,
}

/// Some batches of a pass over a DataLoader, whether they ran or were read and skipped.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct BatchSizes {
    pub feed: u32,
    pub trains: bool,
    /// Their names, given only once.
    pub axes: Vec<String>,
    /// Each one's position in the pass, and its size along each axis.
    pub batches: Vec<(u64, Vec<Option<u64>>)>,
}

/// How far a skip has got.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Reading {
    pub batch: u64,
    pub batches: Option<u64>,
    pub steps: u64,
    pub trains: bool,
}

/// The batch that was on the card at a failure, by the axis on which it is most outsized.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Suspect {
    pub feed: u32,
    pub position: u64,
    pub axis: String,
    pub size: u64,
    /// The median of the pass's other batches.
    pub usual_size: Option<u64>,
    pub largest_earlier: Option<u64>,
    /// Of each row before it was collated. Empty if the rows couldn't be told apart.
    pub lengths: Vec<u64>,
    /// Of rows sampled from the whole pass.
    pub median_length: Option<u64>,
    pub are_characters: bool,
    /// Each row's index in the loader's dataset, where that is known.
    pub indices: Vec<u64>,
    /// The same in the dataset that it is a `Subset` of.
    pub source_indices: Vec<u64>,
    /// That a random order makes such a batch.
    pub chance_per_epoch: Option<f64>,
}

/// Lengths to shorten a suspect to, in rising order, until one needs more than `limit_bytes`.
#[derive(Clone, Debug, Serialize)]
pub struct Probes {
    pub feed: u32,
    pub position: u64,
    pub axis: String,
    pub size: u64,
    pub lengths: Vec<u64>,
    pub limit_bytes: u64,
}

/// What a shortened suspect needed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Probed {
    pub length: u64,
    pub peak_bytes: u64,
    /// Of the batches whose places it took.
    pub other_sizes: Vec<u64>,
}
