"""Runs a function that needs no gradient on a batch's rows, in order, in pieces that fit."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import nn

from dryfit._core import Step
from dryfit.training import ranks
from dryfit.training.batches.batch import Batch
from dryfit.training.losses.accumulation import jobs_of
from dryfit.training.losses.counts import items_by_convention
from dryfit.training.memory.limits import Limits
from dryfit.training.memory.room import Room
from dryfit.training.model import Model
from dryfit.training.schedule import Schedule

Result = TypeVar("Result")


@torch.no_grad()
def in_pieces(
    function: Callable[[Any], Result], value: Any, module: nn.Module, limits: Limits, obstacle: str | None
) -> list[tuple[list[int], Result]]:
    """Each piece's rows and result. No padding is trimmed, so the results have the whole batch's values."""
    model = Model(module)
    jobs = jobs_of(model)
    batch = Batch(value, jobs.unbatched_shapes)
    room = Room(model, limits)
    room.check_limit()
    obstacle = ranks.shared_obstacle(model, obstacle or batch.obstacle(is_all_data=True) or model.obstacle())
    schedule = Schedule(
        model, batch, jobs.find(model, batch, limits), lambda: room.to_plan(0), obstacle=obstacle
    )
    results: list[tuple[list[int], Result]] = []

    def work(step: Step) -> None:
        with schedule.measured(step):
            results.append((step.rows, function(schedule.take(step))))
            schedule.finish(step)

    def filler(step: Step) -> None:
        function(schedule.take(step))

    with ranks.failing_together([], model), ranks.without_collectives(model):
        schedule.run(work, filler, lambda: False)
    return results


def shares_of(
    pieces: list[list[int]], value: Any, model: Model, weight: Callable[[Any], Any] | None
) -> list[float]:
    """What each piece's mean counts for: its `weight`, a Hugging Face model's labels, or else its rows."""
    batch = Batch(value)
    if weight:
        weights = [float(weight(batch.take(rows))) for rows in pieces]
    else:
        items = items_by_convention(batch, model) or [1] * batch.rows
        weights = [sum(items[row] for row in rows) for rows in pieces]
    total = sum(weights) or 1
    return [each / total for each in weights]
