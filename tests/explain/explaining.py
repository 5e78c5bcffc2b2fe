"""What the tests of `dryfit explain` share."""

import json
import tempfile
from pathlib import Path

import pytest
from conftest import TESTS
from dryfit import _core

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
TRUTH = TESTS.parent.parent / "shared" / "truth"
needs_truth = pytest.mark.skipif(not TRUTH.is_dir(), reason="other people's files aren't in the repository")


def outcome(content):
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(content.encode() if isinstance(content, str) else content)
        return _core.explain(file.name)


def explain(content):
    return json.loads(outcome(content).json)


def causes(report):
    return [finding["cause"] for finding in report["findings"]]


def event(action, address, size, frames=()):
    return {"action": action, "addr": address, "size": size, "stream": 0, "frames": list(frames)}


def segment(address, size, *blocks):
    """Each block is an offset, a size and a requested size."""
    fields = [{"address": address + at, "size": held, "requested_size": asked} for at, held, asked in blocks]
    used = [{**block, "state": "active_allocated", "frames": []} for block in fields]
    return {"device": 0, "address": address, "total_size": size, "segment_pool_id": (0, 0), "blocks": used}


def small_snapshot(file="train.py"):
    """Its peak is 20 MiB and 1 KiB: a request of 19.5 MiB keeps the rest of its segment."""
    frames = [{"filename": file, "line": 7, "name": "<module>"}]
    small, large, request = 1 << 40, 1 << 41, 19 * MIB + 512 * KIB
    trace = [
        event("segment_alloc", small, 2 * MIB, frames),
        event("alloc", small, 513, frames),
        event("segment_alloc", large, 20 * MIB, frames),
        event("alloc", large, request, frames),
        event("free_requested", large, request, frames),
        event("free_completed", large, request, frames),
    ]
    segments = [segment(small, 2 * MIB, (0, KIB, 513)), segment(large, 20 * MIB)]
    return {"segments": segments, "device_traces": [trace]}
