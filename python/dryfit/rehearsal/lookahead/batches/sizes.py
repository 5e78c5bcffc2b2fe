"""Tells the trace each batch's sizes, skipped ones too, for the page's chart of the epoch."""

from dryfit.rehearsal import virtual_gpu
from dryfit.rehearsal.lookahead.batches.shapes import Axis, Shape, is_length, name_of

_MAX_AXES = 16
_MAX_WAITING = 256


class Sizes:
    """Those of one pass. While batches are being skipped, they are sent many at a time."""

    def __init__(self) -> None:
        self._axes: list[Axis] = []
        self._latest: Shape | None = None
        self._waiting: list[tuple[int, Shape]] = []

    def add(self, position: int, shape: Shape) -> None:
        # A batch that was passed over unread repeats the very shape of another.
        if shape and shape is not self._latest:
            self._latest = shape
            self._waiting.append((position, shape))

    def send(self, feed: int, *, trains: bool, may_wait: bool) -> None:
        if len(self._waiting) < (_MAX_WAITING if may_wait else 1):
            return
        new_axes = [] if self._axes else list(filter(is_length, self._waiting[0][1]))[:_MAX_AXES]
        self._axes += new_axes
        batches = [(position, list(map(shape.get, self._axes))) for position, shape in self._waiting]
        self._waiting.clear()
        names = list(map(name_of, new_axes))
        virtual_gpu.record("batch_sizes", {"feed": feed, "trains": trains, "axes": names, "batches": batches})
