//! Marks the blocks that Python's garbage collector frees. Most collections free none, and leave no event.

use std::cell::Cell;
use std::ffi::c_int;

use dryfit_trace::Event;

use crate::gpu::recorder;

thread_local! {
    /// The bytes that the collection in this thread has freed, if one is under way.
    static COLLECTED: Cell<Option<u64>> = const { Cell::new(None) };
}

pub fn before_free(bytes: u64) {
    if COLLECTED.get() == Some(0) {
        recorder::record_buffered(&Event::Collecting(true));
    }
    COLLECTED.set(COLLECTED.get().map(|collected| collected + bytes));
}

export_value! {
    /// Returns what was freed since the collection began.
    fn dryfit_collecting(is_starting: c_int) -> u64 {
        let collected = COLLECTED.replace((is_starting != 0).then_some(0)).unwrap_or(0);
        if collected > 0 {
            recorder::record_buffered(&Event::Collecting(false));
        }
        collected
    }
}
