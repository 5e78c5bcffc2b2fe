//! The machine's RAM runs out, and not the card's.

use super::{Cause, Finding};
use crate::analysis::HostPeak;
use crate::size::show;

pub fn find(peak: HostPeak, growth: u64, ram: u64) -> Finding {
    let others = peak.bytes - peak.weights - peak.largest_process;
    let (evidence, advice, code) = if peak.weights > peak.bytes / 3 {
        (
            format!(
                "{} of that is large weights on the CPU, counting each rank's own copy.",
                show(peak.weights)
            ),
            "Load or build the weights straight on the card, or on the meta device before FSDP shards them.",
            Some("from_pretrained(name, device_map={\"\": local_rank})"),
        )
    } else if growth > 0 && (peak.bytes <= ram || growth.saturating_mul(peak.step) > peak.bytes / 3) {
        (
            format!("Each step adds {}.", show(growth)),
            "A running loss keeps every step's graph in RAM, even once backward has freed its activations. So does \
             a list of losses. Or the script collects outputs on the CPU.",
            Some("total += loss.item()"),
        )
    } else if others > peak.largest_process {
        (
            format!(
                "{} processes share that, and the largest has {}.",
                peak.processes,
                show(peak.largest_process)
            ),
            "Each rank has its own copy of the data, and a DataLoader's worker copies every Python object that it \
             reads. Keep rows in a NumPy array, a tensor or an Arrow table, or use fewer workers.",
            None,
        )
    } else {
        (
            format!("One process has {}.", show(peak.largest_process)),
            "Memory-map the data, or read it as a stream.",
            Some("numpy.load(path, mmap_mode=\"r\")"),
        )
    };
    Finding {
        cause: Cause::HostMemory,
        bytes: Some(peak.bytes),
        message: format!(
            "The job reached {} of the machine's {} of RAM. {evidence}",
            show(peak.bytes),
            show(ram)
        ),
        advice: advice.into(),
        code: code.map(Into::into),
        changes_results: Some(false),
        ..Finding::default()
    }
}
