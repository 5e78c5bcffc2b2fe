//! Why a run fails. Each cause has a module.

pub(crate) mod long_sample;

use serde::Serialize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Cause {
    LongSample,
}

#[derive(Debug, Serialize)]
pub struct Finding {
    pub cause: Cause,
    /// What the cause takes, over a run without it.
    pub bytes: Option<u64>,
    pub message: String,
    pub advice: String,
    pub file: Option<String>,
    pub line: Option<u32>,
    /// Dataset indices from 0, the longest row first.
    pub samples: Vec<u64>,
    /// With `long-sample`: the longest that such a batch may be.
    pub max_length: Option<u64>,
}
