"""What is remembered from one batch to the next."""

import warnings
from typing import Any

import torch

from dryfit import _core
from dryfit.training.batches.batch import Batch
from dryfit.training.batches.tree import Path
from dryfit.training.batches.trim_check import TrimCheck
from dryfit.training.memory.limits import Limits
from dryfit.training.model import Model
from dryfit.training.state import Autocast

_MAX_JOBS = 64


class Job:
    """One model in one mode, on one kind of batch. It holds no reference to either."""

    def __init__(self, model: Model, limits: Limits) -> None:
        self.limits = limits
        # Two rows are kinder to a model that calls `squeeze()`, where a second try is free.
        probe_rows = 2 if limits.memory is None and not model.is_sharded else 1
        self.planner = _core.Planner(limits, model.size(), model.device.type != "cpu", probe_rows)
        self.trim_check = TrimCheck(limits.max_tokens)
        # Why its batches can't be split, where only running them showed it.
        self.obstacle: str | None = None
        self.is_surveyed = False
        # Whether its loss has been taken for a mean over the items that its pieces are weighted by.
        self.is_mean = False
        self.layout: Any = None
        # Of a chunked module's outputs: for each row, and for each token.
        self.output_bytes = (0.0, 0.0)
        self._warned: set[str] = set()

    def warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(message, stacklevel=2)


class Jobs:
    """All of one model's."""

    def __init__(self) -> None:
        self.unbatched_shapes: dict[Path, torch.Size] = {}
        self._jobs: dict[object, Job] = {}

    def find(self, model: Model, batch: Batch, limits: Limits, purpose: object = None) -> Job:
        mode = (torch.is_grad_enabled(), model.module.training, len(model.trainable), model.device)
        key = (purpose, limits, mode, Autocast(model.devices).key, batch.signature)
        job = self._jobs.pop(key) if key in self._jobs else Job(model, limits)
        self._jobs[key] = job
        if len(self._jobs) > _MAX_JOBS:
            del self._jobs[next(iter(self._jobs))]
        return job
