"""What the training hooks tell look-ahead, and what it does at the end of each turn."""

import threading
from collections.abc import Callable
from typing import Any

import torch

from dryfit._torch_private import loaders
from dryfit._torch_private.loop import requested_bytes
from dryfit.rehearsal import virtual_gpu
from dryfit.rehearsal.hooks.process import wait_to_be_ended
from dryfit.rehearsal.lookahead.batches import suspects
from dryfit.rehearsal.lookahead.batches.collating import Collate
from dryfit.rehearsal.lookahead.batches.feed import Entry, Feed
from dryfit.rehearsal.lookahead.batches.probes import Probes
from dryfit.rehearsal.lookahead.course import Course, Route, Tally
from dryfit.rehearsal.lookahead.growth import Growth, busiest_card
from dryfit.rehearsal.lookahead.itinerary import Itinerary
from dryfit.rehearsal.lookahead.loops import frames
from dryfit.rehearsal.lookahead.plan import Plan
from dryfit.rehearsal.lookahead.routes import Retracing, Scouting

# Metrics may expect every row, so an evaluation runs until it has made this many blocks, in a few seconds.
_BLOCKS_OF_EVALUATION = 60_000
_DESCRIBED_FAILURES = 20


class _Track:
    """Training, or evaluation."""

    def __init__(self, *, trains: bool) -> None:
        self.trains = trains
        self.course: Course | None = None
        self.growth = Growth()
        self.skips_from = 0
        self.backward_passes = 0


class Guide:
    """`on_batch` and `on_exhausted` get a dataset's `id`, and `on_skip` a number of steps."""

    def __init__(
        self, on_batch: Callable[[int], None], on_exhausted: Callable[[int], None], on_skip: Callable[[int], None]
    ) -> None:
        self._on_batch, self._on_exhausted, self._on_skip = on_batch, on_exhausted, on_skip
        self._plan = Plan.load()
        self._itinerary = Itinerary(self._plan.seconds)
        self._probes = Probes(self._plan.probes)
        self._training, self._evaluation = _Track(trains=True), _Track(trains=False)
        self._unclaimed: dict[Feed, int] = {}
        """The batches of each feed since the last turn that used it."""
        self._unused: Feed | None = None
        """The feed of the latest batch, until a pass has used it."""
        self._laden: list[Growth] = []
        self._steps = self._backward_passes = self._upsets = self._failures = 0
        self._is_skipping = self._has_begun = False

    def install(self) -> None:
        loaders.take_over(lambda *started: Feed(*started, self), Collate, self._itinerary.on_loader)

    def on_delivery(self, feed: Feed, entry: Entry, batch: Any, error: BaseException | None) -> Any:
        feed.is_on_main_thread &= threading.current_thread() is threading.main_thread()
        if substitutes := self._probes.substitute(feed, entry):
            (batch,), error = substitutes, None
        if isinstance(error, StopIteration):
            self._on_exhausted(feed.dataset)
        if error:
            try:
                raise error
            finally:
                del error
        self._on_batch(feed.dataset)
        self._probes.prepare(feed, entry, batch)
        self._unclaimed[feed] = self._unclaimed.get(feed, 0) + 1
        self._unused = feed
        if feed.is_unseeded and feed.shapes_vary:
            virtual_gpu.note("unseeded")
        # Lightning counts its batches, and never asks for one too many.
        if feed.is_whole():
            self._on_exhausted(feed.dataset)
        return batch

    def before_model(self) -> None:
        self._laden = [growth for growth in self._laden if not growth.has_let_go()]

    def after_evaluating(self) -> None:
        """An outermost module has run in an evaluation."""
        feed, self._unused = self._unused, None
        self._upsets += 1
        self._itinerary.on_evaluation()
        if feed and not feed.trains and feed in self._unclaimed:
            self._end_turn(self._evaluation, [feed])
            if self._plan.reads_on and self._itinerary.cut_evaluation_short():
                virtual_gpu.record("finished")
                wait_to_be_ended()

    def after_backward(self) -> None:
        self._backward_passes += 1
        self._unused = None
        if not self._unclaimed and not self._training.course and self._evaluation.course:
            # The step began with a pass in evaluation mode, as one that samples from its model does.
            self._unclaimed = {feed: 1 for feed in self._evaluation.course.feeds if not feed.is_whole()}
        for feed in self._unclaimed:
            feed.trains = True

    def after_step(self) -> None:
        self._steps += 1
        # Passes that were never used, or are over.
        self._unclaimed = {feed: count for feed, count in self._unclaimed.items() if feed.trains}
        if self._unclaimed:
            self._end_turn(self._training, sorted(self._unclaimed, key=lambda feed: feed.number))

    def on_failure(self, *, is_evaluating: bool) -> None:
        self._upsets += 1
        self._failures += 1
        if self._failures <= _DESCRIBED_FAILURES and not self._is_skipping:
            track = self._evaluation if is_evaluating else self._training
            if suspect := suspects.describe(self._batches_in_use(track)):
                virtual_gpu.record("suspect", suspect)

    def is_done(self) -> bool:
        """Asked as a step begins, once the steps that must run have."""
        if not self._plan.reads_on:
            return not self._probes.are_under_way()
        if _has_other_ranks():
            virtual_gpu.note("unseen", "what follows the first steps, since ranks can't skip steps together")
            return True
        return self._itinerary.is_done(can_skip=self._may_skip(self._training))

    def _batches_in_use(self, track: _Track) -> list[tuple[Feed, Entry]]:
        course = track.course
        if course and course.turns > 1 and set(course.feeds) >= set(self._unclaimed):
            return course.batches_in_use(self._backward_passes - track.backward_passes)
        feeds = dict(self._unclaimed)
        if course:
            # One of these may have been fetched early, and be in use only now.
            feeds = {**dict.fromkeys(course.feeds, 0), **feeds}
            feeds = {feed: count + (feed in course.feeds) for feed, count in feeds.items()}
        return [(feed, feed.entry(feed.delivered - 1 - i)) for feed, count in feeds.items() for i in range(count)]

    def _tally(self, track: _Track) -> Tally:
        upsets = self._upsets if track.trains else self._failures
        return Tally(self._steps, self._backward_passes, requested_bytes(busiest_card()), upsets)

    def _may_skip(self, track: _Track) -> bool:
        is_allowed = self._plan.may_skip and frames.can_reach_iterators() and not _has_other_ranks()
        feeds = track.course.feeds if track.course else []
        return is_allowed and all(feed.is_on_main_thread for feed in feeds)

    def _end_turn(self, track: _Track, feeds: list[Feed]) -> None:
        beat = [self._unclaimed.pop(feed) for feed in feeds]
        if self._is_skipping or not torch.cuda.is_initialized():
            return
        track.backward_passes = self._backward_passes
        self._itinerary.on_turn(feeds, trains=track.trains)
        self._probes.end_turn(feeds)
        try:
            self._follow(track, feeds, beat)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            # The script's state may be half moved, so this run can tell no more.
            virtual_gpu.note("derailed", f"{type(error).__name__}: {error}")
            wait_to_be_ended()

    def _follow(self, track: _Track, feeds: list[Feed], beat: list[int]) -> None:
        if track.course is None or track.course.feeds != feeds:
            self._begin_course(track, feeds, beat)
            return
        course = track.course
        watches = self._may_skip(track) and virtual_gpu.births() >= track.skips_from
        if watches and course.counters and not self._has_begun:
            self._has_begun = True
            # A checkpoint may get a counter that is being watched, which is saved as a call of `int`.
            torch.serialization.add_safe_globals([int])
            virtual_gpu.record("looking_ahead")
        course.end_turn(self._tally(track), watches=watches)
        if self._plan.may_skip:
            track.growth.mark()
            self._itinerary.is_growing = self._training.growth.is_filling_the_card()
        if watches and course.counters and course.counters.are_known:
            self._skip(track, course)

    def _begin_course(self, track: _Track, feeds: list[Feed], beat: list[int]) -> None:
        if track.course:
            track.course.end()
        cycles = self._itinerary.cycles if track.trains else {}
        track.course = Course(feeds, beat, self._tally(track), cycles)
        if not track.trains:
            track.growth, track.skips_from = Growth(), virtual_gpu.births() + _BLOCKS_OF_EVALUATION
        if self._plan.may_skip:
            track.growth.mark()

    def _skip(self, track: _Track, course: Course) -> None:
        place = {"feed": course.feeds[0].number, "position": course.feeds[0].delivered}
        earlier = next((skip for skip in self._plan.skips if place.items() <= skip.items()), None)
        route: Route
        if earlier:
            route = Retracing(earlier["turns"])
        elif self._plan.reads_on and course.can_skip():
            route = Scouting(course, track.growth, self._itinerary, trains=track.trains)
        else:
            return
        self._is_skipping = True
        try:
            turns, unread = course.skip(route)
            if turns:
                self._after_skip(track, course, {**place, "turns": turns}, unread)
        finally:
            self._is_skipping = False

    def _after_skip(self, track: _Track, course: Course, skip: dict[str, int], unread: int) -> None:
        turns, batches = skip["turns"], sum(course.beat)
        steps, carried = turns * course.turn.steps, turns * track.growth.rate
        counts = {"steps": steps, "batches_read": (turns - unread) * batches, "batches_unread": unread * batches}
        virtual_gpu.record("skipped", {**skip, **counts, "carried_bytes": carried})
        self._on_skip(steps)
        self._itinerary.on_skip()
        if carried:
            track.growth.carry(carried)
            self._laden += [] if track.growth in self._laden else [track.growth]
        course.resume(self._tally(track))


def _has_other_ranks() -> bool:
    distributed = torch.distributed
    return distributed.is_available() and distributed.is_initialized() and distributed.get_world_size() > 1
