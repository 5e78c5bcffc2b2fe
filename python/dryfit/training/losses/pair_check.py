"""Tries two rows apart and together, where a loss's graph doesn't show that it is a mean over rows' items."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from dryfit.training.batches.trim_check import is_half
from dryfit.training.model import Coupled, Model
from dryfit.training.schedule import Schedule
from dryfit.training.state import Autocast, Randomness, without_dropout

# Another batch size takes other kernels. On a card, convolutions round to TF32 unless told not to.
_TOLERANCE_ON_CPU, _TOLERANCE_ON_CARD, _TOLERANCE_IN_HALF = 1e-4, 2e-2, 0.25
# A loss near zero is all rounding.
_LEAST_SCALE = 0.1
_MAX_ROWS_WEIGHED = 64
_PAIRS = 3


class _Unrepeatable(Exception):
    pass


def check_pairs(
    schedule: Schedule, loss_of: Callable[[Any], Tensor], items_of: Callable[[int], float]
) -> None:
    """Raises `Coupled` only if a pair is off by far more than rounding, and gives the same loss twice."""
    batch = schedule.batch
    short = sorted(range(batch.rows), key=lambda row: sum(axis.extents[row] for axis in batch.axes))
    rows = [row for row in short[:_MAX_ROWS_WEIGHED] if items_of(row)]
    # Unlike rows show the most: these differ in length, and have no fixed distance for a pattern to match.
    halves = zip(rows[: len(rows) // 2], reversed(rows[: len(rows) * 3 // 4 + 1]), strict=False)
    pairs = [[a, b] for a, b in halves if a != b and schedule.allows([a, b])][:_PAIRS]
    in_eval_mode, is_precise = False, not any(map(is_half, schedule.model.parameters))
    while True:
        try:
            with torch.no_grad(), without_dropout(schedule.model.modules, in_eval_mode=in_eval_mode):
                is_off = any(_is_off(schedule, loss_of, pair, items_of, is_precise) for pair in pairs)
            break
        except _Unrepeatable:
            if in_eval_mode:
                return
            in_eval_mode = True
        except Exception:
            # Some models need autocast, and some break on one row. If this one is simply broken, the real
            # forward will say so.
            if not is_precise:
                return
            is_precise = False
    if is_off:
        raise Coupled(
            "the loss of two rows together is not the mean of their own losses. If it is a mean over items "
            "that dryfit can't count, pass `weight=`. If it takes weights or targets from the batch's "
            "statistics, compute them before the batch is split. If it is a sum, or compares rows, use "
            "`dryfit.chunk` on the model, with a plain `loss.backward()`."
        )


@contextlib.contextmanager
def _without_autocast(model: Model) -> Iterator[None]:
    """Also where the loss function or the model turns it on. Leaving any such block puts it back."""
    autocast = Autocast(model.devices)

    def turn_off(*_: Any) -> None:
        for kind, _dtype, _was_on in autocast.key:
            torch.set_autocast_enabled(kind, False)

    with autocast.replayed(enabled=False), contextlib.ExitStack() as stack:
        for module in model.hookable:
            stack.callback(module.register_forward_pre_hook(turn_off).remove)
        yield


def _is_off(
    schedule: Schedule,
    loss_of: Callable[[Any], Tensor],
    pair: list[int],
    items_of: Callable[[int], float],
    is_precise: bool,
) -> bool:
    model, widths = schedule.model, schedule.step_for(pair).widths
    is_rounded = not is_precise

    def run(rows: list[int]) -> float:
        nonlocal is_rounded
        with model.trial(), _without_autocast(model) if is_precise else contextlib.nullcontext():
            randomness = Randomness(model.devices)
            loss = loss_of(schedule.batch.take(rows, schedule.trimmed, widths))
            if randomness.has_any_moved():
                raise _Unrepeatable
        is_rounded |= is_half(loss)
        return float(loss)

    together, apart = run(pair), [run([row]) for row in pair]
    items = list(map(items_of, pair))
    mean = sum(loss * count for loss, count in zip(apart, items, strict=True)) / sum(items)
    in_full = _TOLERANCE_ON_CPU if model.device.type == "cpu" else _TOLERANCE_ON_CARD
    scale = max(abs(loss) for loss in (together, *apart, _LEAST_SCALE) if math.isfinite(loss))
    slack = (_TOLERANCE_IN_HALF if is_rounded else in_full) * scale
    # A row that has items, and alone has no finite loss, depends on the other.
    if not math.isfinite(together) or (math.isfinite(mean) and abs(together - mean) <= slack):
        return False
    # It may draw from a generator of its own, or count its calls.
    if abs(run(pair) - together) > slack / 100:
        raise _Unrepeatable
    return True
