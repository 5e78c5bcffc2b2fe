"""One pass over a DataLoader, which can be read ahead of the script."""

import itertools
import threading
import weakref
from collections import Counter, defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from dryfit._torch_private import loaders
from dryfit.rehearsal.hooks import seeds
from dryfit.rehearsal.lookahead.batches.collating import Measured, Measures
from dryfit.rehearsal.lookahead.batches.queues import Queue
from dryfit.rehearsal.lookahead.batches.shapes import Axis, Shape, is_length, shape_of
from dryfit.rehearsal.lookahead.batches.sizes import Sizes

_REMEMBERED = 2048
_MAX_SAMPLED_ROWS = 20_000
_numbers = itertools.count()


class _Fetching(threading.local):
    """A loader inside another's dataset is that dataset's own affair."""

    depth = 0


_fetching = _Fetching()


@dataclass
class Entry:
    """A place in the pass. Its batch is let go once it is delivered."""

    position: int
    measures: Measures
    indices: Any = None
    batch: Any = None
    error: BaseException | None = None
    """What fetching it raised, which at the end is StopIteration."""


class Feed:
    """It holds its iterator only weakly, since dropping an iterator is what stops its workers."""

    def __init__(
        self,
        loader: Any,
        iterator: Any,
        start: Callable[[], None],
        on_delivery: Callable[["Feed", Entry], None],
    ) -> None:
        self.number = -1
        self.delivered = 0
        self.lag: int | None = None
        """How many batches the script fetches before it needs them."""
        self.first_beat: int | None = None
        self.trains = False
        self.is_skipping = False
        self.is_on_main_thread = True
        self.is_unseeded = False
        self.shapes_vary = False
        self.contents = 1
        self.sizes: defaultdict[Axis, Counter[int]] = defaultdict(Counter)
        self.sampled_rows: list[Shape] = []
        self.iterator = weakref.ref(iterator)
        self._on_delivery = on_delivery
        self._entries: dict[int, Entry] = {}
        self._read = self._rows_read = 0
        self._end: int | None = None
        self._total: list[int | None] = []
        self._drawn: deque[Any] = deque()
        self._has_drawn = False
        self._first: Measures | None = None
        self._charted = Sizes()
        self._queue = Queue(loader, iterator)
        with seeds.left_alone():
            # Every iterator draws a seed for its workers, which says nothing about the order.
            if loader.generator is None and not hasattr(iterator, "_dryfit_pass"):
                torch.empty((), dtype=torch.int64, device="cpu").random_()
            expected = seeds.unseeded_states()
        start()
        self.is_unseeded = seeds.unseeded_states() != expected
        self.dataset = id(loaders.dataset_of(iterator))
        self.keeps_indices = loaders.keeps_indices(iterator)

    def _watching_seeds(self, work: Callable[[], Any]) -> Any:
        before = seeds.unseeded_states()
        result = work()
        self.is_unseeded |= seeds.unseeded_states() != before
        return result

    def draw(self, draw: Callable[[], Any]) -> Any:
        indices = draw() if self._has_drawn else self._watching_seeds(draw)
        self._has_drawn = True
        if self.keeps_indices:
            # Some samplers fill the same list again.
            self._drawn.append(list(indices) if isinstance(indices, list) else indices)
        return indices

    def deliver(self, iterator: Any) -> Any:
        entry = self.entry(self.delivered)
        if isinstance(entry.error, StopIteration):
            # An iterator may be asked again, and a stream may then have more.
            del self._entries[self.delivered]
            self._read -= 1
        else:
            self.delivered += 1
            self._entries.pop(self.delivered - _REMEMBERED, None)
        if self.number < 0 and not _fetching.depth:
            self.number = next(_numbers)
        if not _fetching.depth:
            self._charted.add(entry.position, entry.measures.shape)
            self._charted.send(self.number, trains=self.trains, may_wait=self.is_skipping and not entry.error)
        try:
            if not (_fetching.depth or self.is_skipping):
                self._on_delivery(self, entry)
            if entry.error:
                raise entry.error
            return entry.batch
        finally:
            entry.batch = entry.error = None

    def entry(self, position: int) -> Entry:
        """Reads up to there, or up to what can't be read."""
        while position >= self._read:
            last = self._entries.get(self._read - 1)
            if last and last.error:
                return last
            self._append(self._fetch())
        return self._entries.get(position) or Entry(position, Measures({}))

    def _append(self, entry: Entry) -> None:
        entry.position = self._read
        self._entries[self._read] = entry
        self._read += 1

    def _fetch(self) -> Entry:
        iterator = self.iterator()
        _fetching.depth += 1
        try:
            if iterator is None:
                raise StopIteration
            if self._read == 0 and not self.keeps_indices:
                made = self._watching_seeds(lambda: loaders.fetch(iterator))
            else:
                made = loaders.fetch(iterator)
        except StopIteration:
            self._end = self._read
            self._queue.end()
            return Entry(0, Measures({}), error=StopIteration())
        except Exception as error:
            return Entry(0, Measures({}), self._drawn.popleft() if self._drawn else None, error=error)
        finally:
            _fetching.depth -= 1
        batch, measures = made if type(made) is Measured else (made, Measures(shape_of(made, contents=1)))
        if self.contents > 1:
            measures.shape = shape_of(batch, measures.count, contents=self.contents)
        indices = self._drawn.popleft() if self._drawn else None
        if loaders.is_one_stream(iterator):
            indices = range(self._rows_read, self._rows_read + (measures.count or 1))
            self._rows_read = indices.stop
        self._tally(measures)
        self._queue.add(measures.shared_bytes)
        return Entry(0, measures, indices, batch)

    def _tally(self, measures: Measures) -> None:
        first = self._first = self._first or measures
        for axis, size in measures.shape.items():
            self.sizes[axis][size] += 1
        if not self.shapes_vary and measures.count == first.count:
            lengths = (axis for axis in measures.shape if is_length(axis))
            self.shapes_vary = any(measures.shape[axis] != first.shape.get(axis) for axis in lengths)
        if measures.is_sample and measures.rows and len(self.sampled_rows) < _MAX_SAMPLED_ROWS:
            self.sampled_rows += measures.rows

    def largest_before(self, position: int, axis: Axis) -> int | None:
        later = (
            entry.measures.shape.get(axis, 0)
            for entry in self._entries.values()
            if entry.position >= position
        )
        return max(self.sizes[axis] - Counter(later), default=None)

    def compare_contents(self) -> None:
        self.contents = 2
        for entry in self._entries.values():
            if entry.batch is not None:
                entry.measures.shape = shape_of(entry.batch, entry.measures.count, contents=self.contents)

    def pass_over(self, count: int) -> None:
        """Fill the next places with repeats of one batch, so that they are skipped without being loaded."""
        iterator = self.iterator()
        if iterator is None or not self.keeps_indices:
            return
        end = self.delivered + count
        repeated = self.entry(self.delivered)
        # The workers are already loading some, and those take the last places.
        while self._read + len(self._drawn) + 1 < end and not repeated.error and loaders.drop_index(iterator):
            self._append(Entry(0, repeated.measures, None, repeated.batch))

    def total(self) -> int | None:
        """The number of batches, where that is known."""
        if self._end is None and not self._total and (iterator := self.iterator()) is not None:
            # Some samplers count their batches by making them.
            with seeds.left_alone():
                self._total.append(loaders.count_batches(iterator))
        return self._end if self._end is not None else next(iter(self._total), None)

    def is_whole(self) -> bool:
        total = self.total()
        return total is not None and self.delivered >= total
