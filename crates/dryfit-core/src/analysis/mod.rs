//! Folds a trace into what the report needs, as it arrives and in memory that doesn't grow with it.

mod device;
mod failures;
mod growth;
mod process;
mod segments;
mod skips;

pub use device::{Device, Holding};
pub use failures::Failure;
pub use growth::Leak;
pub use process::Process;
