"""Which parts of a batch have one entry per row, and how to take some rows of them."""

import contextlib
import copy
import functools
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from dryfit import _core
from dryfit.training.batches import tree
from dryfit.training.batches.padding import Axis, find_axes, is_integer
from dryfit.training.batches.tree import Path
from dryfit.training.memory.failures import is_out_of_memory
from dryfit.training.model import Coupled

# For the cost, this many numbers of an image or a waveform count as a token.
_NUMBERS_PER_TOKEN = 768
_PACKING_NAMES = ("grid_thw", "cu_seq", "offsets")
_PER_ITEM_NAMES = ("pixel_values", "patches", "input_features", "image_sizes")


class Batch:
    """`shared` holds the shapes of the tensors that were not per row in earlier batches, and is updated."""

    def __init__(self, value: Any, shared: dict[Path, torch.Size] | None = None) -> None:
        shared = {} if shared is None else shared
        self.value = value
        leaves = tree.leaves(value)
        self.rows = _count_rows(value, leaves, shared)
        self.leaves = tree.leaves(value, whole=_row_lists(value, leaves, self.rows))
        self.per_row = {
            path: leaf
            for path, leaf in self.leaves.items()
            if _length(leaf) == self.rows
            and not (isinstance(leaf, Tensor) and shared.get(path) == leaf.shape)
        }
        self.tensors = {path: leaf for path, leaf in self.per_row.items() if isinstance(leaf, Tensor)}
        self.unbatched = {
            path: leaf
            for path, leaf in self.leaves.items()
            if isinstance(leaf, Tensor) and leaf.ndim > 0 and path not in self.per_row
        }
        for path in self.tensors:
            shared.pop(path, None)
        # One row is also how a tensor broadcasts, and a batch can be one row at any time.
        shared.update({path: leaf.shape for path, leaf in self.unbatched.items() if len(leaf) > 1})

    @functools.cached_property
    def axes(self) -> list[Axis]:
        return find_axes(self.tensors) if self.rows else []

    @property
    def signature(self) -> tuple[object, ...]:
        """Equal for batches that differ only in their sizes and values."""
        kinds = (
            (leaf.dtype, leaf.ndim, leaf.requires_grad, path in self.per_row)
            if isinstance(leaf, Tensor)
            else (leaf if isinstance(leaf, bool) else type(leaf))
            for path, leaf in self.leaves.items()
        )
        return tuple(zip(self.leaves, kinds, strict=True))

    def lengths(self, trimmed: Sequence[Axis]) -> _core.Lengths:
        """The planner's view: the `trimmed` axes, then the widest of the rest."""
        cut = {path for axis in trimmed for path in axis.paths}
        rest = [tensor for path, tensor in self.tensors.items() if path not in cut and tensor.ndim >= 2]
        widths = sorted({tensor.shape[1] for tensor in rest if _is_sequence(tensor)})
        numbers = sum(tensor.numel() for tensor in rest if tensor.is_floating_point()) // self.rows
        axes = [axis.extents for axis in trimmed] + [[width] * self.rows for width in widths[-1:]]
        return _core.Lengths(self.rows, axes, sum(widths[:-1]) + numbers // _NUMBERS_PER_TOKEN)

    def take(self, rows: Sequence[int], trimmed: Sequence[Axis] = (), widths: Sequence[int] = ()) -> Any:
        """A copy, so that a forward which edits its inputs spoils neither the batch nor a second try."""
        cuts = {path: cut for cut in zip(trimmed, widths, strict=False) for path in cut[0].paths}
        is_run = list(rows) == list(range(rows[0], rows[0] + len(rows)))
        index = functools.cache(lambda device: torch.tensor(rows).to(device, non_blocking=True))
        taken: dict[Path, Any] = {}
        for path, leaf in self.per_row.items():
            if isinstance(leaf, list | tuple):
                taken[path] = type(leaf)(tree.map_tensors(torch.clone, leaf[row]) for row in rows)
            elif not isinstance(leaf, Tensor):
                taken[path] = leaf[list(rows)]
            else:
                if path in cuts:
                    leaf = cuts[path][0].cut(leaf, 1, cuts[path][1])
                if is_run and leaf.layout is torch.strided:
                    taken[path] = leaf.narrow(0, rows[0], len(rows)).clone()
                else:
                    taken[path] = leaf.index_select(0, index(leaf.device))
        return tree.replace(self.value, taken)

    def copy(self) -> "Batch":
        """With its own rows. Unbatched tensors are shared."""
        twin = copy.copy(self)
        twin.value = self.take(range(self.rows))
        twin.leaves = {path: tree.at(twin.value, path) for path in self.leaves}
        twin.per_row = {path: twin.leaves[path] for path in self.per_row}
        twin.tensors = {path: twin.leaves[path] for path in self.tensors}
        return twin

    def describe_row(self, row: int) -> str:
        lengths = [axis.extents[row] for axis in self.axes]
        lengths = lengths or [tensor.shape[1] for tensor in self.tensors.values() if _is_sequence(tensor)]
        if lengths:
            return f"Row {row} of the batch, of length {max(lengths):,},"
        shapes = [tuple(tensor.shape[1:]) for tensor in self.tensors.values()]
        return f"Row {row} of the batch" + (f", of shape {max(shapes, key=len)}," if shapes else "")

    def obstacle(self, *, is_all_data: bool = False) -> str | None:
        """Why this batch does not split by row. Unless it `is_all_data`, it may hold a table for all rows."""
        way_out = "Give it one entry per row, and flatten or pack it inside the model."
        for path, leaf in self.leaves.items():
            if hasattr(leaf, "get_seq_length"):
                return f"{tree.show(path)} is a key-value cache for all rows together. Leave it out."
            if _hides_tensors(leaf):
                return (
                    f"{tree.show(path)} is a {type(leaf).__name__}, whose rows can't be told apart. {way_out}"
                )
        packing = [path for path, leaf in self.leaves.items() if _marks_packing(path, leaf)]
        flattened = [path for path, leaf in self.unbatched.items() if self._is_flattened(path, leaf)]
        if flattened or packing:
            names = " and ".join(map(tree.show, dict.fromkeys(flattened + packing)))
            return f"the items of several rows are flattened together in {names}. {way_out}"
        for path, tensor in self.unbatched.items():
            if is_all_data and len(tensor) > self.rows and (tensor.ndim > 1 or is_integer(tensor)):
                return (
                    f"{tree.show(path)} has {len(tensor)} entries for {self.rows} rows. {way_out} "
                    "If it is the same for all rows, keep it out of the batch."
                )
        return None

    @contextlib.contextmanager
    def blaming_unbatched(self) -> Iterator[None]:
        """If a piece fails, the likely reason is a tensor that was passed on whole."""
        try:
            yield
        except (RuntimeError, ValueError, IndexError) as error:
            suspects = [path for path, t in self.unbatched.items() if len(t) > 1 or self.rows in t.shape]
            if not suspects or is_out_of_memory(error):
                raise
            raise Coupled(
                f"{' and '.join(map(tree.show, suspects))} must go with the rows, and its first dimension is "
                f"not their {self.rows}. Give it one entry per row, and flatten or transpose it inside the "
                f"model. A piece raised {error!r}."
            ) from error

    def _is_flattened(self, path: Path, tensor: Tensor) -> bool:
        if _is_named(path, _PER_ITEM_NAMES):
            return len(tensor) > 1 or tree.name(path).startswith("pixel")
        if len(tensor) <= self.rows:
            return False
        counts = [
            counts
            for path, counts in self.tensors.items()
            if is_integer(counts)
            and counts.ndim <= 2
            and counts[0].numel() <= 3
            and "label" not in tree.name(path)
        ]
        return tensor.ndim > 1 and any(
            int(c.reshape(self.rows, -1).prod(1).sum()) == len(tensor) for c in counts
        )


def _count_rows(value: Any, leaves: dict[Path, Any], shared: dict[Path, torch.Size]) -> int:
    tensors = {
        path: leaf
        for path, leaf in leaves.items()
        if isinstance(leaf, Tensor) and leaf.ndim > 0 and not isinstance(leaf, torch.nn.Parameter)
    }
    if not tensors:
        return next((length for leaf in leaves.values() if (length := _length(leaf)) is not None), 0)
    for path, tensor in tensors.items():
        if tree.name(path) in ("input_ids", "inputs_embeds") and not isinstance(path[-1], int):
            return len(tensor)
    tensors = {path: leaf for path, leaf in tensors.items() if shared.get(path) != leaf.shape} or tensors
    lists = {path: _outermost_list(value, path) for path in tensors}
    outside = {len(tensor) for path, tensor in tensors.items() if lists[path] is None}
    for start in dict.fromkeys(filter(None, lists.values())):
        # Rows of different shapes, such as images and their boxes, come as lists.
        items = len(tree.at(value, start))
        sizes = {len(tensor) for path, tensor in tensors.items() if lists[path] == start}
        is_batched = len(sizes) == 1 and (not outside or sizes <= outside)
        if not is_batched and (not outside or items in outside):
            return items
    first, *others = tensors.values()
    if is_integer(first) or any(len(other) == len(first) for other in others):
        return len(first)
    # A lone vector of floats ahead of the inputs is more likely a setting than the rows.
    return len(next((tensor for tensor in tensors.values() if tensor.ndim > 1), first))


def _outermost_list(value: Any, path: Path) -> Path | None:
    """The batch itself may be a list of fields, so it doesn't count."""
    inner = (path[:depth] for depth in range(1, len(path)) if isinstance(path[depth], int))
    return next((start for start in inner if isinstance(tree.at(value, start), list)), None)


def _row_lists(value: Any, leaves: dict[Path, Any], rows: int) -> set[Path]:
    """The lists with an item for each row. A list of batched tensors is not one, whatever its length."""
    unbatched = (path for path, leaf in leaves.items() if _length(leaf) != rows and not tree.is_plain(leaf))
    lists = {_outermost_list(value, path) for path in unbatched}
    return {path for path in lists if path is not None and len(tree.at(value, path)) == rows}


def _length(leaf: Any) -> int | None:
    """None for what could not have rows."""
    if isinstance(leaf, Tensor):
        return leaf.size(0) if leaf.ndim and not isinstance(leaf, torch.nn.Parameter) else None
    if isinstance(leaf, list) or (type(leaf) is tuple and leaf and isinstance(leaf[0], str)):
        return len(leaf)
    numpy = sys.modules.get("numpy")
    return len(leaf) if numpy and isinstance(leaf, numpy.ndarray) and leaf.ndim else None


def _is_sequence(tensor: Tensor) -> bool:
    return tensor.ndim == 3 or (tensor.ndim == 2 and not tensor.is_floating_point())


def _is_named(path: Path, words: tuple[str, ...]) -> bool:
    return any(word in tree.name(path) for word in words)


def _marks_packing(path: Path, leaf: Any) -> bool:
    if not (_is_named(path, _PACKING_NAMES) and isinstance(leaf, Tensor) and is_integer(leaf)):
        return False
    # As EmbeddingBag takes them, they rise from 0.
    return "offsets" not in tree.name(path) or (leaf.ndim == 1 and len(leaf) > 1 and int(leaf[0]) == 0)


def _hides_tensors(leaf: Any) -> bool:
    if isinstance(leaf, Tensor):
        return leaf.is_nested
    if isinstance(leaf, torch.nn.utils.rnn.PackedSequence):
        return True
    fields = {} if callable(leaf) else getattr(leaf, "__dict__", {})
    return any(tensor.ndim for field in fields.values() for tensor in tree.tensors(field).values())
