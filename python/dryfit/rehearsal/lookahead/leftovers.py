"""Memory that piles up once an epoch or once an evaluation, which no single step shows."""

import torch

from dryfit.rehearsal import virtual_gpu
from dryfit.rehearsal.lookahead.growth import busiest_card

# A thousand epochs of this fill the card.
_SHARE_THAT_MATTERS = 0.001


class Leftovers:
    def __init__(self) -> None:
        self._births = 0
        self._first: range | None = None
        self._latest: list[range] = []

    def end_step(self, *, had_interlude: bool) -> None:
        """An interlude is an evaluation, or the turn of an epoch."""
        births = range(self._births, virtual_gpu.births())
        self._births = births.stop
        # The first step's blocks include the model.
        if had_interlude and births.start:
            self._first = self._first or births
            self._latest = [*self._latest[-1:], births]

    def pile_up(self) -> bool:
        """After one interlude, whatever it left may be the first of many. The next one tells."""
        if self._first is None:
            return False
        card = busiest_card()
        interludes = (self._first, *self._latest)
        kept = min(sum(size for _, size in virtual_gpu.blocks(card, it.start, it.stop)) for it in interludes)
        return kept > _SHARE_THAT_MATTERS * torch.cuda.mem_get_info(card)[1]
