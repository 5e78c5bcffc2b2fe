"""A drop-in base class for Lightning, whose `training_step` sees a batch in pieces that fit."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

try:
    import lightning.pytorch as pl
except ModuleNotFoundError as missing:
    try:
        import pytorch_lightning as pl  # type: ignore[no-redef]
    except ModuleNotFoundError:
        raise missing from None

from dryfit.errors import UsageError
from dryfit.training import ranks
from dryfit.training.batches import tree
from dryfit.training.losses.accumulation import Part, Task, accumulate, jobs_of, whole_loss
from dryfit.training.losses.merging import merge_values
from dryfit.training.losses.withheld import Withheld
from dryfit.training.memory.limits import Limits
from dryfit.training.model import Model
from dryfit.training.state import swapped

__all__ = ["LightningModule"]


class LightningModule(pl.LightningModule):
    """`training_step` returns the mean loss of the piece that it gets. The rest of Lightning sees one batch.

    The arguments are those of `dryfit.backward`.
    """

    _piece_limits = Limits()
    _piece_options: Mapping[str, Any] = {}
    _is_in_pieces = False

    def __init__(
        self,
        *args: Any,
        memory: int | str | None = None,
        max_tokens: int | None = None,
        max_rows: int | None = None,
        trim: bool = True,
        weight: Callable[[Any], Any] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self._piece_limits = Limits.parse(memory, max_tokens, max_rows)
        self._piece_options = {"trim": trim, "weight": weight}

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        # It may come from a mixin.
        step = cls.training_step
        if step is not pl.LightningModule.training_step and not hasattr(step, "takes_pieces"):
            cls.training_step = _taking_pieces(step)  # type: ignore[method-assign]


def _taking_pieces(step: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(step)
    def training_step(self: LightningModule, *args: Any, **kwargs: Any) -> Any:
        is_training = self._trainer is not None and self.trainer.training and torch.is_grad_enabled()
        if self._is_in_pieces or not is_training or not args:
            return step(self, *args, **kwargs)
        if not self.automatic_optimization or "dataloader_iter" in inspect.signature(step).parameters:
            raise UsageError(
                "dryfit's LightningModule needs automatic optimization, and a `training_step` that takes "
                "the batch. Otherwise use Lightning's own class, and call `dryfit.chunk` on the model."
            )
        with swapped(self, "_is_in_pieces", True):
            return _run_batch(self, lambda piece: step(self, piece, *args[1:], **kwargs), args[0])

    training_step.takes_pieces = True  # type: ignore[attr-defined]
    return training_step


def _run_batch(module: LightningModule, step: Callable[[Any], Any], batch: Any) -> Any:
    trainer = module.trainer
    if isinstance(trainer.strategy, pl.strategies.DeepSpeedStrategy | pl.strategies.FSDPStrategy):
        raise UsageError(f"dryfit does not split batches under {type(trainer.strategy).__name__}. Use DDP.")
    model = Model.at_rest(module)
    _clear_early(module)
    scaler = getattr(trainer.precision_plugin, "scaler", None)
    scale = torch.tensor(1 / trainer.accumulate_grad_batches, device=model.device)
    withheld = Withheld(_cleared_later(module, model), scale if scaler is None else scaler.scale(scale))

    def forward(piece: Any) -> tuple[Any, Any]:
        logs: dict[Any, Any] = {}
        with swapped(module, "log", functools.partial(_note_log, logs)):
            output = step(piece)
        if output is None:
            return torch.zeros((), device=model.device, requires_grad=True), (None, logs)
        loss = output.get("loss") if isinstance(output, Mapping) else output
        return loss, tree.map_tensors(Tensor.detach, (output, logs))

    task = Task(forward, withheld.backward, type(module), module._piece_limits, **module._piece_options)
    replicas = ranks.replicas_in(Model(trainer.strategy.model or module))
    with ranks.failing_together(replicas, model), withheld:
        parts = accumulate(task, batch, model, jobs_of(model))
    loss = withheld.attach_to(whole_loss(parts))
    parts = [part for part in parts if part.extra]
    _log(module, parts)
    outputs = [part.extra[0] for part in parts]
    if outputs and all(output is None for output in outputs):
        return None
    if any(output is None for output in outputs):
        raise UsageError(
            "`training_step` returned None for some pieces of a batch and a loss for others. "
            "Return a loss for every piece: one with no label is left out by itself."
        )
    if not outputs or not isinstance(outputs[0], Mapping):
        return loss
    return {**merge_values(outputs, parts), "loss": loss}


def _clear_early(module: LightningModule) -> None:
    """Lightning clears the last step's gradients after `training_step`. Until then they take room."""
    trainer = module.trainer
    hooks = ("optimizer_zero_grad", "on_before_zero_grad")
    is_stock = all(getattr(type(module), name) is getattr(pl.LightningModule, name) for name in hooks)
    if is_stock and trainer.fit_loop.epoch_loop.batch_idx % trainer.accumulate_grad_batches == 0:
        for optimizer in trainer.optimizers:
            optimizer.zero_grad()


def _cleared_later(module: LightningModule, model: Model) -> list[Tensor]:
    """An optimizer may also have parameters that are lazy, or that the module doesn't register."""
    groups = (group["params"] for optimizer in module.trainer.optimizers for group in optimizer.param_groups)
    return list(dict.fromkeys([*model.trainable, *(p for group in groups for p in group if p.requires_grad)]))


def _note_log(logs: dict[Any, Any], name: str, value: Any, *args: Any, **kwargs: Any) -> None:
    options = inspect.signature(pl.LightningModule.log).bind(None, name, value, *args, **kwargs).arguments
    logs[name] = (
        value,
        {key: option for key, option in options.items() if key not in ("self", "name", "value")},
    )


def _log(module: LightningModule, parts: list[Part]) -> None:
    for name in dict.fromkeys(name for part in parts for name in part.extra[1]):
        logging = [part for part in parts if name in part.extra[1]]
        values, options = zip(*(part.extra[1][name] for part in logging), strict=True)
        reduce = options[0].get("reduce_fx", "mean")
        reduce = reduce.lower() if isinstance(reduce, str) else reduce.__name__
        merged = dict(options[0])
        if merged.get("batch_size") is not None:
            merged["batch_size"] = _batch_size([option["batch_size"] for option in options], logging)
        module.log(name, merge_values(list(values), logging, reduce, by_row=False), **merged)


def _batch_size(sizes: list[int], parts: list[Part]) -> int:
    """One that is the same for every piece, and is not its rows, was meant for the whole batch."""
    is_fixed = len(set(sizes)) == 1 and any(
        size != len(part.rows) for size, part in zip(sizes, parts, strict=True)
    )
    return sizes[0] if is_fixed else sum(sizes)
