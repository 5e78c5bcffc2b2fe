"""Memory that each turn of a loop leaves behind, and the ballast that stands for it in skipped turns.

It goes by the blocks' ages, because the total in use also moves with each batch's shape.
"""

import bisect
import itertools
from collections import Counter, deque

import torch

from dryfit._torch_private.autograd import stranded_bytes
from dryfit.rehearsal import virtual_gpu
from dryfit.rehearsal.evidence import census

# A turn's outputs usually live on through the next.
GRACE_TURNS = 2
# Growth that matters is watched for this long before it is believed. It may be a queue that is filling.
_WATCHED_TURNS = 256
_WATCHED_BLOCKS = 400_000
_FEWEST_WATCHED_TURNS = 16
_SHARE_THAT_MATTERS = 0.01
_RISES = 4
# As in the core's `verdict/growth.rs`.
_HORIZON = 1_000_000
_TURNS_OF_A_CENSUS = (8, 64, 256)
_BALLAST_BLOCK = 64 << 20
# Blocks of these sizes share 20 MiB segments, and so leave gaps that ballast must leave too.
_SIZES_WITH_GAPS = range((1 << 20) + 1, 10 << 20)


def busiest_card() -> int:
    count = torch.cuda.device_count()
    return max(range(count), key=torch.cuda.memory_reserved) if count > 1 else 0


def _headroom(device: int) -> int:
    free, _ = torch.cuda.mem_get_info(device)
    within_reach = free + torch.cuda.memory_reserved(device) - stranded_bytes(torch.device("cuda", device))
    return within_reach - torch.cuda.max_memory_allocated(device)


def _matters(size: float) -> bool:
    return size > _SHARE_THAT_MATTERS * torch.cuda.mem_get_info(busiest_card())[1]


class Growth:
    """Follows the busiest card."""

    def __init__(self) -> None:
        self.rate = 0
        self._marks: deque[int] = deque(maxlen=2 * _WATCHED_TURNS)
        self._newest: deque[list[int]] = deque(maxlen=_RISES)
        self._kept = 0
        self._ballast: dict[int, torch.Tensor] = {}
        """By birth."""
        self._carried = 0
        self._block = _BALLAST_BLOCK
        self._has_queue: bool | None = None
        self._witness: int | None = None

    def mark(self) -> None:
        """Call at the same moment of each turn."""
        marks = self._marks
        marks.append(virtual_gpu.births())
        device = busiest_card()
        newest = virtual_gpu.blocks(device, marks[max(-2, -len(marks))])
        self._newest.append([size for birth, size in newest if birth not in self._ballast])
        turns = len(marks) - 1 - GRACE_TURNS
        # The older half, which a bounded queue has let go by now.
        kept = [0] * (turns if turns < 8 else turns // 2)
        witness = None
        by_size: Counter[int] = Counter()
        for birth, size in virtual_gpu.blocks(device, marks[0], marks[len(kept)]) if kept else ():
            if birth not in self._ballast:
                kept[bisect.bisect_right(marks, birth) - 1] += size
                witness = birth
                by_size[size] += size
        usual = max(by_size, key=by_size.__getitem__, default=0)
        self._block = usual if usual in _SIZES_WITH_GAPS else _BALLAST_BLOCK
        is_steady = sum(map(bool, kept)) >= 2
        # One turn may have made something for good, such as an optimizer's state.
        self.rate = (sum(kept) - max(kept)) // (len(kept) - 1) if is_steady else 0
        self._kept = self.rate * len(marks)
        if not self._ballast:
            self._witness = witness
        if len(marks) in _TURNS_OF_A_CENSUS and self.threatens():
            # The variables may be gone by the time that the rehearsal ends.
            census.take()

    def _swelling(self) -> int:
        """The rise per turn of tensors that are made again, bigger, as by `torch.cat`."""
        histories = zip(*self._newest, strict=False) if len(self._newest) == _RISES else ()
        rising = (sizes for sizes in histories if all(a < b for a, b in itertools.pairwise(sizes)))
        return sum((sizes[-1] - sizes[0]) // (_RISES - 1) for sizes in rising)

    def _is_believed(self) -> bool:
        turns, blocks = len(self._marks), self._marks[-1] - self._marks[0]
        return turns >= _WATCHED_TURNS or (turns >= _FEWEST_WATCHED_TURNS and blocks >= _WATCHED_BLOCKS)

    def most_turns(self, turns_left: int) -> int:
        """How many may be skipped now. Near the card's limit turns run, so that a failure is a real one."""
        headroom = max(_headroom(busiest_card()), 0)
        # Ballast can't stand for the second copy that each concatenation needs.
        if 2 * self._swelling() * turns_left > headroom // 10:
            return 0
        if _matters(self.rate * turns_left + self._carried) and not self._is_believed():
            return 0
        if _matters(self.rate * turns_left + self._carried) and self._is_filling_a_queue():
            return 0
        return headroom // 2 // self.rate if self.rate else 1 << 62

    def _is_filling_a_queue(self) -> bool:
        if self._has_queue is None:
            self._has_queue = census.is_filling_a_queue()
        return self._has_queue

    def threatens(self) -> bool:
        """Whether a long run would fill the card."""
        rate = self.rate + 2 * self._swelling()
        return rate > 0 and rate * _HORIZON > _headroom(busiest_card())

    def is_filling_the_card(self) -> bool:
        return self.threatens() or (self.rate > 0 and _matters(self._kept + self._carried))

    def carry(self, size: int) -> None:
        self._carried += size
        for start in range(0, size, self._block):
            birth, block = virtual_gpu.births(), min(self._block, size - start)
            self._ballast[birth] = torch.empty(block, dtype=torch.uint8, device=busiest_card())

    def has_let_go(self) -> bool:
        """Drops the ballast once the script has dropped what it stands for."""
        witness = self._witness
        if self._ballast and (
            witness is None or not virtual_gpu.blocks(busiest_card(), witness, witness + 1)
        ):
            self._ballast, self._carried = {}, 0
        return not self._ballast
