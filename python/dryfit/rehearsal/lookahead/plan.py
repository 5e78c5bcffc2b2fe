"""What the watcher asks of look-ahead. `dryfit-trace` has the other side."""

import json
import os
import time
from dataclasses import dataclass, field
from typing import Any

_POLL_SECONDS = 0.05


@dataclass
class Plan:
    steps: int | None = None
    reads_on: bool = False
    may_skip: bool = False
    seconds: float | None = None
    skips: list[dict[str, Any]] = field(default_factory=list)
    """For a replay, which repeats the first run's."""
    probes: dict[str, Any] | None = None
    remedies: list[dict[str, Any]] = field(default_factory=list)
    waits_after: int | None = None
    """For a replay that began early: the last step that the first run has finished."""

    @staticmethod
    def load() -> "Plan":
        with open(os.path.join(os.environ["DRYFIT_RUN_FOLDER"], "lookahead.json"), encoding="utf-8") as file:
            return Plan(**json.load(file))

    def wait_for_news(self, steps_done: int) -> None:
        while self.waits_after is not None and steps_done >= self.waits_after:
            time.sleep(_POLL_SECONDS)
            vars(self).update(vars(Plan.load()))
