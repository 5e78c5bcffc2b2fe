"""Tries one row with and without its padding, before any padding is trimmed."""

import contextlib
import enum
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from dryfit.training.batches import rotary, tree
from dryfit.training.batches.batch import Batch
from dryfit.training.batches.padding import IGNORED_LABEL, Axis, is_labels
from dryfit.training.batches.tree import Path
from dryfit.training.memory.failures import is_out_of_memory
from dryfit.training.model import Model
from dryfit.training.ranks import on_any_rank
from dryfit.training.state import Randomness, values_are_invented, without_dropout

Forward = Callable[[Any], Any]

# Enough padding to show its effect, whatever the batch's width.
_MIN_PADDING = 16


class Padding(enum.Enum):
    IS_HARMLESS = enum.auto()
    CHANGES_RESULTS = enum.auto()
    # The model fails without it, or gives outputs that could not be padded back.
    IS_NEEDED = enum.auto()


@dataclass(frozen=True)
class Finding:
    padding: Padding
    # The dimensions of each output that are as long as the input.
    length_dims: dict[Path, list[int]] = field(default_factory=dict)


@dataclass
class _Pass:
    outputs: dict[Path, Tensor] = field(default_factory=dict)
    # What linear layers got as one vector for the row. A new head hides in the loss what shows clearly here.
    pooled: dict[tuple[nn.Module, int], Tensor] = field(default_factory=dict)
    is_coarse: bool = False
    was_random: bool = False


class TrimCheck:
    """Remembers its finding for each axis."""

    def __init__(self, max_tokens: int | None) -> None:
        self._max_tokens = max_tokens
        self._findings: dict[Hashable, Finding] = {}
        self._needs_eval_mode = False

    def findings(self, model: Model, batch: Batch, forward: Forward) -> list[tuple[Axis, Finding]]:
        """For the axes that have padding. One that this batch can't decide is left out."""
        has_positions = model.has_relative_positions or any(
            "position_ids" in tree.name(p) for p in batch.tensors
        )
        # Trimming on the left moves every token, which absolute positions would notice.
        axes = [axis for axis in batch.axes if axis.is_padded and (has_positions or not axis.pads_left)]
        axes = [axis for axis in axes if axis.width <= rotary.widest_to_trim(model)]
        pending = [axis for axis in axes if axis.key not in self._findings]
        while on_any_rank(model, bool(pending)):
            if not pending:
                for _ in range(2):
                    self._run(model, forward, batch.take([0]))
            elif self._decide(model, batch, pending[-1], forward):
                pending.pop()
        return [(axis, self._findings[axis.key]) for axis in axes if axis.key in self._findings]

    def _decide(self, model: Model, batch: Batch, axis: Axis, forward: Forward) -> bool:
        """False if it should be tried again."""
        row = _shortest_labelled_row(batch, axis)
        narrow = axis.extents[row]
        wide = min(
            axis.width, narrow + max(narrow, _MIN_PADDING), max(self._max_tokens or axis.width, narrow + 1)
        )
        try:
            padded, trimmed = (
                self._run(model, forward, batch.take([row], [axis], [w])) for w in (wide, narrow)
            )
        except Exception as error:
            if model.is_sharded:
                raise
            # If the model is simply broken, the real forward will say so.
            if not is_out_of_memory(error):
                self._findings[axis.key] = Finding(Padding.IS_NEEDED)
            return True
        if padded.was_random and not self._needs_eval_mode:
            self._needs_eval_mode = True
            return False
        if finding := _compare(padded, trimmed, axis, wide, narrow, values_are_invented(model.device)):
            self._findings[axis.key] = finding
        return True

    def _run(self, model: Model, forward: Forward, piece: Any) -> _Pass:
        seen = _Pass()
        no_dropout = without_dropout(model.modules, in_eval_mode=self._needs_eval_mode)
        with torch.no_grad(), model.trial(), no_dropout, _watching(model, seen):
            randomness = Randomness(model.devices)
            seen.outputs = tree.tensors(forward(piece))
            seen.was_random = randomness.has_moved()
        return seen


def _shortest_labelled_row(batch: Batch, axis: Axis) -> int:
    """The loss of a row with no label says nothing. In a causal model, nor does that of a single token."""
    is_usable = [extent > 1 for extent in axis.extents]
    for path, tensor in batch.tensors.items():
        if is_labels(path, tensor):
            labelled = (tensor != IGNORED_LABEL).reshape(batch.rows, -1).any(1).tolist()
            is_usable = [a and b for a, b in zip(is_usable, labelled, strict=True)]
    padded = (row for row, extent in enumerate(axis.extents) if extent < axis.width)
    return min(padded, key=lambda row: (not is_usable[row], axis.extents[row]))


@contextlib.contextmanager
def _watching(model: Model, seen: _Pass) -> Iterator[None]:
    calls: dict[nn.Module, int] = {}

    def note(module: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        seen.is_coarse |= isinstance(output, Tensor) and is_coarse(output)
        if isinstance(module, nn.Linear) and inputs and inputs[0].shape[:-1] == (1,):
            calls[module] = calls.get(module, 0) + 1
            seen.pooled[module, calls[module]] = inputs[0].clone()

    with contextlib.ExitStack() as stack:
        for module in model.hookable:
            stack.callback(module.register_forward_hook(note).remove)
        yield


def is_coarse(tensor: Tensor) -> bool:
    """Whether it was rounded to about three digits."""
    if tensor.is_cuda and torch.get_float32_matmul_precision() != "highest":
        return tensor.is_floating_point()
    return is_half(tensor)


def is_half(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.element_size() < 4


def differs(left: Tensor, right: Tensor, tolerance: float) -> bool:
    if not left.is_floating_point():
        return not torch.equal(left, right)
    left, right = (tensor.float().nan_to_num(0, 0, 0) for tensor in (left, right))
    return bool((left - right).norm() > tolerance * right.norm())


def _compare(
    padded: _Pass, trimmed: _Pass, axis: Axis, wide: int, narrow: int, blind: bool
) -> Finding | None:
    if padded.was_random or padded.outputs.keys() != trimmed.outputs.keys():
        return Finding(Padding.IS_NEEDED)
    pairs = [(padded.pooled[key], vector) for key, vector in trimmed.pooled.items() if key in padded.pooled]
    length_dims = {}
    for path, short in trimmed.outputs.items():
        long = padded.outputs[path]
        length_dims[path] = [
            dim for dim in range(min(long.ndim, short.ndim)) if long.shape[dim] == wide != short.shape[dim]
        ]
        for dim in length_dims[path]:
            long = axis.cut(long, dim, narrow)
        if long.shape != short.shape:
            return Finding(Padding.IS_NEEDED)
        pairs.append((long, short))
    if blind:
        return Finding(Padding.IS_HARMLESS, length_dims)
    if any(short.ndim == 0 and not short.isfinite() for _, short in pairs):
        return None
    for long, short in pairs:
        if short.ndim:
            tolerance = 5e-2 if padded.is_coarse else 1e-4
        else:
            # On the left, a loss may lose just one token's term, which rounding could hide.
            tolerance = 1e-2 if padded.is_coarse and not axis.pads_left else 5e-6
        if differs(long, short, tolerance):
            return Finding(Padding.CHANGES_RESULTS)
    return Finding(Padding.IS_HARMLESS, length_dims)
