"""Training, or evaluation, from pass to pass: what is done at the end of each turn."""

import functools
from collections.abc import Callable

import torch

from dryfit.rehearsal import virtual_gpu
from dryfit.rehearsal.evidence import garbage
from dryfit.rehearsal.lookahead.batches.feed import Feed
from dryfit.rehearsal.lookahead.course import Course, Tally
from dryfit.rehearsal.lookahead.growth import Growth
from dryfit.rehearsal.lookahead.itinerary import Itinerary
from dryfit.rehearsal.lookahead.loops import frames
from dryfit.rehearsal.lookahead.plan import Plan
from dryfit.rehearsal.lookahead.routes import Retracing, Scouting
from dryfit.rehearsal.lookahead.votes import Ballot, has_other_ranks

# Metrics may expect every row, so an evaluation runs until it has made this many blocks, in a few seconds.
_BLOCKS_OF_EVALUATION = 60_000


def bar_to_skipping(plan: Plan, *, votes: bool = False) -> str | None:
    if not plan.may_skip:
        return "skipping made the script fail"
    if not frames.can_reach_iterators():
        return "this Python's loops can't be moved on"
    return "ranks can't skip steps together" if has_other_ranks() and not votes else None


@functools.cache
def announce_watching() -> None:
    # A checkpoint may get a counter that is being watched, which is saved as a call of `int`.
    torch.serialization.add_safe_globals([int])
    virtual_gpu.record("looking_ahead")


class Track:
    def __init__(self, plan: Plan, itinerary: Itinerary, tally: Callable[[], Tally], *, trains: bool) -> None:
        self.trains = trains
        self.course: Course | None = None
        self.growth, self.ballot = Growth(), Ballot()
        self._plan, self._itinerary, self._tally = plan, itinerary, tally
        self._laden: list[Growth] = []
        self._skips_from = 0

    def drop_stale_ballast(self) -> None:
        self._laden = [growth for growth in self._laden if not growth.has_let_go()]

    def _bar(self) -> str | None:
        if self.course and not all(feed.is_on_main_thread for feed in self.course.feeds):
            return "another thread fetches the batches"
        # Some scripts evaluate on one rank alone, so there is no vote in evaluation.
        return bar_to_skipping(self._plan, votes=self.trains)

    def obstacle(self) -> str | None:
        """Why no turn can be skipped."""
        stray = self.course and self.course.counters and self.course.counters.stray
        return self._bar() or (f"`{stray}` rises in a way that can't be followed" if stray else None)

    def end_turn(self, feeds: list[Feed], beat: list[int]) -> int:
        """Returns the optimizer steps that were skipped."""
        course = self.course
        if course is None or course.feeds != feeds:
            self._begin_course(feeds, beat)
            return 0
        watches = not self._bar() and virtual_gpu.births() >= self._skips_from
        if watches and course.counters:
            announce_watching()
        course.end_turn(self._tally(), watches=watches)
        if self._plan.may_skip:
            self.growth.mark()
        route = self._route(course) if watches and course.counters and course.counters.are_known else None
        return 0 if route is None else self._skip(course, route)

    def _begin_course(self, feeds: list[Feed], beat: list[int]) -> None:
        if self.course:
            self.course.end()
        self.course = Course(feeds, beat, self._tally(), self._itinerary.cycles if self.trains else {})
        if not self.trains:
            self.growth, self._skips_from = Growth(), virtual_gpu.births() + _BLOCKS_OF_EVALUATION
        if self._plan.may_skip:
            self.growth.mark()

    def _route(self, course: Course) -> Retracing | Scouting | None:
        feed = course.feeds[0]
        for skip in self._plan.skips:
            if (skip["feed"], skip["position"]) == (feed.number, feed.delivered):
                return Retracing(skip["turns"])
        if self._plan.reads_on and course.can_skip() and not garbage.decides_memory():
            return Scouting(course, self.growth, self._itinerary, trains=self.trains)
        return None

    def _skip(self, course: Course, route: Retracing | Scouting) -> int:
        feed, position = course.feeds[0].number, course.feeds[0].delivered
        with route:
            turns, unread = course.skip(self.ballot.governing(route))
        if not turns:
            return 0
        steps, batches, carried = turns * course.turn.steps, sum(course.beat), turns * self.growth.rate
        skip = {
            "feed": feed,
            "position": position,
            "turns": turns,
            "steps": steps,
            "batches_read": (turns - unread) * batches,
            "batches_unread": unread * batches,
            "carried_bytes": carried,
        }
        virtual_gpu.record("skipped", skip)
        self._itinerary.on_skip()
        if carried:
            self._laden += [] if self.growth in self._laden else [self.growth]
            self.growth.carry(carried)
        course.resume(self._tally())
        return steps
