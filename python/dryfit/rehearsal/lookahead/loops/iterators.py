"""Stands in for the iterator of a running `for` loop."""

import operator
import sys
from collections.abc import Iterator
from typing import Any

from dryfit.rehearsal.lookahead.loops.conditions import Conditions

_MAX_NESTING = 2


class Counted:
    """Counts a loop's rounds, and spies on the numbers that `range` and `enumerate` give it."""

    def __init__(self, iterator: Iterator[Any]) -> None:
        self.rounds = 0
        self.spying: tuple[Conditions, int] | None = None
        """For whom, and the rounds in each of their turns."""
        self._iterator = iterator
        self._latest: dict[tuple[int, ...], tuple[int, int | None]] = {}

    def __iter__(self) -> "Counted":
        return self

    def __next__(self) -> Any:
        item = next(self._iterator)
        self.rounds += 1
        return self._spied(item, ())

    def rounds_left(self) -> int:
        """Very many, if the iterator doesn't say."""
        try:
            return operator.length_hint(self._iterator, sys.maxsize)
        except OverflowError:
            return sys.maxsize

    def skip(self, rounds: int) -> bool:
        """False if the loop ends first."""
        try:
            for _ in range(rounds):
                next(self)
        except StopIteration:
            self._iterator = iter(())
            return False
        return True

    def _spied(self, item: Any, place: tuple[int, ...]) -> Any:
        if type(item) is tuple and len(place) < _MAX_NESTING:
            return tuple(self._spied(part, (*place, index)) for index, part in enumerate(item))
        if type(item) is not int:
            return item
        before, earlier_stride = self._latest.get(place, (None, None))
        stride = None if before is None else item - before
        self._latest[place] = (item, stride)
        if self.spying and stride and stride == earlier_stride:
            conditions, rounds = self.spying
            return conditions.spy(item, stride * rounds, (id(self), place))
        return item
