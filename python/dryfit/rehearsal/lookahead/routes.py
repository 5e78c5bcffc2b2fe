"""How far each skip goes: as far as nothing new can happen, or in a replay, as far as the first run went."""

import contextlib
import time

from dryfit._torch_private.dispatch import not_intercepting
from dryfit.rehearsal import virtual_gpu
from dryfit.rehearsal.lookahead.course import Course, Hop
from dryfit.rehearsal.lookahead.growth import Growth
from dryfit.rehearsal.lookahead.itinerary import Itinerary

_TURNS_OF_A_STREAM = 1000
_REPORT_SECONDS = 0.2
# After this long, a loader whose shapes never change and that can't be read in time is not read further.
_SECONDS_OF_FIXED_SHAPES = 20
_LONGEST_HOP = 10_000
# A short skip is read again, since a dataset's random numbers may decide its later shapes.
_READ_AGAIN = 500


class Scouting(contextlib.ExitStack):
    """Reads each batch before it is skipped, while there is time."""

    def __init__(self, course: Course, growth: Growth, itinerary: Itinerary, *, trains: bool) -> None:
        super().__init__()
        self._itinerary = itinerary
        self._trains = trains
        course.note_growth()
        left = course.turns_left()
        self._most = growth.most_turns(_TURNS_OF_A_STREAM if left is None else left)
        if left is None and growth.rate:
            self._most = min(self._most, _TURNS_OF_A_STREAM)
        self._start = self._reported = time.monotonic()
        self._stops_reading = False
        self._births: int | None = virtual_gpu.births()

    def __call__(self, course: Course, skipped: int) -> Hop:
        now = time.monotonic()
        if now - self._reported > _REPORT_SECONDS:
            self._reported = now
            self._report(course, skipped)
            if self._births == virtual_gpu.births() and skipped > 1:
                # Reading has not touched the GPU.
                self.enter_context(not_intercepting())
                self._births = None
            self._stops_reading |= self._is_futile(course, skipped, now - self._start)
        if skipped >= self._most or self._itinerary.is_overdue():
            return Hop(0)
        if not (self._stops_reading or self._itinerary.is_late(trains=self._trains)):
            return Hop(course.is_dull(skipped))
        if not all(feed.keeps_indices for feed in course.feeds):
            return Hop(0)
        most = min(
            (course.turns_left() or 0) - 1 - course.turns_in_hand(), self._most - skipped, _LONGEST_HOP
        )
        turns = next(
            (turn for turn in range(most) if not course.takes_a_known_way(skipped + turn)), max(most, 0)
        )
        return Hop(turns, is_unread=True)

    def _is_futile(self, course: Course, skipped: int, seconds: float) -> bool:
        left = course.turns_left()
        are_fixed = all(feed.keeps_indices and not feed.shapes_vary for feed in course.feeds)
        if left is None or not are_fixed or seconds < _SECONDS_OF_FIXED_SHAPES:
            return False
        return seconds * left > skipped * self._itinerary.seconds_left()

    def _report(self, course: Course, skipped: int) -> None:
        feed = course.feeds[0]
        steps = skipped * course.turn.steps
        position = {"batch": feed.delivered, "batches": feed.total(), "steps": steps, "trains": self._trains}
        virtual_gpu.record("reading", position)


class Retracing(contextlib.ExitStack):
    def __init__(self, turns: int) -> None:
        super().__init__()
        self._turns = turns

    def __call__(self, course: Course, skipped: int) -> Hop:
        return Hop(self._turns - skipped, is_unread=self._turns * course.beat[0] > _READ_AGAIN)
