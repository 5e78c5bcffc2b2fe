"""Says when a framework's early stopping, which judges invented metrics, has ended the training."""

import functools
from typing import Any

from dryfit.rehearsal import virtual_gpu
from dryfit.rehearsal.hooks.imports import after_import


def install() -> None:
    after_import("transformers.trainer_callback", _watch_transformers)
    for package in ("lightning.pytorch", "pytorch_lightning"):
        after_import(f"{package}.callbacks.early_stopping", _watch_lightning)


def _watch_transformers(module: Any) -> None:
    _watch(module.EarlyStoppingCallback, "on_evaluate", "should_training_stop")


def _watch_lightning(module: Any) -> None:
    for method in ("on_validation_end", "on_train_epoch_end"):
        _watch(module.EarlyStopping, method, "should_stop")


def _watch(callback: type, name: str, flag: str) -> None:
    """`flag` is what the callback sets on one of its arguments."""
    method = getattr(callback, name)

    @functools.wraps(method)
    def run_and_tell(self: object, *args: Any, **kwargs: Any) -> Any:
        def is_stopping() -> bool:
            return any(getattr(argument, flag, None) is True for argument in (*args, *kwargs.values()))

        was_stopping = is_stopping()
        result = method(self, *args, **kwargs)
        if is_stopping() and not was_stopping:
            virtual_gpu.note(
                "caveat",
                "Early stopping ended the training, on invented metrics. A real run may go on.",
            )
        return result

    setattr(callback, name, run_and_tell)
