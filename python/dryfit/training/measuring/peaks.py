"""Puts CUDA's peak statistics back, so that each probe can reset them and read its own exactly."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor

# The allocator gives a block up to this size exactly, and may add as much to a bigger one.
_SMALL = 1 << 20
# From this size on, a block gets a segment of its own size.
_OWN_SEGMENT = 10 << 20


@contextlib.contextmanager
def peaks_kept(device: torch.device) -> Iterator[None]:
    if device.type != "cuda":
        yield
        return
    allocated, reserved = torch.cuda.max_memory_allocated(device), torch.cuda.max_memory_reserved(device)
    try:
        yield
    finally:
        torch.cuda.empty_cache()
        _reach(device, allocated, reserved)
        torch.cuda.empty_cache()


def _reach(device: torch.device, allocated: int, reserved: int) -> None:
    """A peak can't be set, only reset to the present. So the present is made to be what the peak was."""

    def take(size: int) -> Tensor:
        return torch.empty(size, dtype=torch.uint8, device=device)

    held: list[Tensor] = []
    cached: list[Tensor] = []
    with contextlib.suppress(torch.OutOfMemoryError):
        while (missing := allocated - torch.cuda.memory_allocated(device)) > 0:
            held.append(take(missing - 2 * _SMALL if missing >= 2 * _OWN_SEGMENT else min(missing, _SMALL)))
        while (missing := reserved - torch.cuda.memory_reserved(device)) > 0:
            cached.append(take(missing if missing >= _OWN_SEGMENT else _SMALL))
    cached.clear()
    torch.cuda.reset_peak_memory_stats(device)
