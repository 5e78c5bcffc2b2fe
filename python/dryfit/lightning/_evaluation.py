"""Runs `validation_step` and `test_step` whole while that works, since a logged value need not be a mean."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torchmetrics import Metric

from dryfit.errors import UsageError
from dryfit.lightning._logs import log_merged, one_piece
from dryfit.lightning._package import pl
from dryfit.training import evaluation
from dryfit.training.batches import tree
from dryfit.training.losses.accumulation import Part
from dryfit.training.losses.merging import merge_values
from dryfit.training.memory.failures import is_out_of_memory, release
from dryfit.training.model import Model
from dryfit.training.state import swapped

Step = Callable[[Any], Any]


def can_retry(module: pl.LightningModule) -> bool:
    """Not where other ranks take part in each forward."""
    strategies = pl.strategies
    sharding = ("DeepSpeedStrategy", "FSDPStrategy", "ModelParallelStrategy")
    is_sharding = any(isinstance(module.trainer.strategy, getattr(strategies, name, ())) for name in sharding)
    return not is_sharding and not Model(module).is_sharded


def evaluate(module: Any, step: Step, batch: Any) -> Any:
    if module._evaluates_whole:
        try:
            # The step may edit its batch before it fails.
            spare = tree.map_tensors(torch.clone, batch)
        except Exception as error:
            if not is_out_of_memory(error):
                # What can't be copied can't be split either.
                return step(batch)
            spare = batch
        try:
            return _retriable(module, step, batch)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
        batch, module._evaluates_whole = spare, False
        release(module.device)
        warnings.warn(
            "An evaluation batch ran out of memory, so dryfit now evaluates in pieces and averages what they "
            "log. A value that is no mean over rows or labels, such as F1, needs a torchmetrics Metric.",
            stacklevel=1,
        )

    def run(piece: Any) -> tuple[Any, Any]:
        with one_piece(module) as logs:
            return _retriable(module, step, piece, is_logged_later=True), logs

    results = evaluation.in_pieces(run, batch, module, module._piece_limits, None)
    pieces = [rows for rows, _ in results]
    shares = evaluation.shares_of(pieces, batch, Model(module), module._piece_options.get("weight"))
    no_loss = torch.empty(0)
    parts = [Part(rows, share, no_loss, extra) for (rows, extra), share in zip(results, shares, strict=True)]
    log_merged(module, parts)
    return merge_values([part.extra[0] for part in parts], parts)


def _retriable(module: pl.LightningModule, step: Step, batch: Any, *, is_logged_later: bool = False) -> Any:
    """Lets an out-of-memory error through only if the step has recorded nothing yet."""
    log, has_logged = module.log, False

    def watched_log(*args: Any, **kwargs: Any) -> None:
        nonlocal has_logged
        has_logged = not is_logged_later
        log(*args, **kwargs)

    updates = _metric_updates(module)
    try:
        with swapped(module, "log", watched_log):
            return step(batch)
    except Exception as error:
        if is_out_of_memory(error) and (has_logged or _metric_updates(module) != updates):
            raise UsageError(
                "Memory ran out in an evaluation step that had already logged or updated a metric, so trying "
                "again would count rows twice. Do those last, or lower the evaluation's batch size."
            ) from error
        raise


def _metric_updates(module: pl.LightningModule) -> int:
    return sum(getattr(inner, "update_count", 0) for inner in module.modules() if isinstance(inner, Metric))
