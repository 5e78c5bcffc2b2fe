"""The rows' lengths, from whatever holds them."""

import contextlib
import itertools
import numbers
import os
import sys
from collections.abc import Iterable, Mapping, Set
from typing import Any, NamedTuple

from dryfit import _core
from dryfit.errors import UsageError

MAX_LENGTH = (1 << 32) - 1
# More are surely tokens, or columns that were not zipped.
MAX_AXES = 8

_WANTED = "Give one length for each row, or a few, as in `list(zip(source_lengths, target_lengths))`."


class Lengths(NamedTuple):
    # Row by row, in 32 bits each, little-endian.
    packed: bytes
    axes: int

    @property
    def rows(self) -> int:
        return len(self.packed) // (4 * self.axes)


def read(lengths: Any) -> Lengths:
    if isinstance(lengths, str | os.PathLike):
        lengths = _load(os.fspath(lengths))
    # A column of a `datasets` table is hundreds of times slower row by row.
    elif issubclass(type(lengths), getattr(sys.modules.get("datasets"), "Column", ())):
        lengths = lengths[:]
    # pandas and Arrow
    elif hasattr(lengths, "to_numpy"):
        with contextlib.suppress(ValueError, ImportError):
            lengths = lengths.to_numpy()
    if packed := _from_integer_array(lengths):
        return packed
    rows = _as_list(lengths)
    if rows is None:
        raise UsageError(f"`lengths` can't be a {type(lengths).__name__}. {_WANTED}")
    if not rows or (first := _as_list(rows[0])) is None:
        return _pack(rows, 1)
    _check_axes(len(first))
    rows = [row if type(row) in (list, tuple) else _as_list(row) for row in rows]
    for index, row in enumerate(rows):
        if row is None or len(row) != len(first):
            count = 1 if row is None else len(row)
            raise UsageError(f"Row 0 has {len(first)} lengths, and row {index} has {count}. {_WANTED}")
    return _pack(list(itertools.chain.from_iterable(rows)), len(first))


def _load(path: str) -> Any:
    try:
        from numpy.lib.format import open_memmap

        return open_memmap(path, mode="r")
    except (ImportError, OSError, ValueError) as error:
        raise UsageError(
            f"Can't read lengths from {path}: {error}. It should be a .npy file, such as "
            "`dryfit scan --lengths` writes."
        ) from None


def _from_integer_array(lengths: Any) -> Lengths | None:
    """The quick way. Whatever it can't take goes the slow way, which names the bad row."""
    numpy = sys.modules.get("numpy")
    if not numpy or not isinstance(lengths, numpy.ndarray) or numpy.ma.is_masked(lengths):
        return None
    if lengths.dtype.kind not in "iu" or lengths.ndim not in (1, 2) or not lengths.size:
        return None
    axes = lengths.size // len(lengths)
    _check_axes(axes)
    is_in_range = int(lengths.min()) >= 0 and int(lengths.max()) <= MAX_LENGTH
    return Lengths(lengths.astype("<u4").tobytes(), axes) if is_in_range else None


def _as_list(value: Any) -> list[Any] | None:
    for method in ("to_pylist", "tolist"):
        if hasattr(value, method):
            value = getattr(value, method)()
    if not isinstance(value, Iterable) or isinstance(value, str | bytes | Mapping | Set):
        return None
    return value if isinstance(value, list) else list(value)


def _check_axes(axes: int) -> None:
    if not 1 <= axes <= MAX_AXES:
        raise UsageError(f"Row 0 has {axes} lengths, and a row may have 1 to {MAX_AXES}. {_WANTED}")


def _pack(values: list[Any], axes: int) -> Lengths:
    # A mask would pass for lengths of 0 and 1.
    if not (values and isinstance(values[0], bool)):
        with contextlib.suppress(TypeError, OverflowError):
            return Lengths(_core.pack_lengths(values), axes)
    checked = [_length(value, place // axes) for place, value in enumerate(values)]
    return Lengths(_core.pack_lengths(checked), axes)


def _length(value: Any, row: int) -> int:
    number: Any = value.tolist() if hasattr(value, "tolist") else value
    is_number = isinstance(number, numbers.Real) and not isinstance(number, bool)
    if not (is_number and 0 <= number <= MAX_LENGTH and number == int(number)):
        raise UsageError(
            f"Row {row}'s length is {value!r:.60}, and must be a whole number from 0 to {MAX_LENGTH}."
        )
    return int(number)
