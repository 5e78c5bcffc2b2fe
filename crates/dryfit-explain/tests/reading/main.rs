//! Any input is explained or refused, without a panic. `tests/explain` in Python checks the answers.

mod promises;
mod properties;
mod samples;
