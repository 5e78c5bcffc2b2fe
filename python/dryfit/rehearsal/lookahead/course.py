"""A loop's way through one pass over its data: its rhythm, the shapes that ran, and skipping the rest."""

import math
from collections.abc import Hashable, Iterator
from typing import NamedTuple, Protocol

from torch import Tensor
from torch.utils.data import DataLoader, Dataset, Sampler

from dryfit._torch_private import loaders
from dryfit.rehearsal import virtual_gpu
from dryfit.rehearsal.evidence import garbage
from dryfit.rehearsal.lookahead.batches.feed import Entry, Feed
from dryfit.rehearsal.lookahead.batches.shapes import CHARACTERS, CONTENTS, Shape
from dryfit.rehearsal.lookahead.loops.conditions import Conditions, Cycles
from dryfit.rehearsal.lookahead.loops.counters import Counters
from dryfit.rehearsal.lookahead.precedents import Precedents

_DATA = (Tensor, Dataset, DataLoader, Sampler, loaders.Iterator)
_SAME_BYTES = 1.02


def is_data(value: object) -> bool:
    return issubclass(type(value), _DATA)


class Tally(NamedTuple):
    """Running totals. The difference of two describes the turn between them."""

    steps: int
    backward_passes: int
    requested_bytes: int
    births: int
    upsets: int
    """Evaluations inside training, and failures that the script caught."""

    def since(self, earlier: "Tally") -> "Tally":
        return Tally(*(now - then for now, then in zip(self, earlier, strict=True)))


class Hop(NamedTuple):
    turns: int
    is_unread: bool = False


class Route(Protocol):
    def __call__(self, course: "Course", skipped: int) -> Hop:
        """How far to go next, having skipped so many turns already."""


class Course:
    """A turn is an optimizer step, with the batches that it takes, or one batch of an evaluation."""

    def __init__(self, feeds: list[Feed], beat: list[int], tally: Tally, cycles: Cycles) -> None:
        self.feeds = feeds
        self.beat = beat
        """The batches per turn of each feed."""
        self.turn = Tally(0, 0, 0, 0, 0)
        self.turns = 1
        self.is_uneven = False
        self.counters: Counters | None = None
        self._cycles = cycles
        self._positions = [feed.delivered for feed in feeds]
        self._tally = tally
        self._precedents = Precedents()
        self._unskippable: set[Hashable] = set()
        self._was_dull = False
        self._bytes_by_shape: dict[object, int] = {}

    def end(self) -> None:
        if self.counters:
            self.counters.conditions.is_open = False
        self.counters = None

    def end_turn(self, tally: Tally, *, watches: bool) -> None:
        """Without `watches` only the rhythm is kept, and the script's variables are left alone."""
        beat = [feed.delivered - before for feed, before in zip(self.feeds, self._positions, strict=True)]
        turn, self._tally = tally.since(self._tally), tally
        is_even = self.turns == 1 or (beat, turn.steps) == (self.beat, self.turn.steps)
        self._positions = [feed.delivered for feed in self.feeds]
        self.beat, self.turn, self._was_dull = beat, turn, False
        self.turns += 1
        for feed, usual in self._beats():
            feed.lag = max((feed.first_beat or 0) - usual, 0) if feed.lag is None else feed.lag
        if not is_even:
            self.is_uneven = True
            self.end()
        if not watches:
            return
        self.counters = self.counters or Counters(Conditions(self._cycles), self._is_data)
        with garbage.paused():
            is_new, way = self.counters.watch(), self.counters.conditions.last_way
        is_plain = is_even and not turn.upsets
        self._precedents.add_turn(way, range(tally.births - turn.births, tally.births), is_plain=is_plain)
        if self.counters.is_lost:
            self.end()
        if is_new:
            # The new branch may have changed what a batch costs, as by thawing layers.
            self._precedents.forget_shapes()
            self._bytes_by_shape = {}
        elif is_plain:
            self._admit(way, list(self._shapes(-1)))

    def _is_data(self, value: object) -> bool:
        return is_data(value) or any(id(value) == feed.dataset for feed in self.feeds)

    def _admit(self, way: Hashable, shapes: list[Shape]) -> None:
        self._was_dull = all(self._precedents.cover(None, shape) for shape in shapes)
        key = tuple(
            (axis, size) for shape in shapes for axis, size in shape.items() if axis[-1] not in CONTENTS
        )
        requested = self.turn.requested_bytes
        earlier = self._bytes_by_shape.setdefault((way, key), requested)
        if max(earlier, requested) > _SAME_BYTES * min(earlier, requested) and self.feeds[0].contents == 1:
            self._was_dull = False
            for feed in self.feeds:
                feed.compare_contents()
        for shape in shapes:
            self._precedents.add_shape(way, shape)

    def entries(self, ahead: int) -> list[list[Entry]]:
        """Each feed's batches for a turn. Turn 0 is the next to run."""
        starts = [feed.delivered - (feed.lag or 0) + ahead * beat for feed, beat in self._beats()]
        return [
            [feed.entry(start + offset) for offset in range(beat)]
            for (feed, beat), start in zip(self._beats(), starts, strict=True)
        ]

    def batches_in_use(self, backward_passes: int) -> list[tuple[Feed, Entry]]:
        """In the middle of a turn. Nothing is read."""
        in_use, passes_done = [], backward_passes - self._tally.backward_passes
        for (feed, beat), position in zip(self._beats(), self._positions, strict=True):
            start = position - (feed.lag or 0)
            places = range(start, start + beat)
            if self.is_uneven or feed.delivered > position + beat:
                places = range(start, feed.delivered)
            elif self.turn.backward_passes == beat > passes_done:
                places = places[passes_done : passes_done + 1]
            in_use += [(feed, feed.entry(place)) for place in places if place < feed.delivered]
        return in_use

    def _beats(self) -> Iterator[tuple[Feed, int]]:
        return zip(self.feeds, self.beat, strict=True)

    def has_a_pass_per_batch(self) -> bool:
        return len(set(self.beat)) == 1 and self.turn.backward_passes >= self.beat[0]

    def _shapes(self, ahead: int) -> Iterator[Shape]:
        """One for each pass of a turn, joining the batches that are on the card together."""
        entries = self.entries(ahead)
        if self.has_a_pass_per_batch():
            passes = list(zip(*entries, strict=True))
        else:
            passes = [tuple(entry for of_feed in entries for entry in of_feed)]
        for index, together in enumerate(passes):
            if all(entry.measures.shape for entry in together):
                shapes = enumerate(entry.measures.shape for entry in together)
                joined: Shape = {
                    (place, *axis): size for place, shape in shapes for axis, size in shape.items()
                }
                # Later passes of a step find the gradients already made.
                yield {**joined, ("gradients",): min(index, 1)}
            else:
                yield {}

    def turns_in_hand(self) -> int:
        """Batches that the script has already fetched run in place of the last ones skipped."""
        return max(math.ceil((feed.lag or 0) / beat) for feed, beat in self._beats())

    def can_skip(self) -> bool:
        """Only after a turn that showed nothing new, in case a big batch is waiting in some queue."""
        return self._was_dull and self.counters is not None and not self.counters.stray

    def is_dull(self, skipped: int) -> bool:
        """Whether the next turn can show nothing new. The last always runs: frameworks act on it."""
        assert self.counters
        way = self.counters.conditions.way(skipped)
        if way in self._unskippable:
            return False
        for ahead in range(self.turns_in_hand() + 1):
            if not all(self._precedents.cover(None if ahead else way, it) for it in self._shapes(ahead)):
                return False
        self._precedents.count(way)
        return not any(feed.entry(feed.delivered + beat).error for feed, beat in self._beats())

    def note_growth(self) -> None:
        self._unskippable = {None, *self._precedents.ways_that_keep_memory()}

    def takes_a_known_way(self, ahead: int) -> bool:
        return self.counters is not None and self.counters.conditions.way(ahead) not in self._unskippable

    def turns_left(self) -> int | None:
        totals = [(feed.total(), feed.delivered, beat) for feed, beat in self._beats()]
        return min(
            ((total - done) // beat for total, done, beat in totals if total is not None), default=None
        )

    def skip(self, route: Route) -> tuple[int, int]:
        """Returns the turns that were skipped, and how many of them weren't read."""
        assert self.counters
        skipped = unread = 0
        for feed in self.feeds:
            feed.is_skipping = True
        try:
            while (hop := route(self, skipped)).turns:
                for feed, beat in self._beats() if hop.is_unread else ():
                    feed.pass_over(hop.turns * beat)
                made = next((turn for turn in range(hop.turns) if not self._skip_turn()), hop.turns)
                skipped, unread = skipped + made, unread + made * hop.is_unread
                if made < hop.turns:
                    break
        finally:
            for feed in self.feeds:
                feed.is_skipping = False
        if skipped:
            self.counters.catch_up(skipped)
            self._positions = [feed.delivered for feed in self.feeds]
            self._note_doubts()
        return skipped, unread

    def resume(self, tally: Tally) -> None:
        """What a skip added to the totals is no part of the next turn."""
        self._tally = tally

    def _skip_turn(self) -> bool:
        assert self.counters
        ends = [feed.delivered + beat for feed, beat in self._beats()]
        if not self.counters.skip_turn():
            return False
        for feed, end in zip(self.feeds, ends, strict=True):
            while feed.delivered < end:
                if feed.entry(feed.delivered).error:
                    return False
                feed.deliver(None)
        return True

    def _note_doubts(self) -> None:
        assert self.counters
        if self.is_uneven:
            doubt = "Steps took different numbers of batches, so step numbers after a skip are estimates."
            virtual_gpu.note("caveat", doubt)
        if self.counters.has_estimates():
            virtual_gpu.note(
                "caveat", "The loop tests a running total, which was estimated for skipped steps."
            )
        axes = [axis for feed in self.feeds for axis, sizes in feed.sizes.items() if len(sizes) > 2]
        if any(axis[-1] == CHARACTERS for axis in axes) and not any(axis[-1] == 1 for axis in axes):
            virtual_gpu.note(
                "caveat",
                "Batches of text were compared by characters, words and bytes. If the loop tokenizes them, a "
                "skipped batch may make more tokens. --all runs each one.",
            )
        if self.feeds[0].contents > 1:
            virtual_gpu.note(
                "caveat",
                "Batches of one shape took different amounts of memory. Masks and lengths were compared too, "
                "but a skipped batch may need more. --all runs each one.",
            )
