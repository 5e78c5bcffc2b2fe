"""The integers, lists and `for` loops that advance with each turn of a loop, and moving them all at once."""

import weakref
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any

from dryfit.rehearsal.lookahead.loops import frames
from dryfit.rehearsal.lookahead.loops.conditions import Conditions, Spy
from dryfit.rehearsal.lookahead.loops.iterators import Counted
from dryfit.rehearsal.lookahead.loops.places import Address, Places


@dataclass
class _Counter:
    value: int
    stride: float = 0
    is_even: bool = True
    """Otherwise it is a running total, such as of tokens, and its stride is a mean."""
    turns: int = 0
    has_kept_pace: bool = True


def _number(value: object) -> int | None:
    if type(value) is list:
        return len(value)
    return int(value) if type(value) is int or type(value) is Spy else None


class Counters:
    """Call `watch` at the same moment of each turn. Two turns show what rises, and a third its uses."""

    def __init__(self, conditions: Conditions, is_data: Callable[[object], bool]) -> None:
        self.conditions = conditions
        self.are_known = False
        self.is_lost = False
        """Whether the `for` loop that made the turns has given way to another."""
        self.stray: str | None = None
        """A variable of the script's that rises by means that can't be followed, such as `next(numbers)`."""
        self._is_data = is_data
        self._looks = 0
        self._counters: dict[Address, _Counter] = {}
        self._rounds: weakref.WeakKeyDictionary[Counted, int] = weakref.WeakKeyDictionary()
        self._paces: weakref.WeakKeyDictionary[Counted, int] = weakref.WeakKeyDictionary()
        self._moving_loops = 0

    def watch(self) -> bool:
        """Say whether the turn took a new branch."""
        places = Places()
        self._looks += 1
        if self._looks == 1:
            found = {address: _number(places.get(address)) for address in places.search(self._is_data)}
            self._counters = {at: _Counter(value) for at, value in found.items() if value is not None}
        else:
            self.are_known = self._looks > 3
        is_new = self.are_known and self.conditions.end_turn()
        if self._looks > 1:
            self._counters = {at: it for at, it in self._counters.items() if self._follow(at, places.get(at))}
        if self.are_known:
            self.stray = next((str(at[-1]) for at in self._counters if self._strays(at, places)), None)
        self._follow_loops(places)
        self._spy(places)
        return is_new

    def _follow(self, address: Address, found: object) -> bool:
        """Take in a counter's latest value, and say whether it still is one."""
        counter, value = self._counters[address], _number(found)
        if value is None:
            # A function that isn't running now may be next time.
            return self.are_known
        rise, counter.value = value - counter.value, value
        counter.turns += 1
        if counter.turns == 1:
            counter.stride = rise
            return rise > 0 or (rise < 0 and type(found) is not list)
        if counter.is_even and self.are_known:
            counter.has_kept_pace = rise == counter.stride
            if not counter.has_kept_pace:
                self.conditions.forget(address)
            # A list that has stopped growing, or was cleared, is bounded.
            return counter.has_kept_pace or type(found) is not list
        counter.is_even &= rise == counter.stride
        if counter.is_even:
            return True
        counter.stride += (rise - counter.stride) / counter.turns
        is_total = type(found) is Spy and address in found.counters if self.are_known else type(found) is int
        return is_total and rise > 0

    def _strays(self, address: Address, places: Places) -> bool:
        counter = self._counters[address]
        is_rising = counter.is_even and counter.has_kept_pace
        return is_rising and type(places.get(address)) is int and places.is_users_variable(address)

    def _follow_loops(self, places: Places) -> None:
        paces: weakref.WeakKeyDictionary[Counted, int] = weakref.WeakKeyDictionary()

        def count(iterator: Iterator[Any]) -> Counted:
            loop = iterator if type(iterator) is Counted else Counted(iterator)
            if rounds := loop.rounds - self._rounds.get(loop, loop.rounds):
                paces[loop] = rounds
            self._rounds[loop] = loop.rounds
            return loop

        for frame in places.frames.values():
            frames.replace_iterators(frame, count)
        if self._looks == 2:
            self._paces, self._moving_loops = paces, len(paces)
        elif self._looks > 2:
            self.is_lost = len(paces) != self._moving_loops or dict(paces) != dict(self._paces)

    def _spy(self, places: Places) -> None:
        if self._looks < 3:
            return
        for loop, rounds in self._paces.items():
            loop.spying = (self.conditions, rounds)
            self._rounds[loop] = loop.rounds
        for address, counter in self._counters.items():
            if type(places.get(address)) in (int, Spy):
                places.set(address, self.conditions.spy(counter.value, counter.stride, address))

    def has_estimates(self) -> bool:
        return any(not counter.is_even and self._moves(at) for at, counter in self._counters.items())

    def _moves(self, address: Hashable) -> bool:
        return self._counters[address].is_even or self.conditions.depend_on(address)  # type: ignore[index]

    def is_on_last_turn(self) -> bool:
        return any(loop.rounds_left() <= rounds for loop, rounds in self._paces.items())

    def skip_turn(self) -> bool:
        """Move the `for` loops, which may read batches. False if one has ended."""
        return all(loop.skip(rounds) for loop, rounds in self._paces.items())

    def catch_up(self, turns: int) -> None:
        """Move what the loops haven't moved by themselves, as they do a progress bar."""
        places = Places()
        for address, counter in self._counters.items():
            found = places.get(address)
            value = _number(found)
            if value is not None and value != counter.value:
                counter.value = value
            elif type(found) is list:
                # Epoch metrics expect an entry for each batch.
                found.extend(found[-int(counter.stride) :] * turns)
                counter.value = len(found)
            elif value is not None and self._moves(address):
                counter.value += int(counter.stride * turns)
        self.conditions.move(turns)
        self._spy(places)
