"""Values for what no kernel computed. None is drawn from a generator that the script uses."""

import itertools
import math
from typing import Any

import torch

from dryfit.rehearsal.hooks.training import loop
from dryfit.rehearsal.values import memory
from dryfit.rehearsal.values.kinds import Call
from dryfit.rehearsal.values.memory import INVENTED, STAND_IN

_scalars = itertools.count()


def _generator(*key: int) -> torch.Generator:
    return torch.Generator("cpu").manual_seed(hash(key) & 0xFFFF_FFFF)


def _repeatable(tensor: torch.Tensor, position: int = 0) -> torch.Generator:
    """The same within a training pass, so that a checkpoint's second run takes the shapes of its first."""
    return _generator(loop.turn, position, *tensor.shape)


def generator_for(call: Call) -> torch.Generator:
    """Follows the CUDA generator, so that seeding it or restoring its state repeats the numbers."""
    assert call.operator.generator is not None
    device = next(
        tensor for tensor in call.tensors([*call.operator.read, *call.operator.written]) if tensor.is_cuda
    )
    source: Any = call.argument(call.operator.generator) or torch.cuda.default_generators[device.device.index]
    return _generator(source.initial_seed(), source.get_offset() if source.device.type == "cuda" else 0)


def finite_scalar() -> float:
    """Usually a loss. It falls slowly, so that a script neither stops early nor thinks it has converged."""
    return 0.5 + 50 / (101 + next(_scalars))


def floats(shape: tuple[int, ...], position: int) -> torch.Tensor:
    """On the CPU, for what exists only inside a compiled graph."""
    if math.prod(shape) == 1:
        return torch.full(shape, finite_scalar(), device="cpu")
    return torch.rand(shape, generator=_generator(loop.turn, position, *shape), device="cpu")


def supply(tensor: torch.Tensor, position: int = 0) -> bool:
    """Fill in whatever part of a tensor has no values. Say whether it all has some now."""
    if memory.level(tensor) >= STAND_IN:
        return True
    generator = _repeatable(tensor, position)
    for part in memory.without_values(tensor) if memory.extent(tensor) else [tensor]:
        if tensor.dtype is torch.bool:
            # Keeping everything leans to the larger size.
            memory.store(part, torch.ones((), dtype=torch.bool, device="cpu"), STAND_IN)
        elif not memory.is_float(tensor):
            # Zero is a valid index into anything, and as raw bytes a finite float.
            if not memory.store_zeros(part, STAND_IN):
                memory.store(part, torch.zeros((), device="cpu"), STAND_IN)
        elif tensor.numel() == 1:
            memory.store(part, torch.tensor(finite_scalar(), device="cpu"), STAND_IN)
        else:
            # Between 0 and 1, they pass for probabilities, logits and distances alike.
            memory.store(part, torch.rand(part.shape, generator=generator, device="cpu"), STAND_IN)
    return memory.level(tensor) >= STAND_IN


def fill_on_host(tensor: torch.Tensor) -> None:
    """For a copy of too many floats to keep stand-ins for. Zeros would be filtered out or divided by."""
    if tensor.is_floating_point() and tensor.element_size() > 1:
        tensor.uniform_(generator=_repeatable(tensor))


def supply_indices(call: Call, indices: torch.Tensor) -> None:
    """Rank an input that is too large for stand-ins: random indices, distinct along the ranked dimension."""
    source, name = call.args[0], call.operator.name
    dimension: int | None
    if name == "multinomial":
        dimension = -1
    elif name in ("topk", "kthvalue"):
        dimension = call.args[2] if len(call.args) > 2 else -1
    else:
        default = None if name in ("argmax", "argmin") else -1
        dimension = call.kwargs.get("dim", call.args[1] if len(call.args) > 1 else default)
    count = source.numel() if dimension is None else source.shape[dimension]
    generator = _repeatable(indices)
    if name not in ("topk", "sort", "multinomial"):
        memory.store(
            indices, torch.randint(count, indices.shape, generator=generator, device="cpu"), INVENTED
        )
        return
    assert dimension is not None
    *rows, taken = indices.movedim(dimension, -1).shape
    starts = torch.randint(count, (*rows, 1), generator=generator, device="cpu")
    ranked = (starts + torch.arange(taken, device="cpu")) % count
    memory.store(indices, ranked.movedim(-1, dimension), INVENTED)
