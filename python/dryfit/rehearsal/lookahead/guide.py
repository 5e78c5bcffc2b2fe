"""What the training hooks tell look-ahead. From that it works out which feeds train, and where turns end."""

import threading
from collections import deque
from collections.abc import Callable
from typing import NoReturn

import torch

from dryfit._torch_private import loaders
from dryfit._torch_private.loop import requested_bytes
from dryfit.rehearsal import virtual_gpu
from dryfit.rehearsal.evidence import census
from dryfit.rehearsal.hooks.process import wait_to_be_ended
from dryfit.rehearsal.lookahead.batches import queues, suspects
from dryfit.rehearsal.lookahead.batches.collating import Collate
from dryfit.rehearsal.lookahead.batches.feed import Entry, Feed
from dryfit.rehearsal.lookahead.batches.probes import Probes
from dryfit.rehearsal.lookahead.course import Tally
from dryfit.rehearsal.lookahead.growth import GRACE_TURNS, busiest_card
from dryfit.rehearsal.lookahead.itinerary import Itinerary
from dryfit.rehearsal.lookahead.leftovers import Leftovers
from dryfit.rehearsal.lookahead.plan import Plan
from dryfit.rehearsal.lookahead.track import Track
from dryfit.rehearsal.lookahead.unfed import Unfed

_DESCRIBED_FAILURES = 20


class Guide:
    """`on_batch` and `on_exhausted` get a dataset's `id`, and `on_skip` a number of steps."""

    def __init__(
        self,
        plan: Plan,
        on_batch: Callable[[int], None],
        on_exhausted: Callable[[int], None],
        on_skip: Callable[[int], None],
    ) -> None:
        self._on_batch, self._on_exhausted, self._on_skip = on_batch, on_exhausted, on_skip
        self._plan = plan
        self._itinerary = itinerary = Itinerary(plan.seconds)
        self._probes = Probes(plan)
        self._training = Track(plan, itinerary, lambda: self._tally(self._evaluations), trains=True)
        self._evaluation = Track(plan, itinerary, lambda: self._tally(0), trains=False)
        self._unfed_training, self._unfed_evaluation = Unfed(plan, trains=True), Unfed(plan, trains=False)
        self._evaluated_model: int | None = None
        """The first to be evaluated since the latest step."""
        self._is_evaluation_fed = self._has_new_feed = False
        self._leftovers = Leftovers()
        self._births: deque[int] = deque(maxlen=GRACE_TURNS + 2)
        """At the ends of the latest steps."""
        self._unclaimed: dict[Feed, int] = {}
        """The batches of each feed since the last turn that used it."""
        self._latest: Feed | None = None
        self._is_latest_used = True
        self._steps = self._backward_passes = self._evaluations = self._failures = 0
        self._is_ending_turn = False

    def install(self) -> None:
        loaders.take_over(
            lambda loader, iterator, start: Feed(loader, iterator, start, self._on_delivery),
            Collate,
            self._on_loader,
        )

    def _on_loader(self, loader: object) -> None:
        self._itinerary.on_loader(loader)
        queues.on_loader(loader)

    def _on_delivery(self, feed: Feed, entry: Entry) -> None:
        feed.is_on_main_thread &= threading.current_thread() is threading.main_thread()
        self._probes.substitute(feed, entry)
        if isinstance(entry.error, StopIteration):
            self._on_exhausted(feed.dataset)
        elif entry.error:
            virtual_gpu.record("loader_failed")
        else:
            self._on_batch(feed.dataset)
            self._probes.prepare(feed, entry)
            self._unclaimed[feed] = self._unclaimed.get(feed, 0) + 1
            self._latest, self._is_latest_used = feed, False
            self._has_new_feed |= feed.delivered <= 1
            if feed.is_unseeded and feed.shapes_vary:
                virtual_gpu.note("unseeded")
            # Lightning counts its batches, and never asks for one too many.
            if feed.is_whole():
                self._on_exhausted(feed.dataset)

    def before_model(self) -> None:
        self._training.drop_stale_ballast()
        self._evaluation.drop_stale_ballast()
        self._unfed_training.growth.has_let_go()
        self._unfed_evaluation.growth.has_let_go()

    def after_evaluating(self, model: int) -> None:
        """An outermost module has run in an evaluation."""
        feed, self._is_latest_used = None if self._is_latest_used else self._latest, True
        self._evaluations += 1
        self._itinerary.on_evaluation()
        self._is_evaluation_fed |= feed is not None
        self._evaluated_model = self._evaluated_model or model
        if not self._is_evaluation_fed and model == self._evaluated_model:
            self._end_unfed_turn(self._unfed_evaluation, 0)
        if feed and not feed.trains and feed in self._unclaimed:
            self._end_turn(self._evaluation, [feed])
            if self._plan.reads_on and self._itinerary.cut_evaluation_short():
                self.finish()

    def after_backward(self) -> None:
        self._backward_passes += 1
        self._is_latest_used = True
        if not self._unclaimed and not self._training.course and self._evaluation.course:
            # The step began with a pass in evaluation mode, as one that samples from its model does.
            self._unclaimed = {feed: 1 for feed in self._evaluation.course.feeds if not feed.is_whole()}
        for feed in self._unclaimed:
            feed.trains = True

    def after_step(self) -> None:
        self._steps += 1
        self._births.append(virtual_gpu.births())
        self._leftovers.end_step(had_interlude=self._has_new_feed or self._evaluated_model is not None)
        self._evaluated_model, self._is_evaluation_fed, self._has_new_feed = None, False, False
        # A feed that hasn't delivered in two steps may be one that the script only took a look at.
        active = [
            feed for feed in self._unclaimed if feed.trains and (feed.first_beat or feed is self._latest)
        ]
        for feed, count in self._unclaimed.items():
            feed.first_beat = feed.first_beat or count
        self._unclaimed = {feed: self._unclaimed[feed] for feed in active}
        if self._plan.reads_on and self._plan.may_skip:
            self._training.ballot.open()
        if active:
            self._end_turn(self._training, sorted(active, key=lambda feed: feed.number))
        elif not self._itinerary.is_fed():
            self._end_unfed_turn(self._unfed_training, self._evaluations)
        self._training.ballot.close()

    def on_failure(self, *, is_evaluating: bool) -> None:
        self._failures += 1
        if self._failures <= _DESCRIBED_FAILURES and not self._is_ending_turn:
            batches = self._batches_in_evaluation() if is_evaluating else self._batches_in_training()
            if suspect := suspects.describe(batches):
                virtual_gpu.record("suspect", suspect)

    def is_done(self) -> bool:
        """Asked as a step begins, once the steps that must run have."""
        if not self._plan.reads_on:
            return not self._probes.are_under_way()
        if not self._itinerary.is_fed():
            return self._unfed_training.is_done(self._leftovers.pile_up())
        is_growing = self._training.growth.is_filling_the_card() or self._leftovers.pile_up()
        return self._itinerary.is_done(self._training.obstacle(), is_growing)

    def finish(self) -> NoReturn:
        births = self._births
        if len(births) > GRACE_TURNS + 1 and virtual_gpu.blocks(busiest_card(), births[0], births[1]):
            census.take()
        virtual_gpu.record("finished")
        wait_to_be_ended()

    def _batches_in_evaluation(self) -> list[tuple[Feed, Entry]]:
        feed = self._latest
        if feed is None or (feed.trains and self._steps):
            return []
        is_settled = feed.lag is not None and not feed.is_whole()
        places = [feed.lag or 0] if is_settled else range(1 + (1 if feed.lag is None else feed.lag))
        return [(feed, feed.entry(feed.delivered - 1 - place)) for place in places]

    def _batches_in_training(self) -> list[tuple[Feed, Entry]]:
        course = self._training.course
        if course and course.turns > 1 and self._unclaimed and set(course.feeds) >= set(self._unclaimed):
            return course.batches_in_use(self._backward_passes)
        counts = dict(self._unclaimed)
        for feed in course.feeds if course else ():
            # Its latest batch may have been fetched early, and be in use only now.
            if feed.lag != 0 and (feed in counts or not self._unclaimed):
                counts[feed] = counts.get(feed, 0) + 1
        return [(feed, feed.entry(feed.delivered - 1 - i)) for feed, n in counts.items() for i in range(n)]

    def _tally(self, evaluations: int) -> Tally:
        requested = requested_bytes(busiest_card())
        return Tally(
            self._steps, self._backward_passes, requested, virtual_gpu.births(), evaluations + self._failures
        )

    def _end_turn(self, track: Track, feeds: list[Feed]) -> None:
        beat = [self._unclaimed.pop(feed) for feed in feeds]
        for feed, count in zip(feeds, beat, strict=True):
            feed.first_beat = feed.first_beat or count
        # A skip runs the script's generators, and they may run a model.
        if self._is_ending_turn or not torch.cuda.is_initialized():
            return
        self._itinerary.on_turn(feeds, trains=track.trains)
        self._probes.end_turn(feeds, track.course.turns_in_hand() if track.course else 0)
        self._skip(lambda: track.end_turn(feeds, beat))

    def _end_unfed_turn(self, loop: Unfed, evaluations: int) -> None:
        is_followed = self._plan.reads_on or self._plan.may_skip
        is_main = threading.current_thread() is threading.main_thread()
        if is_followed and is_main and not self._is_ending_turn and torch.cuda.is_initialized():
            self._skip(lambda: loop.end_turn(self._tally(evaluations)))

    def _skip(self, end_turn: Callable[[], int]) -> None:
        self._is_ending_turn = True
        try:
            self._on_skip(end_turn())
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            # The script's state may be half moved, so this run can tell no more.
            virtual_gpu.note("derailed", f"{type(error).__name__}: {error}")
            wait_to_be_ended()
        finally:
            self._is_ending_turn = False
