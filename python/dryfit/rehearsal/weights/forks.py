"""Lets a process fork while it holds more unfilled weights than the machine has RAM.

Linux merges neighbouring allocations into one area, and refuses to fork if any area is larger than the RAM. A
page with other flags keeps them apart.
"""

import ctypes
import mmap

import torch

_MAX_AREA_BYTES = 1 << 28

_advise = ctypes.CDLL(None).madvise
_advise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
_unbroken_bytes = 0


def keep_apart(storage: torch.UntypedStorage) -> None:
    global _unbroken_bytes
    # Not for every tensor, as a process may only have 65,530 areas.
    _unbroken_bytes += storage.nbytes()
    if _unbroken_bytes >= _MAX_AREA_BYTES:
        _unbroken_bytes = 0
        page = (storage.data_ptr() // mmap.PAGESIZE + 1) * mmap.PAGESIZE
        _advise(page, mmap.PAGESIZE, mmap.MADV_DONTDUMP)
