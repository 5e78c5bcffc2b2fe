//! Changes that are made from outside the script. `rehearsal/remedies/` is the other side.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(tag = "name", rename_all = "snake_case")]
pub enum Remedy {
    ExpandableSegments,
    FusedOptimizer,
    Checkpointing,
    Chunk,
    NoGradInEvaluation,
    CollectGarbage,
    SmallerBatch { divisor: u64 },
}

/// A remedy has found something to change.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Remedied {
    /// What it did, as in "checkpointing of 12 x T5Block".
    pub change: String,
    /// How to do that in the script.
    pub how: String,
    pub changes_results: bool,
}
