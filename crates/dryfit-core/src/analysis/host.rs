//! What a process says of its RAM, and what was sampled of all of them.

/// Less than this is within what the hooks themselves keep for each step.
const LEAST_GROWTH: u64 = 64 << 10;
const FEWEST_RISES: usize = 3;

#[derive(Clone, Copy, Debug, Default)]
pub struct HostPeak {
    pub bytes: u64,
    /// Of that, large weights that the rehearsal never filled.
    pub weights: u64,
    pub largest_process: u64,
    pub processes: u64,
    pub step: u64,
}

#[derive(Default)]
pub struct Host {
    pub unfilled: u64,
    pub unfilled_peak: u64,
    /// The latest step, and the C heap in use after it.
    heap: Option<(u64, u64)>,
    rises: Vec<u64>,
}

impl Host {
    pub fn weigh_heap(&mut self, step: u64, bytes: u64) {
        // The first two steps fill caches.
        if let Some((_, before)) =
            self.heap.replace((step, bytes)).filter(|(last, _)| *last >= 2 && last + 1 == step)
        {
            self.rises.push(bytes.saturating_sub(before));
        }
    }

    /// What at least three steps in four add.
    pub fn growth_per_step(&self) -> u64 {
        let mut rises = self.rises.clone();
        rises.sort_unstable();
        let usual = rises.get(rises.len() / 4).filter(|_| rises.len() >= FEWEST_RISES);
        usual.copied().filter(|rise| *rise >= LEAST_GROWTH).unwrap_or(0)
    }
}
