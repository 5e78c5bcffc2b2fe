"""Starting a rehearsal."""

from __future__ import annotations

import os
import shlex
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

from dryfit.errors import Fault, UsageError
from dryfit.report import Report

if TYPE_CHECKING:
    from dryfit._core import Outcome

_HERE = os.path.dirname(os.path.abspath(__file__))
_SUPPORTED_PLATFORM = "linux"
_MAX_COUNT = 10**12


class Progress:
    """Takes what a rehearsal has to say while it runs. This one says nothing."""

    def say(self, message: str) -> None:
        pass

    def show(self, status: str) -> None:
        """A line that replaces the one before. An empty one clears it."""


def rehearse(
    command: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
    *,
    gpu: str,
    gpus: int = 1,
    memory: str | int | None = None,
    steps: int | None = None,
    all: bool = False,
    time_limit: float | None = None,
    strict: bool = False,
    unprotected: bool = False,
) -> Report:
    """Run a script or command on a virtual GPU, as `dryfit run` does, and return the report.

    >>> report = dryfit.rehearse(["train.py", "--batch-size", "64"], gpu="t4")
    >>> assert report.verdict == "fits", str(report)

    A script that doesn't fit, or gets no verdict, still gives a report. Wrong usage or set-up
    raises `dryfit.Error`.
    """
    if isinstance(command, str) and not os.path.exists(command):
        try:
            command = shlex.split(command)
        except ValueError as error:
            raise UsageError(f"The command can't be split into words ({error}). Pass it as a list.") from None
    words = [command] if isinstance(command, (str, os.PathLike)) else command
    outcome = run(
        [os.fsdecode(word) if isinstance(word, (bytes, os.PathLike)) else str(word) for word in words],
        gpu=gpu,
        gpus=gpus,
        memory=memory,
        steps=steps,
        all=all,
        time_limit=time_limit,
        strict=strict,
        unprotected=unprotected,
        progress=Progress(),
    )
    if outcome.interruption:
        raise outcome.interruption
    report = Report(outcome.json, outcome.plain)
    if error_type := {1: Fault, 2: UsageError}.get(outcome.exit_status):
        raise error_type(report.reason)
    return report


def run(
    command: Sequence[str],
    *,
    gpu: str,
    gpus: int,
    memory: str | int | None,
    steps: int | None,
    all: bool,
    time_limit: float | None,
    strict: bool,
    unprotected: bool,
    progress: Progress,
) -> Outcome:
    # Imported late, so that the script's own processes, which import this package, don't load it.
    from dryfit import _core

    if not sys.platform.startswith(_SUPPORTED_PLATFORM):
        raise UsageError(
            f"A rehearsal needs Linux, and this is {sys.platform}. Run it in WSL 2, a container or a virtual "
            "machine; none needs a GPU."
        )
    for name, count in (("steps", 1 if steps is None else steps), ("GPUs", gpus)):
        if not isinstance(count, int) or not 1 <= count <= _MAX_COUNT:
            raise UsageError(f"The number of {name} must be a whole number from 1 up, not {count!r}.")
    if steps is not None and all:
        raise UsageError("Ask for a number of steps or for all of them, not both.")
    if time_limit is not None:
        if not isinstance(time_limit, int | float) or not 0 < time_limit <= _MAX_COUNT:
            raise UsageError(f"The time limit must be a number of seconds above 0, not {time_limit!r}.")
        if steps is not None or all:
            raise UsageError(
                "The time limit is look-ahead's, which a number of steps or all of them turns off."
            )
    options = {
        "gpu": _as_text(gpu),
        "gpus": gpus,
        "memory": None if memory is None else _as_text(memory),
        "steps": steps,
        "all": bool(all),
        "time_limit": time_limit,
        "strict": bool(strict),
        "unprotected": bool(unprotected),
    }
    places = {
        "python": sys.executable,
        "supervisor": [sys.executable, "-I", "-S", os.path.join(_HERE, "supervisor.py"), _core.__file__],
        "virtual_gpu": _virtual_gpu(os.path.dirname(_core.__file__)),
        "startup": os.path.join(_HERE, "startup"),
    }
    return _core.rehearse(command, options, places, progress)


def _as_text(value: object) -> str:
    return str(value).encode(errors="replace").decode()


def _virtual_gpu(folder: str) -> str:
    for name in sorted(os.listdir(folder)):
        if name.startswith("_virtual_gpu."):
            return os.path.join(folder, name)
    raise UsageError(f"The virtual GPU is missing from {folder}. Install dryfit again.")
