"""Learns how a script branches on its counters, so that no skip jumps over a limit or an evaluation.

A counter's value is swapped for a `Spy`: an equal integer that knows its future values, and notes each
comparison that it takes part in. A later turn may be skipped if all the comparisons of some turn that ran
come out the same.
"""

import numbers
import operator
import sys
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

Future = Callable[[int], Any]
"""A value, so many turns on."""
Cycles = dict[Hashable, tuple[int, set[bool]]]
"""For each test of a remainder, the latest count and the outcomes that it has had."""

_MAX_CONDITIONS = 1000
_MAX_OPERATIONS = 60
# They branch on a count only to draw it.
_PROGRESS_BARS = ("tqdm", "rich")


class Cycle(NamedTuple):
    """Where a value comes from `value % length`."""

    value: int
    length: int


class _Path(NamedTuple):
    turn: int
    conditions: list[tuple[Future, bool]]
    counters: set[Hashable]

    def is_taken_in(self, turn: int) -> bool:
        ahead = turn - self.turn
        try:
            return all(bool(future(ahead)) is outcome for future, outcome in self.conditions)
        except ArithmeticError:
            return False


class Conditions:
    def __init__(self, cycles: Cycles) -> None:
        self.turn = 0
        self.is_open = True
        self.last_way: Hashable = None
        """Stands for the outcomes of all the conditions in the latest turn."""
        self._cycles = cycles
        self._paths: dict[Hashable, _Path] = {}
        self._branches: set[Hashable] = set()
        self._route: list[Hashable] = []
        self._path = _Path(0, [], set())

    def spy(self, value: int, stride: float, counter: Hashable) -> "Spy":
        """`stride` is its rise per turn."""
        return Spy.of(value, self, lambda ahead: value + int(stride * ahead), frozenset([counter]))

    def note(self, spy: "Spy", outcome: bool) -> None:
        caller = sys._getframe(2)
        is_drawing = str(caller.f_globals.get("__name__")).partition(".")[0] in _PROGRESS_BARS
        if is_drawing or len(self._route) > _MAX_CONDITIONS:
            return
        place = (caller.f_code, caller.f_lasti)
        self._route.append((place, outcome))
        self._path.conditions.append((spy.future, outcome))
        self._path.counters.update(spy.counters)
        if spy.cycle:
            count, outcomes = self._cycles.get((place, spy.cycle.length), (0, set()))
            # A count that starts again with each epoch has nothing more to show.
            outcomes |= {outcome, outcome if spy.cycle.value >= count else not outcome}
            self._cycles[place, spy.cycle.length] = (spy.cycle.value, outcomes)

    def end_turn(self) -> bool:
        """Say whether the script has just taken a new branch."""
        route = tuple(self._route)
        self.last_way = way = hash(route)
        is_new = self.turn > 0 and not self._branches.issuperset(route)
        self._branches.update(route)
        if len(route) <= _MAX_CONDITIONS:
            self._paths[way] = self._path
        self.move(1)
        return is_new

    def move(self, turns: int) -> None:
        self.turn += turns
        self._route, self._path = [], _Path(self.turn, [], set())

    def forget(self, counter: Hashable) -> None:
        """It didn't rise as foreseen, so what was foreseen from it is wrong."""
        self._paths = {way: path for way, path in self._paths.items() if counter not in path.counters}

    def depend_on(self, counter: Hashable) -> bool:
        return any(counter in path.counters for path in self._paths.values())

    def way(self, ahead: int) -> Hashable:
        """The way that a later turn will take, or None if no turn has taken it yet."""
        return next((way for way, path in self._paths.items() if path.is_taken_in(self.turn + ahead)), None)


class Spy(int):
    """Once its turn is over it is a constant, as when a script keeps the step of its last evaluation."""

    conditions: Conditions
    turn: int
    future: Future
    counters: frozenset[Hashable]
    cycle: Cycle | None = None
    operations = 0

    @staticmethod
    def of(value: int, conditions: Conditions, future: Future, counters: frozenset[Hashable]) -> "Spy":
        spy = Spy(value)
        spy.conditions, spy.turn, spy.future, spy.counters = conditions, conditions.turn, future, counters
        return spy

    def is_live(self) -> bool:
        # `type(count)(0)` makes one that spies for nobody.
        conditions = vars(self).get("conditions")
        return conditions is not None and conditions.is_open and self.turn == conditions.turn

    def combined(self, other: Any, operation: Callable[[Any, Any], Any]) -> Any:
        is_spy = type(other) is Spy
        constant = int(other) if is_spy else other
        value = operation(int(self), constant)
        is_other_live = is_spy and other.is_live()
        if not self.is_live():
            return other.combined(int(self), lambda b, a: operation(a, b)) if is_other_live else value
        if not isinstance(value, numbers.Integral) or self.operations > _MAX_OPERATIONS:
            return value
        mine = self.future
        if is_other_live and other.conditions is self.conditions:
            theirs, counters = other.future, self.counters | other.counters
            result = Spy.of(int(value), self.conditions, lambda t: operation(mine(t), theirs(t)), counters)
            result.operations = self.operations + other.operations
        else:
            result = Spy.of(
                int(value), self.conditions, lambda t: operation(mine(t), constant), self.counters
            )
            result.operations = self.operations
        result.operations += 1
        result.cycle = Cycle(int(self), constant) if operation is operator.mod else self.cycle
        return result

    def __bool__(self) -> bool:
        outcome = int(self) != 0
        if self.is_live():
            self.conditions.note(self, outcome)
        return outcome

    def __hash__(self) -> int:
        return hash(int(self))

    def __divmod__(self, other: int) -> tuple[int, int]:
        return self // other, self % other

    def __reduce__(self) -> tuple[type[int], tuple[int]]:
        return int, (int(self),)


def _arithmetic(operation: Callable[[Any, Any], Any]) -> Callable[[Spy, Any], Any]:
    def compute(spy: Spy, other: Any) -> Any:
        return spy.combined(other, operation) if isinstance(other, int) else NotImplemented

    return compute


def _comparison(operation: Callable[[Any, Any], Any]) -> Callable[[Spy, Any], Any]:
    def compare(spy: Spy, other: Any) -> Any:
        if not isinstance(other, numbers.Real):
            return NotImplemented
        result = spy.combined(other, lambda a, b: bool(operation(a, b)))
        if type(result) is Spy:
            result.conditions.note(result, int(result) != 0)
        return int(result) != 0

    return compare


def _reflected(operation: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    return lambda a, b: operation(b, a)


for _name in ("add", "sub", "mul", "floordiv", "mod", "and"):
    setattr(Spy, f"__{_name}__", _arithmetic(getattr(operator, f"__{_name}__")))
    setattr(Spy, f"__r{_name}__", _arithmetic(_reflected(getattr(operator, f"__{_name}__"))))
for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    setattr(Spy, f"__{_name}__", _comparison(getattr(operator, _name)))
