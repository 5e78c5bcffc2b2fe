"""What the watcher asks of look-ahead. `dryfit-trace` has the other side."""

import json
import os
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Plan:
    reads_on: bool = False
    may_skip: bool = False
    seconds: float | None = None
    skips: list[dict[str, Any]] = field(default_factory=list)
    """For a replay, which repeats the first run's."""
    probes: dict[str, Any] | None = None
    remedies: list[dict[str, Any]] = field(default_factory=list)

    @staticmethod
    def load() -> "Plan":
        with open(os.path.join(os.environ["DRYFIT_RUN_FOLDER"], "lookahead.json"), encoding="utf-8") as file:
            return Plan(**json.load(file))
