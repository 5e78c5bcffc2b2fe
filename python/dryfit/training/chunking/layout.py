"""Learns where the rows are in each of a module's outputs, by running it on two small pieces."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from dryfit.training.batches import tree
from dryfit.training.batches.tree import Path
from dryfit.training.batches.trim_check import differs, is_coarse
from dryfit.training.memory.failures import is_out_of_memory
from dryfit.training.model import Coupled, check_unchanged
from dryfit.training.schedule import Schedule
from dryfit.training.state import Autocast, Buffers, Randomness, values_are_invented, without_dropout


@dataclass(frozen=True)
class Layout:
    # The outputs that are not here are the same for every piece. A list's rows are its dimension 0.
    row_dims: dict[Path, int]
    # The number of dimensions, which one row's output may have lost to `squeeze()`.
    ranks: dict[Path, int]


def survey(schedule: Schedule, forward: Callable[[Any], Any], is_guarded: bool) -> Layout:
    """Unless `is_guarded`, rows that depend on each other are let through."""
    batch, model = schedule.batch, schedule.model
    run = functools.partial(_run, schedule, forward, is_guarded)
    short = sorted(range(batch.rows), key=lambda row: sum(axis.extents[row] for axis in batch.axes))
    first, last = short[0], short[min(1, batch.rows - 1)]
    # The two pieces end in the same row, and have the same longest one. Two rows suit a model that squeezes.
    pairs = [([first, last], [last, first, last]), ([last], [first, last])]
    if model.is_sharded or batch.rows < 3 or schedule.job.limits.memory or not schedule.allows(pairs[0][1]):
        del pairs[0]
    with batch.blaming_unbatched():
        if (
            not model.is_sharded
            and not schedule.allows([first, last])
            and (layout := _evident(run([last])[0]))
        ):
            return layout
        for few, more in pairs:
            try:
                (small, _), (large, was_random) = run(few), run(more)
            except Exception as error:
                if model.is_sharded or not is_out_of_memory(error):
                    raise
            else:
                by_value = is_guarded and not was_random and not values_are_invented(model.device)
                return _compare(small, large, len(few), len(more), schedule, by_value)
        if layout := _evident(run([last])[0]):
            return layout
    raise torch.OutOfMemoryError("Two rows are needed once, to learn where the rows are in the outputs.")


def _run(
    schedule: Schedule, forward: Callable[[Any], Any], is_guarded: bool, rows: list[int]
) -> tuple[dict[Path, Any], bool]:
    model = schedule.model
    with torch.no_grad(), model.trial(), without_dropout(model.modules):
        randomness, buffers = Randomness(model.devices), Buffers(model.modules, deep=True)
        output = forward(schedule.batch.take(rows, schedule.trimmed, schedule.step_for(rows).widths))
        if is_guarded and schedule.batch.rows > 1:
            check_unchanged(buffers)
        return tree.leaves(output), randomness.has_moved()


def _evident(outputs: dict[Path, Any]) -> Layout | None:
    """From one row alone, if each output is a tensor whose only dimension of size 1 is the first."""
    tensors = {path: output for path, output in outputs.items() if not tree.is_plain(output)}
    if all(
        isinstance(t, Tensor) and t.shape[:1] == (1,) and 1 not in t.shape[1:-1] and t.shape != (1,)
        for t in tensors.values()
    ):
        return Layout(dict.fromkeys(tensors, 0), {path: tensor.ndim for path, tensor in tensors.items()})
    return None


def _compare(
    small: dict[Path, Any], large: dict[Path, Any], few: int, more: int, schedule: Schedule, by_value: bool
) -> Layout:
    for path in small.keys() ^ large.keys():
        raise Coupled(
            f"{tree.show(path[:-1], 'output')} has other parts for other rows. Return tensors instead."
        )
    is_rounded = Autocast(schedule.model.devices).is_on or any(map(is_coarse, schedule.model.parameters))
    layout = Layout({}, {})
    for path, big in large.items():
        little = small[path]
        if isinstance(big, list) and (len(little), len(big)) == (few, more):
            layout.row_dims[path] = 0
        elif not isinstance(big, Tensor):
            if hasattr(big, "get_seq_length") or not is_same(little, big):
                raise unjoinable(path, big)
        elif little.shape == big.shape:
            if "loss" in tree.name(path) or not path or (by_value and not is_same(little, big)):
                raise unjoinable(path, big)
        else:
            dim = layout.row_dims[path] = _row_dim(path, little, big, few, more)
            layout.ranks[path] = big.ndim
            little = with_rank(little, big.ndim, dim)
            tolerance = 0.1 if is_rounded or is_coarse(big) else 2e-3
            if (
                by_value
                and big.is_floating_point()
                and differs(little.select(dim, -1), big.select(dim, -1), tolerance)
            ):
                raise Coupled(
                    f"a row of {tree.show(path, 'output')} depends on the other rows. Chunk only the part "
                    "that treats each row alone, with the rows in the first dimension of every batched "
                    "input."
                )
    return layout


def _row_dim(path: Path, little: Tensor, big: Tensor, few: int, more: int) -> int:
    for dim, size in enumerate(big.shape):
        expected = [*big.shape[:dim], few, *big.shape[dim + 1 :]]
        was_squeezed = little.ndim < big.ndim and [n for n in expected if n != 1] == [
            n for n in little.shape if n != 1
        ]
        if size == more and (list(little.shape) == expected or was_squeezed):
            return dim
    raise unjoinable(path, big)


def with_rank(tensor: Tensor, rank: int, row_dim: int) -> Tensor:
    """Gives one row's output back the dimension that `squeeze()` took."""
    return tensor.unsqueeze(row_dim) if tensor.ndim == rank - 1 else tensor


def is_same(left: Any, right: Any) -> bool:
    if isinstance(left, Tensor) and isinstance(right, Tensor):
        is_blind = values_are_invented(left.device)
        return left.shape == right.shape and (is_blind or not differs(left.detach(), right.detach(), 1e-6))
    is_comparable = tree.is_plain(left) or isinstance(left, list | tuple | torch.dtype | torch.device)
    return left is right or (is_comparable and bool(left == right))


def unjoinable(path: Path, output: Any) -> Coupled:
    name = tree.show(path, "output")
    if hasattr(output, "get_seq_length"):
        return Coupled(f"{name} is a key-value cache, and would hold only one piece. Pass `use_cache=False`.")
    if isinstance(output, Tensor) and output.numel() == 1:
        return Coupled(
            f"{name} is one number for all rows, such as a mean loss. Compute it outside the chunked module, "
            "with no `labels=`, or use `dryfit.backward`."
        )
    kind = f"of shape {tuple(output.shape)}" if isinstance(output, Tensor) else f"a {type(output).__name__}"
    return Coupled(
        f"{name}, {kind} for one piece, does not have one entry of a fixed shape for each row. "
        "Chunk only the part whose outputs do."
    )
