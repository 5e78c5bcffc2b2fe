//! All that one process did.

use std::collections::{BTreeMap, HashMap};

use dryfit_trace::{Category, Event, Note, Phase, Probed, Site, Skip};

use super::device::{Device, Origin, PendingOrigin};
use super::failures::{Failure, Failures};
use super::growth::{Growth, Leak};
use super::skips::Skips;

pub struct Crash {
    pub error: String,
    pub out_of_memory: bool,
}

#[derive(Default)]
pub struct Process {
    pub devices: BTreeMap<u8, Device>,
    pub sites: Vec<Site>,
    pub notes: Vec<(Note, Option<u32>)>,
    /// Absent if the hooks never saw CUDA start.
    pub rank: Option<u32>,
    pub phase: Phase,
    /// Those that the real run would have finished, skipped ones too.
    pub steps: u64,
    pub skips: Skips,
    pub probed: Vec<Probed>,
    pub batches: u64,
    /// Since the latest batch.
    pub loader_has_failed: bool,
    pub forward_passes: u64,
    pub backward_passes: u64,
    pub has_optimizer: bool,
    pub has_measured: bool,
    pub allocations: u64,
    /// Whether any pass of a model, as opposed to set-up, allocated on a card.
    pub computed_on_gpu: bool,
    pub failures: Failures,
    /// Whether a whole epoch and the evaluation after it were seen.
    pub has_seen_an_epoch: bool,
    pub crash: Option<Crash>,
    pub finished: bool,
    pub exited: bool,
    step_growth: Growth,
    evaluation_growth: Growth,
    /// If set, peaks are those of this step alone.
    only_step: Option<u64>,
    pending: HashMap<u32, PendingOrigin>,
}

impl Process {
    pub fn new(only_step: Option<u64>) -> Self {
        Self { only_step, ..Self::default() }
    }

    pub fn site(&self, site: Option<u32>) -> Option<&Site> {
        self.sites.get(site? as usize)
    }

    fn device(&mut self, index: u8) -> &mut Device {
        self.devices.entry(index).or_default()
    }

    /// Without the ballast of skipped steps.
    fn allocated_by_the_script(&self) -> u64 {
        self.devices
            .values()
            .map(|device| device.allocated)
            .sum::<u64>()
            .saturating_sub(self.skips.carried_bytes)
    }

    /// Memory that is rising now, in evaluation and then in training.
    pub fn leaks(&self) -> impl Iterator<Item = Leak> {
        let loops = [
            (&self.evaluation_growth, self.forward_passes, "evaluation batch", false),
            (&self.step_growth, self.steps, "step", true),
        ];
        loops.into_iter().filter_map(|(growth, count, unit, trains)| {
            let carried = self.skips.carried_rate().filter(|(_, in_steps)| *in_steps == trains);
            let bytes_each = carried.map(|(rate, _)| rate).or(growth.rate())?;
            Some(Leak { bytes_each, unit, total_bytes: bytes_each.saturating_mul(count) })
        })
    }

    pub fn receive(&mut self, event: Event) {
        let (step, phase) = (self.steps + 1, self.phase);
        let is_past_the_step = self.only_step.is_some_and(|only| step > only);
        match event {
            Event::Allocated { .. } if is_past_the_step => {}
            Event::Allocated { device, address, bytes, reserved, thread } => {
                self.allocations += 1;
                self.computed_on_gpu |= !matches!(phase, Phase::Setup | Phase::Other);
                let origin = self.pending.entry(thread).or_default().clone();
                let device = self.device(device);
                device.peak_reserved = device.peak_reserved.max(reserved);
                device.allocate(address, bytes, origin, step, phase);
            }
            Event::Freed { device, address } => self.device(device).free(address),
            Event::Described { .. } => {}
            Event::Reserved { device, address, bytes } => {
                self.device(device).segments.reserve(address, bytes)
            }
            Event::Released { device, address } => self.device(device).segments.release(address),
            Event::Shared { device, bytes } => self.device(device).shared = bytes,
            Event::Site(site) => self.sites.push(site),
            Event::Attributed { thread, site } => self.attribute(thread, site),
            Event::Labelled { category, addresses } => {
                for device in self.devices.values_mut() {
                    addresses.iter().for_each(|address| device.label(*address, category));
                }
            }
            Event::OutOfMemory { device, requested } => {
                let card = self.device(device);
                let (allocated, earlier_peak) = (card.allocated, card.finished_peak);
                let stranded = (card.segments.pinned_bytes() + card.shared).saturating_sub(allocated);
                // A list of losses grows too, but is not why a long batch fails.
                let leak = self.leaks().find(|leak| leak.total_bytes >= (allocated + requested) / 10);
                self.failures.add(Failure {
                    step,
                    phase,
                    device,
                    requested: Some(requested),
                    allocated,
                    stranded,
                    earlier_peak,
                    leak,
                    ..Failure::default()
                });
            }
            Event::Blamed { site, in_model } => self.failures.blame(site, phase, in_model),
            Event::Crashed { error, out_of_memory } => {
                if out_of_memory && self.failures.outstanding().is_none() {
                    // PyTorch turns down an absurd size without asking its allocator.
                    self.failures.add(Failure { step, phase, ..Failure::default() });
                }
                self.crash = Some(Crash { error, out_of_memory });
            }
            Event::Step => self.end_step(),
            Event::LookingAhead => self.skips.have_begun = true,
            Event::Reading(reading) => self.skips.read(reading),
            Event::Skipped(skip) => self.skip(skip),
            Event::Suspect(suspect) => self.failures.suspect(*suspect),
            Event::Probed(probed) => self.probed.push(probed),
            Event::ForwardEnded => self.end_forward(),
            Event::BackwardEnded => {
                self.backward_passes += 1;
                self.failures.backward_ended(self.has_optimizer);
            }
            Event::Phase(phase) => self.phase = phase,
            Event::EpochEvaluated => self.has_seen_an_epoch = true,
            Event::Batch => (self.batches, self.loader_has_failed) = (self.batches + 1, false),
            Event::LoaderFailed => self.loader_has_failed = true,
            Event::OptimizerCreated => self.has_optimizer = true,
            Event::Measuring => self.has_measured = true,
            Event::Watching { rank } => self.rank = Some(rank),
            Event::Note { note, site } => self.notes.push((note, site)),
            Event::Finished => self.finished = true,
            Event::Exiting => self.exited = true,
        }
    }

    fn attribute(&mut self, thread: u32, site: u32) {
        let in_module = self.site(Some(site)).is_some_and(|site| site.module.is_some());
        let category = match self.phase {
            Phase::Forward | Phase::Evaluation => Category::Activations,
            // A module that runs during backward is a checkpoint making its activations again.
            Phase::Backward if in_module => Category::Activations,
            Phase::Backward | Phase::Optimizer => Category::Temporaries,
            Phase::Setup | Phase::Other => Category::Other,
        };
        if let Some(pending) = self.pending.remove(&thread) {
            let _ = pending.set(Origin { site, category });
        }
    }

    fn end_step(&mut self) {
        self.steps += 1;
        self.failures.step_ended();
        self.devices.values_mut().for_each(|device| device.finished_peak = device.peak.allocated);
        self.step_growth.mark(self.allocated_by_the_script());
        self.evaluation_growth = Growth::default();
        self.begin_step();
    }

    fn skip(&mut self, skip: Skip) {
        self.steps += skip.steps;
        self.forward_passes += skip.turns;
        if skip.steps > 0 {
            self.begin_step();
        }
        self.skips.add(skip);
    }

    fn begin_step(&mut self) {
        if self.only_step == Some(self.steps + 1) {
            self.devices.values_mut().for_each(|device| device.restart_peak(self.steps + 1, Phase::Other));
        }
    }

    fn end_forward(&mut self) {
        self.forward_passes += 1;
        self.failures.forward_ended(!self.has_optimizer && self.backward_passes == 0);
        if self.phase == Phase::Evaluation {
            self.evaluation_growth.mark(self.allocated_by_the_script());
        }
    }

    /// The card that this process filled most.
    pub fn fullest(&self) -> Option<(u8, &Device)> {
        self.devices
            .iter()
            .map(|(index, device)| (*index, device))
            .max_by_key(|(_, device)| device.peak.allocated)
    }
}
