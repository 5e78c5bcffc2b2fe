"""Addresses of the integers and lists that running code can reach. An address keeps nothing alive."""

import sys
import types
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from dryfit.rehearsal.hooks import sites
from dryfit.rehearsal.lookahead.loops import frames
from dryfit.rehearsal.lookahead.loops.conditions import Spy

Address = tuple[Hashable, ...]
"""A frame or a module, and then keys."""

_MAX_OBJECTS = 30_000
_MAX_DEPTH = 10
_MAX_ITEMS = 300
_MAX_LISTED = 32
_CODE = (type, types.ModuleType, types.FunctionType, types.MethodType)


def _members(holder: object) -> Any:
    """By exact type and plain look-up, so that no property runs and no lazy proxy wakes."""
    if issubclass(type(holder), dict) or type(holder) in (list, tuple):
        return holder
    try:
        return object.__getattribute__(holder, "__dict__")
    except Exception:
        return {}


def _items(members: Any) -> Iterator[tuple[Hashable, Any]]:
    if type(members) in (list, tuple):
        # The members of a long list are data, not state.
        return enumerate(members if len(members) <= _MAX_LISTED else ())
    if not issubclass(type(members), dict) or dict.__len__(members) > _MAX_ITEMS:
        return iter(())
    return (item for item in list(dict.items(members)) if type(item[0]) is str)


class Places:
    """The frames that are running now. Never keep one of these: it holds their variables."""

    def __init__(self) -> None:
        running = []
        frame: types.FrameType | None = sys._getframe(1)
        while frame:
            if not sites.is_hook(frame.f_code.co_filename):
                running.append(frame)
            frame = frame.f_back
        self.frames: dict[Hashable, types.FrameType] = {}
        self._roots: dict[Hashable, dict[str, Any]] = {}
        for depth, frame in enumerate(reversed(running)):
            self.frames[depth, frame.f_code] = frame
            variables = frames.variables(frame)
            if variables is not frame.f_globals:
                self._roots[depth, frame.f_code] = variables
            if sites.is_users(frame.f_code.co_filename):
                self._roots[id(frame.f_globals)] = frame.f_globals

    def search(self, is_data: Callable[[object], bool]) -> Iterator[Address]:
        waiting: deque[tuple[Address, Any]] = deque()
        for root, names in self._roots.items():
            waiting.extend(((root, name), value) for name, value in list(names.items()))
        seen = {id(names) for names in self._roots.values()}
        while waiting and len(seen) < _MAX_OBJECTS:
            address, value = waiting.popleft()
            kind = type(value)
            if kind is int or kind is Spy:
                yield address
            elif id(value) not in seen and not issubclass(kind, _CODE) and not is_data(value):
                seen.add(id(value))
                if kind is list:
                    yield address
                if len(address) <= _MAX_DEPTH and not kind.__module__.startswith("dryfit.rehearsal"):
                    waiting.extend(((*address, key), item) for key, item in _items(_members(value)))

    def is_users_variable(self, address: Address) -> bool:
        frame = self.frames.get(address[0])
        return len(address) == 2 and (frame is None or sites.is_users(frame.f_code.co_filename))

    def get(self, address: Address) -> Any:
        value: Any = self._roots
        for key in address:
            members = _members(value)
            if issubclass(type(members), dict):
                value = dict.get(members, key)
            else:
                is_listed = type(members) in (list, tuple) and type(key) is int and key < len(members)
                value = members[key] if is_listed else None
        return value

    def set(self, address: Address, value: int) -> None:
        root, *_, key = address
        if len(address) == 2 and root in self.frames:
            frames.assign(self.frames[root], str(key), value)
        members = _members(self.get(address[:-1]))
        if type(members) is list:
            members[key] = value  # type: ignore[call-overload]
        elif issubclass(type(members), dict):
            dict.__setitem__(members, key, value)
