"""Ranks skip the same steps: each one only if all of them would."""

from torch import distributed

from dryfit.rehearsal import virtual_gpu
from dryfit.rehearsal.hooks import cluster
from dryfit.rehearsal.lookahead.course import Course, Hop, Route


def has_other_ranks() -> bool:
    is_joined = distributed.is_available() and distributed.is_initialized()
    return is_joined and distributed.get_world_size() > 1 and cluster.WORLD_SIZE is None


class Ballot:
    """After each step the ranks vote on how far to hop, until they agree on 0."""

    def __init__(self) -> None:
        self._is_open = False

    def open(self) -> None:
        self._is_open = has_other_ranks()

    def _least(self, turns: int) -> int:
        agreed = virtual_gpu.least(distributed.get_rank(), distributed.get_world_size(), turns)
        self._is_open = agreed > 0
        return agreed

    def governing(self, route: Route) -> Route:
        def agreed(course: Course, skipped: int) -> Hop:
            hop = route(course, skipped)
            return Hop(self._least(int(hop.turns)), hop.is_unread)

        return agreed if self._is_open else route

    def close(self) -> None:
        """A rank that had no skip in mind votes too."""
        if self._is_open:
            self._least(0)
