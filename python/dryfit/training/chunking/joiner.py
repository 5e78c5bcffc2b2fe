"""Writes each piece's outputs into the whole batch's, in the batch's order and width."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from dryfit._core import Step
from dryfit.errors import UsageError
from dryfit.training.batches import tree
from dryfit.training.batches.batch import Batch
from dryfit.training.batches.padding import Axis
from dryfit.training.batches.tree import Path
from dryfit.training.batches.trim_check import Finding
from dryfit.training.chunking.layout import Layout, is_same, unjoinable, with_rank
from dryfit.training.memory.fragmentation import set_apart
from dryfit.training.model import total_bytes
from dryfit.training.state import values_are_invented


class Echo:
    """Stands for an input that the module returned unchanged. A dataclass would be taken for a container."""

    def __init__(self, path: Path) -> None:
        self.path = path


class Joiner:
    def __init__(self, batch: Batch, layout: Layout, trimmed: Sequence[tuple[Axis, Finding]]) -> None:
        self._batch, self._layout, self._trimmed = batch, layout, trimmed
        self._shell: Any = None
        self._whole: dict[Path, Any] = {}
        # For each output that lost positions: their dimension, and its axis.
        self._cuts: dict[Path, dict[int, Axis]] = {}

    @property
    def bytes(self) -> int:
        return total_bytes(tensor for tensor in self._whole.values() if isinstance(tensor, Tensor))

    def prepare(self, output: Any) -> bool:
        """Allocates, which may fail, before `add` writes anything. True the first time."""
        if self._whole:
            return False
        leaves = tree.leaves(output)
        self._whole = {path: self._blank(path, leaf) for path, leaf in leaves.items()}
        self._shell = tree.replace(output, dict.fromkeys(leaves, ...))
        return True

    def add(self, output: Any, step: Step, *, is_filler: bool = False) -> None:
        leaves = tree.leaves(output)
        for path in leaves.keys() ^ self._whole.keys():
            raise unjoinable(path, leaves.get(path))
        rows = step.rows
        index = torch.tensor([] if is_filler else rows, dtype=torch.long, device="cpu")
        for path, leaf in leaves.items():
            whole, dim = self._whole[path], self._layout.row_dims.get(path)
            if dim is None or isinstance(whole, Echo):
                if not (
                    getattr(leaf, "path", None) == whole.path
                    if isinstance(whole, Echo)
                    else is_same(leaf, whole)
                ):
                    raise unjoinable(path, leaf)
            elif isinstance(leaf, list):
                for row, item in zip(index.tolist(), leaf, strict=False):
                    whole[row] = item
            else:
                part = with_rank(leaf, whole.ndim, dim)
                cuts = self._cuts_of(path, whole, part, rows)
                part = part.narrow(dim, 0, 0) if is_filler else part
                self._whole[path] = _Place.apply(
                    whole, part, dim, index.to(whole.device, non_blocking=True), cuts
                )

    def result(self) -> Any:
        for path, cuts in self._cuts.items():
            whole = self._whole[path]
            if whole.requires_grad and not values_are_invented(whole.device):
                whole.register_hook(_PaddingGuard(path, self._layout.row_dims[path], cuts))
        inputs = self._batch.leaves
        found = {
            path: inputs[leaf.path] if isinstance(leaf, Echo) else leaf for path, leaf in self._whole.items()
        }
        return tree.replace(self._shell, found)

    def _blank(self, path: Path, leaf: Any) -> Any:
        dim = self._layout.row_dims.get(path)
        if dim is None or isinstance(leaf, Echo):
            return leaf
        if isinstance(leaf, list):
            return [None] * self._batch.rows
        shape = list(with_rank(leaf, self._layout.ranks[path], dim).shape)
        shape[dim] = self._batch.rows
        for length_dim, axis in self._length_dims(path).items():
            shape[length_dim] = axis.width
        return set_apart(leaf.device, lambda: leaf.new_zeros(shape))

    def _length_dims(self, path: Path) -> dict[int, Axis]:
        return {dim: axis for axis, finding in self._trimmed for dim in finding.length_dims.get(path, ())}

    def _cuts_of(self, path: Path, whole: Tensor, part: Tensor, rows: list[int]) -> dict[int, Axis]:
        if (
            part.ndim != whole.ndim
            or part.dtype != whole.dtype
            or part.shape[self._layout.row_dims[path]] != len(rows)
        ):
            raise unjoinable(path, part)
        cuts = {}
        for dim, (size, full) in enumerate(zip(part.shape, whole.shape, strict=True)):
            if size != full and dim != self._layout.row_dims[path]:
                # `pad_packed_sequence` is as wide as its longest row, whatever the input's width.
                packed = (
                    a for a in self._batch.axes if (max(a.extents[r] for r in rows), a.width) == (size, full)
                )
                axis = self._length_dims(path).get(dim) or next(packed, None)
                if axis is None:
                    raise unjoinable(path, part)
                cuts[dim] = axis
        if cuts.keys() & self._length_dims(path).keys():
            self._cuts.setdefault(path, {}).update(cuts)
        return cuts


class _Place(torch.autograd.Function):
    """Unlike indexed assignment it never copies the whole gradient, since no row is written twice."""

    @staticmethod
    def forward(
        context: Any, whole: Tensor, part: Tensor, dim: int, index: Tensor, cuts: dict[int, Axis]
    ) -> Tensor:
        context.place = dim, index, cuts, part.shape
        context.mark_dirty(whole)
        _window(whole, cuts, part.shape).index_copy_(dim, index, part)
        return whole

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        dim, index, cuts, shape = context.place
        return gradient, _window(gradient, cuts, shape).index_select(dim, index), None, None, None


def _window(whole: Tensor, cuts: dict[int, Axis], shape: torch.Size) -> Tensor:
    for dim, axis in cuts.items():
        whole = axis.cut(whole, dim, shape[dim])
    return whole


@dataclass(frozen=True)
class _PaddingGuard:
    """Watches untrimmed padding too: in max pooling, a trimmed zero may lose where a value would win."""

    path: Path
    row_dim: int
    cuts: dict[int, Axis]

    def __call__(self, gradient: Tensor | None) -> None:
        for dim, axis in self.cuts.items() if gradient is not None else ():
            assert gradient is not None
            sizes = gradient.detach().movedim((self.row_dim, dim), (0, 1))[..., None]
            sizes = torch.linalg.vector_norm(sizes, torch.inf, dim=tuple(range(2, sizes.ndim)))
            extents = torch.tensor(axis.extents, device=sizes.device)
            is_padding = torch.arange(axis.width, device=sizes.device) >= extents[:, None]
            # An overflow under GradScaler spreads NaN everywhere, and that step is skipped anyway.
            if ((sizes > 0) & sizes.isfinite() & is_padding).any():
                raise UsageError(
                    f"A gradient reached padded positions of {tree.show(self.path, 'output')}, which were "
                    "trimmed and hold zeros. Mask them, in pooling and in the loss, or pass `trim=False` to "
                    "`dryfit.chunk`."
                )
