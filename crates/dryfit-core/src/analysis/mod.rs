//! Folds a trace into what the report needs, as it arrives and in memory that doesn't grow with it.

mod batch_sizes;
mod details;
mod device;
mod failures;
mod history;
mod host;
mod keeping;
mod padding;
mod process;
mod segments;
mod skips;
mod turns;

pub use details::Focus;
pub use device::{Device, Holding};
pub use failures::Failure;
pub use host::HostPeak;
pub use keeping::{Leak, Unit, Variable};
pub use process::Process;
pub use turns::Moment;
