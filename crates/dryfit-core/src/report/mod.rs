//! The report. Its JSON form is a contract: `docs/report.md` describes each field.

mod terminal;

use dryfit_trace::Phase;
use serde::Serialize;

use crate::findings::{Finding, Fix};

pub use terminal::{Style, printable};

pub const SCHEMA: u32 = 1;

#[derive(Debug, Serialize)]
pub struct Report {
    pub schema: u32,
    pub kind: &'static str,
    pub verdict: Verdict,
    /// Why there is no verdict, and the next step.
    pub reason: Option<String>,
    pub gpu: Gpu,
    pub devices: Vec<DevicePeaks>,
    pub peak_allocated_bytes: Option<u64>,
    pub peak_reserved_bytes: Option<u64>,
    pub headroom_bytes: Option<u64>,
    /// Whether the verdict is within the rehearsal's error of going the other way.
    pub tight: Option<bool>,
    pub needed_bytes: Option<u64>,
    pub host_peak_bytes: Option<u64>,
    pub oom: Option<OutOfMemory>,
    pub breakdown: Option<Breakdown>,
    pub findings: Vec<Finding>,
    pub fixes: Vec<Fix>,
    pub coverage: Coverage,
    pub caveats: Vec<String>,
    #[serde(skip)]
    pub blame: Blame,
    #[serde(skip)]
    pub ran_to_its_end: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Fits,
    Oom,
    Unknown,
}

/// What kept a rehearsal from a verdict, which decides its exit status.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Blame {
    #[default]
    Script,
    Setup,
    Dryfit,
}

#[derive(Clone, Debug, Serialize)]
pub struct Gpu {
    pub name: String,
    pub count: usize,
    pub capacity_bytes: u64,
    pub overhead_bytes: u64,
}

impl Gpu {
    /// What PyTorch's allocator can have.
    pub fn usable_bytes(&self) -> u64 {
        self.capacity_bytes - self.overhead_bytes
    }
}

#[derive(Debug, Serialize)]
pub struct DevicePeaks {
    pub index: usize,
    pub peak_allocated_bytes: u64,
    pub peak_reserved_bytes: u64,
}

#[derive(Debug, Serialize)]
pub struct OutOfMemory {
    pub step: u64,
    pub phase: Phase,
    pub rank: u32,
    pub device: u8,
    pub requested_bytes: Option<u64>,
    pub file: Option<String>,
    pub line: Option<u32>,
    pub extrapolated: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Basis {
    Needed,
    Peak,
}

#[derive(Debug, Serialize)]
pub struct Breakdown {
    pub basis: Basis,
    pub total_bytes: u64,
    pub step: u64,
    pub phase: Phase,
    pub parts: Parts,
    pub modules: Vec<ModuleShare>,
    pub lines: Vec<LineShare>,
}

#[derive(Debug, Default, Serialize)]
pub struct Parts {
    pub parameters: u64,
    pub gradients: u64,
    pub optimizer: u64,
    pub activations: u64,
    pub inputs: u64,
    pub temporaries: u64,
    pub other: u64,
}

#[derive(Debug, Serialize)]
pub struct ModuleShare {
    pub name: String,
    pub bytes: u64,
}

#[derive(Debug, Serialize)]
pub struct LineShare {
    pub file: String,
    pub line: u32,
    pub bytes: u64,
}

#[derive(Debug, Serialize)]
pub struct Coverage {
    pub steps_run: u64,
    pub steps_skipped: u64,
    pub batches_seen: u64,
    pub complete: bool,
    /// What the rehearsal stopped short of, as noun phrases.
    pub unseen: Vec<String>,
}

impl Report {
    pub fn to_json(&self) -> String {
        serde_json::to_string_pretty(self).expect("a report holds only plain data") + "\n"
    }

    pub fn exit_status(&self) -> u8 {
        match (self.verdict, self.blame) {
            (Verdict::Fits, _) => 0,
            (Verdict::Oom, _) => 3,
            (Verdict::Unknown, Blame::Dryfit) => 1,
            (Verdict::Unknown, Blame::Setup) => 2,
            (Verdict::Unknown, Blame::Script) => 4,
        }
    }
}

/// `file:line`, relative to the working folder if the file is in it.
pub fn place(file: &str, line: u32) -> String {
    let path = std::path::Path::new(file);
    let relative = std::env::current_dir().ok().and_then(|folder| path.strip_prefix(folder).ok());
    format!("{}:{line}", relative.unwrap_or(path).display())
}

/// "1 step", "2 steps".
pub fn counted(count: u64, one: &str, many: &str) -> String {
    format!("{} {}", grouped(count), if count == 1 { one } else { many })
}

/// "150,000".
pub fn grouped(count: u64) -> String {
    if count < 1000 { count.to_string() } else { format!("{},{:03}", grouped(count / 1000), count % 1000) }
}
