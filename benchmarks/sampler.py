"""Times an epoch's plan against transformers' LengthGroupedSampler, and how it scales. See docs/speed.md."""

import multiprocessing
import os
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import dryfit
import numpy as np

ROWS, MAX_TOKENS, ROUNDS = 1_000_000, 16_384, 7

Plan = Callable[[list[int]], list[list[int]]]


def skewed(rows: int) -> list[int]:
    lengths: list[int] = np.random.default_rng(0).lognormal(5, 0.8, rows).clip(1, 8192).astype(int).tolist()
    return lengths


def ours(lengths: list[int]) -> list[list[int]]:
    return list(dryfit.BatchSampler(lengths, MAX_TOKENS))


def peer(size: int) -> Plan:
    from torch.utils.data import BatchSampler
    from transformers.trainer_pt_utils import LengthGroupedSampler

    return lambda lengths: list(BatchSampler(LengthGroupedSampler(size, lengths=lengths), size, False))


def consume(lengths: list[int]) -> None:
    """As a DataLoader does, which keeps no batch."""
    for _ in dryfit.BatchSampler(lengths, MAX_TOKENS):
        pass


def median_seconds(*runs: Callable[[], object]) -> list[float]:
    """The runs take turns, so that a busy moment slows them all."""

    def seconds(run: Callable[[], object]) -> float:
        start = time.perf_counter()
        run()
        return time.perf_counter() - start

    rounds = [[seconds(run) for run in runs] for _ in range(ROUNDS)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def describe(batches: list[list[int]], lengths: list[int]) -> str:
    padded = [len(batch) * max(lengths[row] for row in batch) for batch in batches]
    return (
        f"{1 - sum(lengths) / sum(padded):.2%} padding, {len(batches)} batches of up to {max(padded)} tokens"
    )


def resident(field: str) -> int:
    return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0]) * 1024


def added_ram(rows: int) -> int:
    lengths = skewed(rows)
    # This resets the peak.
    Path("/proc/self/clear_refs").write_text("5")
    before = resident("VmRSS")
    consume(lengths)
    return resident("VmHWM") - before


def main() -> None:
    lengths = skewed(ROWS)
    batches = ours(lengths)
    theirs = peer(round(ROWS / len(batches)))
    our_time, their_time = median_seconds(lambda: ours(lengths), lambda: theirs(lengths))
    print(f"dryfit: {our_time:.3f} s, {describe(batches, lengths)}")
    print(f"LengthGroupedSampler: {their_time:.3f} s, {describe(theirs(lengths), lengths)}")
    print(f"{their_time / our_time:.1f} times faster")

    more = skewed(10 * ROWS)
    small, big = median_seconds(lambda: consume(lengths), lambda: consume(more))
    print(f"ten times the rows: {small:.3f} s to {big:.3f} s, {big / small:.1f} times")
    # Each in a new process, whose malloc gives freed blocks back. Reusing them would hide what is added.
    os.environ["MALLOC_MMAP_THRESHOLD_"] = str(64 << 10)
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        small, big = (pool.apply(added_ram, (rows,)) / 1e6 for rows in (ROWS, 10 * ROWS))
    print(f"ten times the rows: {small:.0f} MB to {big:.0f} MB, {big / small:.1f} times")


if __name__ == "__main__":
    main()
