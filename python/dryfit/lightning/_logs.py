"""Holds back what a step logs on each piece, and logs it once for the batch."""

import contextlib
import inspect
import weakref
from collections.abc import Iterator
from typing import Any, NoReturn

from dryfit.errors import UsageError
from dryfit.lightning._package import pl
from dryfit.training import ranks
from dryfit.training.losses.accumulation import Part
from dryfit.training.losses.merging import merge_values
from dryfit.training.state import swapped

# A value and its options, by its name and by how often that name was logged before.
Logs = dict[tuple[str, int], tuple[Any, dict[str, Any]]]

_LOG = inspect.signature(pl.LightningModule.log)
_sizes_seen: weakref.WeakKeyDictionary[pl.LightningModule, dict[str, set[bool]]] = weakref.WeakKeyDictionary()


@contextlib.contextmanager
def one_piece(module: pl.LightningModule) -> Iterator[Logs]:
    logs: Logs = {}

    def note(*args: Any, **kwargs: Any) -> None:
        options = _LOG.bind(None, *args, **kwargs).arguments
        _, name, value = map(options.pop, ("self", "name", "value"))
        logs[name, sum(earlier == name for earlier, _ in logs)] = value, options

    gather = _refuse_to_gather if ranks.is_distributed() else module.all_gather
    with swapped(module, "log", note), swapped(module, "all_gather", gather):
        yield logs


def _refuse_to_gather(*_: Any, **__: Any) -> NoReturn:
    raise UsageError(
        "The step calls `all_gather` on a piece, and each rank makes its own pieces. Use Lightning's own "
        "class, and call `dryfit.chunk` on the model."
    )


def log_merged(module: pl.LightningModule, parts: list[Part]) -> None:
    """Each part's `extra` is its output and its logs."""
    for key in dict.fromkeys(key for part in parts for key in part.extra[1]):
        logging = [part for part in parts if key in part.extra[1]]
        values, options = zip(*(part.extra[1][key] for part in logging), strict=True)
        reduce = options[0].get("reduce_fx", "mean")
        reduce = reduce.lower() if isinstance(reduce, str) else reduce.__name__
        merged = dict(options[0])
        if merged.get("batch_size") is not None:
            seen = _sizes_seen.setdefault(module, {}).setdefault(key[0], set())
            merged["batch_size"] = _batch_size([option["batch_size"] for option in options], logging, seen)
        module.log(key[0], merge_values(list(values), logging, reduce, by_row=False), **merged)


def _batch_size(sizes: list[int], parts: list[Part], seen: set[bool]) -> int:
    """It may count the piece's items, or be a constant for the whole batch. `seen` is what batches showed."""
    rows = [len(part.rows) for part in parts]
    if len(parts) > 1 and (len(set(sizes)) > 1 or sizes == rows):
        seen.add(True)
    elif len(parts) > 1 and (len(set(rows)) > 1 or sizes[0] == sum(rows)):
        seen.add(False)
    counts_the_piece = any(seen) if seen else sizes[0] % rows[0] == 0
    return sum(sizes) if counts_the_piece else sizes[0]
