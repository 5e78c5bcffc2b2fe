//! The live blocks in order of birth, from which the hooks tell what each step leaves behind.

use std::collections::{BTreeMap, HashMap};
use std::ffi::c_int;

use crate::boundary::pointers::Out;
use crate::boundary::process::PerProcess;

#[derive(Default)]
struct Ages {
    births: u64,
    birth_at: HashMap<usize, u64>,
    /// PyTorch's number for the device, and the block's size.
    live: BTreeMap<u64, (i8, u64)>,
}

static AGES: PerProcess<Ages> = PerProcess::new();

pub fn born(device: i8, address: usize, bytes: u64) {
    let ages = &mut *AGES.lock();
    ages.birth_at.insert(address, ages.births);
    ages.live.insert(ages.births, (device, bytes));
    ages.births += 1;
}

pub fn freed(address: usize) {
    let mut ages = AGES.lock();
    if let Some(birth) = ages.birth_at.remove(&address) {
        ages.live.remove(&birth);
    }
}

export_value! {
    fn dryfit_births() -> u64 {
        AGES.lock().births
    }

    /// Counts the live blocks born in `first..end`, and writes the birth and size of as many as there is room for.
    fn dryfit_blocks(device: c_int, first: u64, end: u64, blocks: Out<[u64; 2]>, room: usize) -> usize {
        let ages = AGES.lock();
        let on_device = ages.live.range(first..end.max(first)).filter(|(_, block)| c_int::from(block.0) == device);
        let found: Vec<_> = on_device.map(|(birth, (_, bytes))| [*birth, *bytes]).collect();
        blocks.set_all(&found[..found.len().min(room)]);
        found.len()
    }
}
