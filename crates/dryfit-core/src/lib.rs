//! All of dryfit that needs no tensor.
//!
//! [`rehearsal`] runs a script on one of the [`cards`] and feeds its trace to `analysis`. `verdict`
//! judges the result, [`findings`] explain it, and [`report`] shows it. [`pieces`] plans how real training
//! splits a batch, and [`batches`] how it groups a data set's rows.

#![forbid(unsafe_code)]

pub mod analysis;
pub mod batches;
pub mod cards;
mod error;
pub mod findings;
pub mod host_memory;
pub mod outputs;
pub mod pieces;
pub mod rehearsal;
pub mod report;
pub mod size;
mod verdict;

pub use error::Error;
pub use verdict::breakdown;
