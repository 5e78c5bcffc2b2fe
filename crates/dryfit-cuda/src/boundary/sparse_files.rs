//! Long runs of zeros become holes in the files that a script writes.
//!
//! A saved weight that has no values is zeros, so a checkpoint of any size takes little disk space or time.
//! Every write of the process comes through here, signal handlers' too: nothing may allocate, lock or panic.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::slice;

use libc::iovec;

const SHORTEST_HOLE: usize = 1 << 18;
const MAX_PARTS: c_int = 1024;
static ZEROS: [u8; 4096] = [0; 4096];

unsafe extern "C" {
    /// glibc's other name for `write`.
    fn __write(file: c_int, start: *const c_void, length: usize) -> isize;
}

/// Whether holes can stand for what is written there.
fn is_plain_file(file: c_int) -> bool {
    let mut status = MaybeUninit::<libc::stat>::zeroed();
    // SAFETY: fstat fills the zeroed struct, and both calls refuse a bad descriptor.
    unsafe {
        libc::fstat(file, status.as_mut_ptr()) == 0
            && status.assume_init().st_mode & libc::S_IFMT == libc::S_IFREG
            && libc::fcntl(file, libc::F_GETFL) & (libc::O_APPEND | libc::O_DIRECT) == 0
    }
}

/// Leaves the file as writing so many zeros would, or else leaves its position alone.
fn make_hole(file: c_int, length: usize) -> bool {
    let Ok(length) = libc::off_t::try_from(length) else { return false };
    let mode = libc::FALLOC_FL_PUNCH_HOLE | libc::FALLOC_FL_KEEP_SIZE;
    // SAFETY: the only pointer is to a static, of which one byte is read.
    unsafe {
        let end = libc::lseek(file, length, libc::SEEK_CUR);
        if end < length {
            return false;
        }
        // Unlike setting the size, writing the last byte can't cut off what another process has added.
        let is_made = libc::pwrite(file, ZEROS.as_ptr().cast(), 1, end - 1) == 1
            && libc::fallocate(file, mode, end - length, length) == 0;
        if !is_made {
            libc::lseek(file, -length, libc::SEEK_CUR);
        }
        is_made
    }
}

fn is_long(start: *const c_void, length: usize) -> bool {
    !start.is_null() && (SHORTEST_HOLE..=isize::MAX as usize).contains(&length)
}

// SAFETY: it takes over the C library's symbol, with the same contract.
#[unsafe(no_mangle)]
unsafe extern "C" fn write(file: c_int, start: *const c_void, length: usize) -> isize {
    if is_long(start, length) && is_plain_file(file) {
        // SAFETY: the caller gives that many readable bytes.
        let bytes = unsafe { slice::from_raw_parts(start.cast::<u8>(), length) };
        if bytes.chunks(ZEROS.len()).all(|chunk| ZEROS.starts_with(chunk)) && make_hole(file, length) {
            return length as isize;
        }
    }
    // SAFETY: the arguments are the caller's own.
    unsafe { __write(file, start, length) }
}

// SAFETY: as for `write`. C++'s streams, and so `torch.save`, use this one.
#[unsafe(no_mangle)]
unsafe extern "C" fn writev(file: c_int, first: *const iovec, count: c_int) -> isize {
    let is_list = !first.is_null() && (1..=MAX_PARTS).contains(&count);
    // SAFETY: the caller gives that many parts.
    let parts = if is_list { unsafe { slice::from_raw_parts(first, count as usize) } } else { &[] };
    if !parts.iter().any(|part| is_long(part.iov_base, part.iov_len)) || !is_plain_file(file) {
        // SAFETY: the arguments are the caller's own.
        return unsafe { libc::syscall(libc::SYS_writev, file, first, count) } as isize;
    }
    let mut total = 0_isize;
    for part in parts {
        // SAFETY: each part is readable.
        let written = unsafe { write(file, part.iov_base, part.iov_len) };
        if written < 0 {
            return if total > 0 { total } else { written };
        }
        total = total.saturating_add(written);
        if written as usize != part.iov_len {
            break;
        }
    }
    total
}
