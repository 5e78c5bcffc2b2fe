//! Why a run fails. Each cause has a module, and `ranking` puts the decisive one first.

mod activations;
mod attention;
mod case;
mod ddp_buckets;
mod fragmentation;
mod hoard;
pub(crate) mod host_memory;
mod huge_allocation;
pub(crate) mod idle_gpus;
mod kept_graph;
mod kept_tensors;
mod logits;
pub(crate) mod long_sample;
mod memory_limit;
mod needless_grad;
mod optimizer_state;
mod optimizer_temporaries;
mod other_process;
mod padding;
mod ranking;
mod reference_cycle;
pub(crate) mod shared_memory;
mod weights;
pub(crate) mod wrong_device;

use serde::{Deserialize, Serialize};

pub use case::Subject;
pub use ranking::find;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Cause {
    Activations,
    Weights,
    OptimizerState,
    OptimizerTemporaries,
    Attention,
    Logits,
    HugeAllocation,
    LongSample,
    Padding,
    KeptGraph,
    KeptTensors,
    ReferenceCycle,
    NeedlessGrad,
    Fragmentation,
    IdleGpus,
    WrongDevice,
    DdpBuckets,
    HostMemory,
    SharedMemory,
    OtherProcess,
    MemoryLimit,
    Full,
    #[default]
    Undetermined,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Finding {
    pub cause: Cause,
    /// What the cause takes, over a run without it.
    pub bytes: Option<u64>,
    pub message: String,
    pub advice: String,
    /// Lines to paste.
    pub code: Option<String>,
    /// Whether following the advice changes what the model learns.
    pub changes_results: Option<bool>,
    /// Whether a rehearsal with the advice followed has measured its effect. If not, that is an estimate.
    pub tried: bool,
    pub file: Option<String>,
    pub line: Option<u32>,
    /// Dataset indices from 0, the longest row first.
    pub samples: Vec<u64>,
    /// With `long-sample`: the longest that such a batch may be.
    pub max_length: Option<u64>,
}

/// A remedy that was applied from outside the script, and rehearsed.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Fix {
    pub change: String,
    pub peak_allocated_bytes: Option<u64>,
    /// Absent if that rehearsal gave no verdict.
    pub fits: Option<bool>,
    pub changes_results: bool,
    /// How to make the change for good.
    pub how: String,
}
