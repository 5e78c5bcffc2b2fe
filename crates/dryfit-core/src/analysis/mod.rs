//! Folds a trace into what the report needs, as it arrives and in memory that doesn't grow with it.

mod device;
mod failures;
mod keeping;
mod padding;
mod process;
mod segments;
mod skips;
mod turns;

pub use device::{Device, Holding};
pub use failures::Failure;
pub use keeping::{Leak, Unit, Variable};
pub use process::Process;
pub use turns::Moment;
