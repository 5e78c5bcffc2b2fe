"""A loop that no DataLoader feeds. Its batches can't be read, so turns that look alike are taken to be."""

import time
from collections.abc import Hashable

from dryfit.rehearsal import virtual_gpu
from dryfit.rehearsal.evidence import garbage
from dryfit.rehearsal.lookahead.course import Tally, is_data
from dryfit.rehearsal.lookahead.growth import GRACE_TURNS, Growth
from dryfit.rehearsal.lookahead.loops.conditions import Conditions
from dryfit.rehearsal.lookahead.loops.counters import Counters
from dryfit.rehearsal.lookahead.plan import Plan
from dryfit.rehearsal.lookahead.precedents import Precedents
from dryfit.rehearsal.lookahead.track import announce_watching, bar_to_skipping

_FIRST_TURNS = 5
_TURNS_TO_LEARN = 8
_LONGEST_SKIP = 10_000
_SECONDS_OF_A_SKIP = 5
_SAME_BYTES = 1.02
# Where memory isn't growing, this is all that is spent on reaching an evaluation or the loop's end.
_SECONDS = 10
_MAX_TURNS = 200_000
_SECONDS_OF_GROWTH = 300


class Unfed:
    """A turn is an optimizer step or, in evaluation, a call of the model. An evaluation is skipped only to
    follow growth, since its metrics may expect every row."""

    def __init__(self, plan: Plan, *, trains: bool) -> None:
        self.growth = Growth()
        self._plan, self._trains = plan, trains
        skips = (skip for skip in plan.skips if skip["feed"] is None and bool(skip["steps"]) == trains)
        self._planned = {skip["position"]: skip["turns"] for skip in skips}
        self._turns = 0
        self._tally: Tally | None = None
        self._start: float | None = None
        self._counters: Counters | None = None
        self._precedents = Precedents()
        self._bytes_by_way: dict[Hashable, int] = {}
        self._varies = False
        self._turns_since_upset: int | None = None

    def end_turn(self, tally: Tally) -> int:
        """Returns the optimizer steps that were skipped."""
        turn, self._tally = tally.since(self._tally or tally), tally
        self._turns += 1
        if turn.upsets or self._turns_since_upset is not None:
            self._turns_since_upset = 0 if turn.upsets else (self._turns_since_upset or 0) + 1
        self.growth.mark()
        if self._turns < _FIRST_TURNS:
            return 0
        self._start = self._start or time.monotonic()
        most = self._most_turns()
        if not most:
            self._stop_watching()
            return 0
        counters = self._watch(turn)
        if counters is None or not counters.are_known or counters.stray:
            return 0
        return self._skip(counters, self._planned.get(self._turns, 0) if self._plan.skips else most)

    def _most_turns(self) -> int:
        """Watching is no use, and disturbs the garbage collector, until a skip is near."""
        if bar_to_skipping(self._plan):
            return 0
        if not self._plan.reads_on:
            return any(0 <= position - self._turns <= _TURNS_TO_LEARN for position in self._planned)
        is_wanted = self.growth.threatens() or (self._trains and not self._varies)
        if not is_wanted or garbage.decides_memory():
            return 0
        return min(self.growth.most_turns(_LONGEST_SKIP), _LONGEST_SKIP)

    def _stop_watching(self) -> None:
        if self._counters:
            self._counters.conditions.is_open = False
        self._counters = None

    def _watch(self, turn: Tally) -> Counters | None:
        counters = self._counters = self._counters or Counters(Conditions({}), is_data)
        announce_watching()
        with garbage.paused():
            is_new = counters.watch()
        way, births = counters.conditions.last_way, virtual_gpu.births()
        self._precedents.add_turn(way, range(births - turn.births, births), is_plain=not turn.upsets)
        if counters.is_lost:
            self._stop_watching()
        elif is_new:
            self._bytes_by_way = {}
        elif way is not None and turn.births and not turn.upsets:
            is_confirmed = way in self._bytes_by_way
            sizes = self._bytes_by_way.setdefault(way, turn.requested_bytes), turn.requested_bytes
            self._varies |= max(sizes) > _SAME_BYTES * min(sizes)
            if is_confirmed and (not self._varies or self.growth.threatens()):
                return counters
        return counters if self._turns in self._planned else None

    def _skip(self, counters: Counters, most: int) -> int:
        unskippable = {None, *self._precedents.ways_that_keep_memory()}
        turns, end = 0, time.monotonic() + _SECONDS_OF_A_SKIP
        while turns < most:
            way = counters.conditions.way(turns)
            if self._plan.reads_on and (way in unskippable or time.monotonic() > end):
                break
            # The last turn runs, since a script may act on it.
            if counters.is_on_last_turn() or not counters.skip_turn():
                break
            self._precedents.count(way)
            turns += 1
        if not turns:
            return 0
        counters.catch_up(turns)
        steps, carried = turns * self._trains, turns * self.growth.rate
        skip = {"feed": None, "position": self._turns, "turns": turns, "steps": steps}
        virtual_gpu.record(
            "skipped", {**skip, "batches_read": 0, "batches_unread": 0, "carried_bytes": carried}
        )
        virtual_gpu.note("unseen", "the batches of skipped turns, since no DataLoader gives them")
        self._turns += turns
        self.growth.carry(carried)
        self._tally = None
        return steps

    def is_done(self, is_growing: bool) -> bool:
        """Asked as a step begins. `is_growing` is for growth that doesn't come with each step."""
        seconds = time.monotonic() - (self._start or time.monotonic())
        if is_growing or self.growth.threatens() or garbage.decides_memory():
            is_done = seconds > (self._plan.seconds or _SECONDS_OF_GROWTH)
        else:
            has_evaluated = (self._turns_since_upset or 0) >= GRACE_TURNS and self._turns > _FIRST_TURNS
            is_spent = seconds > (self._plan.seconds or _SECONDS) or self._turns > _MAX_TURNS
            is_done = has_evaluated or is_spent or bar_to_skipping(self._plan) is not None
        if is_done:
            virtual_gpu.note("unseen", "the rest of the run, which no DataLoader feeds")
        return is_done
