"""What the turns that ran vouch for, which depends on the way that each took through the script."""

from collections import Counter, deque
from collections.abc import Hashable

from dryfit.rehearsal import virtual_gpu
from dryfit.rehearsal.lookahead.batches.shapes import Frontier, Shape
from dryfit.rehearsal.lookahead.growth import GRACE_TURNS, busiest_card

_HEAVIER = 1.1
_KEPT_BYTES = 256 << 10


class Precedents:
    def __init__(self) -> None:
        self._any_way = Frontier()
        self._by_way: dict[Hashable, Frontier] = {}
        self._blocks: dict[Hashable, int] = {}
        self._lives: dict[Hashable, deque[tuple[int, range]]] = {}
        self._turns = 0
        self._times_taken: Counter[Hashable] = Counter()

    def forget_shapes(self) -> None:
        self._any_way, self._by_way = Frontier(), {}

    def add_turn(self, way: Hashable, births: range, *, is_plain: bool) -> None:
        """A turn that isn't plain had an evaluation or a failure in it."""
        self._turns += 1
        self.count(way)
        self._lives.setdefault(way, deque(maxlen=GRACE_TURNS + 2)).append((self._turns, births))
        if is_plain and way is not None:
            self._blocks[way] = len(births)

    def count(self, way: Hashable) -> None:
        """A turn has taken it, or would have."""
        self._times_taken[way] += way is not None

    def add_shape(self, way: Hashable, shape: Shape) -> None:
        self._any_way.add(shape)
        self._by_way.setdefault(way, Frontier()).add(shape)

    def cover(self, way: Hashable, shape: Shape) -> bool:
        """A way with more work in it, such as a penalty every 16 steps, is vouched for only by itself."""
        if self._blocks.get(way, 0) > _HEAVIER * min(self._blocks.values(), default=0):
            return way in self._by_way and self._by_way[way].covers(shape)
        return self._any_way.covers(shape)

    def ways_that_keep_memory(self) -> set[Hashable]:
        """Beyond what the usual way keeps. No ballast stands for that, so their turns must run."""
        card, kept = busiest_card(), {}
        for way, lives in self._lives.items():
            aged = [births for turn, births in lives if turn <= self._turns - GRACE_TURNS][-2:]
            sizes = (sum(size for _, size in virtual_gpu.blocks(card, it.start, it.stop)) for it in aged)
            kept[way] = min(sizes, default=None)
        usual = kept[self._times_taken.most_common(1)[0][0]] or 0
        return {way for way, size in kept.items() if size and size > 2 * usual + _KEPT_BYTES}
