"""Keeps a bug in the hooks from passing for a bug in the script."""

import functools
import traceback
from collections.abc import Callable
from typing import ParamSpec

from dryfit.rehearsal import virtual_gpu

P = ParamSpec("P")


def report(error: Exception) -> None:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    virtual_gpu.note("fault", f"{type(error).__name__}: {error} ({frame.filename}:{frame.lineno})")


def contained(hook: Callable[P, None]) -> Callable[P, None]:
    """An exception in `hook` ends the rehearsal as dryfit's fault. The script can't catch it.

    Running out of memory is the script's own failure, even where it is look-ahead's ballast that does.
    """

    @functools.wraps(hook)
    def guarded(*args: P.args, **kwargs: P.kwargs) -> None:
        try:
            hook(*args, **kwargs)
        except Exception as error:
            if type(error).__name__ == "OutOfMemoryError":
                raise
            report(error)

    return guarded
