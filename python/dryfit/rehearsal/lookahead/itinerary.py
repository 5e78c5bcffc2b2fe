"""When look-ahead has seen enough: an epoch, its evaluation and the next one's start, or its time limit."""

import time
import weakref
from typing import Any

from dryfit.rehearsal import virtual_gpu
from dryfit.rehearsal.lookahead.batches.feed import Feed
from dryfit.rehearsal.lookahead.loops.conditions import Cycles

_SECONDS = 300
_SECONDS_FOR_A_STREAM = 90
_SECONDS_WITHOUT_A_SKIP = 60
# Once the time is up, evaluation may read for this share of it, and all must be over by twice that.
_OVERTIME = 0.2
_STEPS_OF_NEXT_EPOCH = 2
# Below this many steps an epoch is too short for the loop's conditions to be learned.
_SHORT_EPOCH = 8


class Itinerary:
    def __init__(self, seconds: float | None) -> None:
        self.cycles: Cycles = {}
        self._asked_seconds = seconds
        self._start: float | None = None
        self._last_skip = 0.0
        self._steps = 0
        self._first_feeds: list[Feed] = []
        self._latest: dict[int, Feed] = {}
        self._epoch_end: tuple[int, float] | None = None
        self._is_epoch_whole = False
        self._has_evaluated = False
        self._unused: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()

    def on_loader(self, loader: Any) -> None:
        self._unused[loader] = id(loader.dataset)

    def on_turn(self, feeds: list[Feed], *, trains: bool) -> None:
        if self._start is None:
            self._start = time.monotonic()
        if self._steps or trains:
            used = {feed.dataset for feed in feeds}
            for loader in [loader for loader, dataset in self._unused.items() if dataset in used]:
                del self._unused[loader]
        if trains:
            self._on_step(feeds)

    def _on_step(self, feeds: list[Feed]) -> None:
        self._steps += 1
        if self._steps <= 2:
            self._first_feeds += [feed for feed in feeds if feed.dataset not in self._latest]
            self._last_skip = self._elapsed()
        self._latest.update({feed.dataset: feed for feed in feeds})
        for feed in self._first_feeds:
            # It can't be asked once its iterator has gone.
            feed.total()
        if self._epoch_end is None and all(self._is_over(feed, feeds) for feed in self._first_feeds):
            self._epoch_end = (self._steps, self._elapsed())
            self._is_epoch_whole = any(feed.is_whole() for feed in self._first_feeds)

    def _is_over(self, feed: Feed, active: list[Feed]) -> bool:
        is_dropped = feed.is_whole() or feed.iterator() is None or self._latest[feed.dataset] is not feed
        return is_dropped and feed not in active

    def is_fed(self) -> bool:
        return bool(self._first_feeds)

    def on_evaluation(self) -> None:
        self._has_evaluated |= self._steps > 0

    def on_skip(self) -> None:
        self._last_skip = self._elapsed()

    def _elapsed(self) -> float:
        return 0 if self._start is None else time.monotonic() - self._start

    def _seconds(self) -> float:
        is_stream = any(feed.total() is None for feed in self._first_feeds) and self._epoch_end is None
        return self._asked_seconds or (_SECONDS_FOR_A_STREAM if is_stream else _SECONDS)

    def seconds_left(self) -> float:
        return self._seconds() - self._elapsed()

    def is_late(self, *, trains: bool) -> bool:
        """Whether it is too late to read batches."""
        return self._elapsed() > self._seconds() * (1 if trains else 1 + _OVERTIME)

    def is_overdue(self) -> bool:
        return self._elapsed() > self._seconds() * (1 + 2 * _OVERTIME)

    def _awaits_a_cycle(self) -> bool:
        return not self._has_evaluated and any(len(outcomes) < 2 for _, outcomes in self.cycles.values())

    def _seconds_for_more_epochs(self, steps: int) -> float:
        """The stronger the sign of something still to come, the longer it is looked for."""
        if self._has_evaluated:
            return 5 if self._unused else 0
        if self._awaits_a_cycle():
            return 120
        return 60 if self._unused else 20 if steps < _SHORT_EPOCH else 5

    def is_done(self, obstacle: str | None, is_growing: bool) -> bool:
        """Asked as a step begins. Says what was not seen, if it is done. `obstacle` prevents skipping."""
        if self._epoch_end is None:
            return self._is_out_of_time(obstacle, is_growing)
        steps, seconds = self._epoch_end
        is_started = self._steps - steps + 1 >= _STEPS_OF_NEXT_EPOCH
        more = self._seconds() if is_growing else self._seconds_for_more_epochs(steps)
        goes_on = more > seconds and self._elapsed() < min(seconds + more, self._seconds())
        if (goes_on or not is_started) and not self.is_overdue():
            return False
        if not self._is_epoch_whole:
            return self._end("the batches that the script left unread in its first epoch, and later epochs")
        if not self._has_evaluated and (self._unused or self._awaits_a_cycle()):
            return self._end("any evaluation, since none came in the epochs that were read")
        virtual_gpu.record("epoch_evaluated")
        return self._end("later epochs, and what follows training")

    def _is_out_of_time(self, obstacle: str | None, is_growing: bool) -> bool:
        rest = "the rest of the first epoch and its evaluation"
        can_pass_over = not obstacle and all(
            feed.keeps_indices and feed.total() for feed in self._first_feeds
        )
        if self.is_overdue() or (self.is_late(trains=True) and not can_pass_over):
            why = f", with no skipping since {obstacle}" if obstacle else ""
            return self._end(f"{rest}, which would have passed the time limit of {self._seconds():g} s{why}")
        is_stuck = self._elapsed() - self._last_skip > _SECONDS_WITHOUT_A_SKIP
        if is_stuck and not (self._asked_seconds or is_growing):
            return self._end(f"{rest}, since {obstacle or 'each step differed from those before it'}")
        return False

    def cut_evaluation_short(self) -> bool:
        unseen = (
            f"the rest of the evaluation, which would have passed the time limit of {self._seconds():g} s"
        )
        return self._steps > 0 and self.is_overdue() and self._end(unseen)

    def _end(self, unseen: str) -> bool:
        virtual_gpu.note("unseen", unseen)
        return True
