"""Nested dicts, lists, tuples and dataclasses, as leaves with paths."""

import copy
import dataclasses
from collections import UserDict
from collections.abc import Callable, Container, Hashable, Mapping
from types import SimpleNamespace
from typing import Any

from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from dryfit.errors import UsageError

Path = tuple[Hashable, ...]

MAX_DEPTH = 32


def leaves(value: Any, whole: Container[Path] = ()) -> dict[Path, Any]:
    """The containers at the paths in `whole` count as leaves."""
    found: dict[Path, Any] = {}
    pending: list[tuple[Path, Any]] = [((), value)]
    while pending:
        path, value = pending.pop()
        if len(path) > MAX_DEPTH:
            raise UsageError(f"A value is nested over {MAX_DEPTH} deep, or holds itself. Pass a flatter one.")
        parts = None if path in whole else _parts(value)
        if parts is None:
            found[path] = value
        else:
            pending.extend(((*path, key), part) for key, part in reversed(parts.items()))
    return found


def tensors(value: Any) -> dict[Path, Tensor]:
    return {path: leaf for path, leaf in leaves(value).items() if isinstance(leaf, Tensor)}


def replace(value: Any, new: Mapping[Path, Any], path: Path = ()) -> Any:
    """A copy in fresh containers, with `new` values at their paths."""
    if path in new:
        return new[path]
    parts = _parts(value)
    if parts is None:
        return value
    return _rebuild(value, {key: replace(part, new, (*path, key)) for key, part in parts.items()})


def map_tensors(change: Callable[[Tensor], Any], value: Any) -> Any:
    return replace(value, {path: change(tensor) for path, tensor in tensors(value).items()})


def at(value: Any, path: Path) -> Any:
    for key in path:
        value = (_parts(value) or {})[key]
    return value


def name(path: Path) -> str:
    """The nearest key that is a word, in lower case."""
    return next((key.lower() for key in reversed(path) if isinstance(key, str)), "")


def show(path: Path, root: str = "") -> str:
    text = root + "".join(f".{key}" if str(key).isidentifier() else f"[{key!r}]" for key in path)
    return f"`{text.lstrip('.') or 'batch'}`"


def is_plain(value: Any) -> bool:
    return value is None or isinstance(value, str | bytes | int | float)


def _parts(value: Any) -> dict[Hashable, Any] | None:
    if isinstance(value, Tensor | PackedSequence):
        return None
    if isinstance(value, Mapping):
        return dict(value.items())
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return dict(zip(value._fields, value, strict=True))
    if isinstance(value, list | tuple):
        return None if all(map(is_plain, value)) else dict(enumerate(value))
    if isinstance(value, SimpleNamespace):
        return dict(vars(value).items())
    if dataclasses.is_dataclass(value) and not isinstance(value, type) and not callable(value):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    return None


def _rebuild(value: Any, parts: dict[Any, Any]) -> Any:
    if isinstance(value, dict | UserDict):
        fresh = copy.copy(value)
        for key, part in parts.items():
            fresh[key] = part
        return fresh
    if isinstance(value, Mapping):
        # A shallow copy of an unknown mapping could share its storage with the user's.
        return parts
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return type(value)(*parts.values())
    if isinstance(value, list | tuple):
        return type(value)(parts.values())
    fresh = copy.copy(value)
    for key, part in parts.items():
        object.__setattr__(fresh, key, part)
    return fresh
