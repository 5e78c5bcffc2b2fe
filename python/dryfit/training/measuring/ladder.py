"""Chooses the shapes to probe: lengths that double, and at each, more rows until their slope is plain."""

import math
import traceback
from typing import NamedTuple

from dryfit.errors import Error, UsageError
from dryfit.training.measuring.probe import Probe
from dryfit.training.memory.failures import OutOfMemory

_FIRST_RUNG = 8
# A model that has refused every length up to this one has some other fault.
_LAST_FIRST_RUNG = 1024
_MAX_ROWS = 1 << 20
_SHARE_OF_ROOM = 0.3
# The longest row that a model takes is found to one part in this many.
_LIMIT_PARTS = 32


class Effort(NamedTuple):
    """How big probes get. A step's constant can hide a steeper peak, by as much as its share of the probe."""

    least_bytes: int
    # Times what the very smallest probe took.
    over_smallest: int
    # Unless the user asks for more.
    longest: int


ON_GPU = Effort(512 << 20, 32, (1 << 15) + 1)
# Here big probes take minutes.
ON_CPU = Effort(2 << 20, 6, (1 << 11) + 1)


class Ladder:
    """`room` is the free memory."""

    def __init__(self, probe: Probe, room: int, effort: Effort) -> None:
        self._probe, self._room, self._effort = probe, room, effort
        self._goal = 0
        self._too_long = math.inf
        self._error: Exception | None = None
        # Rows, length and bytes.
        self.readings: list[tuple[int, int, int]] = []

    def climb(self, longest: int, *, is_required: bool) -> None:
        """Unless `longest` is required, it stops where the model refuses or a row takes much of the room."""
        rung, reached = _FIRST_RUNG, 0
        while not reached or reached < longest - 1:
            if reached and not is_required and self._row_bytes() * 4 > self._room:
                return
            # Just past a round length costs most, since kernels and models pad to the next. But some models
            # end just short of it, and some take only round lengths.
            top = min(rung + 1, (longest - 1) | 1)
            near = (n for n in (top, top - 2, top - 1, top + 1) if reached < n <= longest)
            if length := next(filter(self._admits, near), None):
                if not self._measure(length):
                    break
                reached = length
            elif reached and not (is_required and self._error):
                self._measure_limit(reached, top)
                return
            elif reached or not self._error or rung >= min(longest, _LAST_FIRST_RUNG):
                break
            rung *= 2
        if self._error and (is_required or not reached):
            raise UsageError(
                f"`step(rows, length)` failed near length {top}: {self._error!r}. It must make a batch of "
                "that shape, and run forward and backward on it. `max_length=` limits the lengths."
            ) from self._error
        if not self.readings:
            raise OutOfMemory(
                f"One row of length {top} doesn't fit beside the weights and gradients, so no batch can."
            )

    def _row_bytes(self) -> int:
        rows, _, taken = self.readings[-1] if self.readings else (1, 0, 0)
        return taken // rows

    def _admits(self, length: int) -> bool:
        self._error = None
        if length >= self._too_long:
            return False
        try:
            # BatchNorm needs two rows.
            has_room = self._row_bytes() * 8 < self._room
            if (has_room and self._probe.admits(2, length)) or self._probe.admits(1, length):
                return True
            self._too_long = length - 2
        except Error:
            raise
        except Exception as error:
            # Its frames hold the step's tensors.
            traceback.clear_frames(error.__traceback__)
            self._error = error
        return False

    def _measure_limit(self, reached: int, refused: int) -> None:
        admitted = reached
        while refused - admitted > max(2, admitted // _LIMIT_PARTS):
            middle = (admitted + refused) // 2 | 1
            admitted, refused = (middle, refused) if self._admits(middle) else (admitted, middle)
        if admitted > reached:
            self._measure(admitted)

    def _measure(self, length: int) -> bool:
        # A third of the goal, if a row now takes twice as much.
        rows = max(2, self._goal // (6 * self._row_bytes())) if self._row_bytes() else 2
        seen = [(1, taken)] if (taken := self._lone_row(length)) else []
        while not self._is_enough(seen) and self._expected(seen, rows) <= 0.9 * self._room:
            if rows > _MAX_ROWS:
                raise UsageError(
                    f"`step(rows, length)` takes hardly more memory for {seen[-1][0]} rows than for "
                    f"{seen[0][0]}. It must make a batch of that many rows, on the model's device."
                )
            if (taken := self._probe.peak(rows, length)) is None:
                break
            seen.append((rows, taken))
            short = self._goal_after(seen) / max(taken, 1)
            rows = math.ceil(rows * (4 if short > 8 else min(max(1.1 * short, 1.25), 2)))
        self._goal = self._goal_after(seen)
        self.readings += [(rows, length, taken) for rows, taken in seen]
        return bool(seen)

    def _lone_row(self, length: int) -> int | None:
        try:
            return self._probe.peak(1, length)
        except Error:
            raise
        except Exception:
            return None

    def _goal_after(self, seen: list[tuple[int, int]]) -> int:
        if self.readings or not seen:
            return self._goal
        smallest = seen[0][1]
        wanted = max(self._effort.least_bytes, self._effort.over_smallest * smallest)
        return max(min(wanted, int(self._room * _SHARE_OF_ROOM)), 3 * smallest)

    def _is_enough(self, seen: list[tuple[int, int]]) -> bool:
        """The slope comes from the last two readings, so both must be big."""
        return len(seen) > 1 and seen[-1][1] >= self._goal_after(seen) and seen[-1][0] <= 2 * seen[-2][0]

    def _expected(self, seen: list[tuple[int, int]], rows: int) -> float:
        if len(seen) < 2:
            # With one reading, only the shorter length tells the constant from the slope.
            return rows * min(seen[0][1], 2 * self._row_bytes()) if seen else 0
        (fewer, less), (more, taken) = seen[-2:]
        return taken + (taken - less) * (rows - more) / (more - fewer)
