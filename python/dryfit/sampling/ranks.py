"""Which rank this process is, and what it learns from the others without waiting for them."""

import json
import os
import sys
from typing import Any

from dryfit.errors import UsageError

_compared: set[int] = set()


def _group() -> Any:
    dist = sys.modules.get("torch.distributed")
    return dist if dist and dist.is_available() and dist.is_initialized() else None


def _variable(name: str) -> int | None:
    text = os.environ.get(name, "").strip()
    if text and not text.isdecimal():
        raise UsageError(f"The environment's {name} is {text!r}. Pass `rank=` and `world_size=`.")
    return int(text) if text else None


def world_size() -> int:
    """The process group's, or until there is one, torchrun's."""
    return int(dist.get_world_size()) if (dist := _group()) else _variable("WORLD_SIZE") or 1


def rank() -> int | None:
    return int(dist.get_rank()) if (dist := _group()) else _variable("RANK")


def first_said(key: str, value: str) -> str | None:
    """The value that was first offered for this key, by any rank. None if there is no process group.

    It is no collective: ranks may ask at any time, and some never.
    """
    if not _group():
        return None
    from dryfit._torch_private.distributed import shared_store

    return str(shared_store().compare_set(f"dryfit/sampler/{key}", "", value).decode())


def check_same(rows: int, settings: dict[str, Any]) -> None:
    """Compares this rank's first sampler of so many rows with the others'. Later ones may be out of step."""
    if rows in _compared:
        return
    theirs = json.loads(first_said(f"rows/{rows}", json.dumps(settings)) or "{}")
    if differing := [name for name in theirs if theirs[name] != settings.get(name)]:
        raise UsageError(
            f"The ranks' samplers differ in `{differing[0]}`, so they would lose and repeat rows. "
            "Give every rank the same lengths, budget and seed. If each has its own data, set `world_size=1`."
        )
    _compared.add(rows)
