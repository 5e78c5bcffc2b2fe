"""Rehearses each of jobs.py's jobs, and rewrites docs/compatibility.md. `table.py NAME...` only prints."""

import sys
from importlib.metadata import version
from pathlib import Path

import dryfit
import jobs

PAGE = Path(__file__).parents[2] / "docs" / "compatibility.md"
# Every Transformers job gets it.
UNIVERSAL_CAVEAT = "Hub kernels"

HEAD = """\
# Compatibility

`scripts/compatibility` writes this page. It rehearses a small job for each library on an a100-40gb, with
torch {torch}. **Tested** means that the job ran to its end with no caveat, **approximate** that it had the
caveats shown, and **unsupported** that it got no verdict. No peak here was compared with a real card's, as
[these were](accuracy.md). [Limits](limits.md#platforms) lists the other versions of torch. Trainer,
Lightning, [DDP and FSDP2](gpus.md) and [notebooks](run.md#notebooks) are in the ordinary tests.

| Library | Job | Status | Peak | Notes |
|---|---|---|--:|---|
"""


def row(name: str) -> str:
    packages, _, title = str(jobs.JOBS[name].__doc__).partition(": ")
    report = dryfit.rehearse([jobs.__file__, name], gpu="a100-40gb", all=True)
    notes = [report.reason] if report.reason else report.caveats
    gists = [note.partition(". ")[0].partition(" at ")[0] for note in notes if UNIVERSAL_CAVEAT not in note]
    status = "unsupported" if not report else "approximate" if gists else "tested"
    libraries = ", ".join(f"{package} {version(package)}" for package in packages.split())
    peak = f"{report.peak_allocated_bytes >> 20:,} MiB" if report else ""
    remarks = " ".join(gist.removesuffix(".") + "." for gist in gists)
    return f"| {libraries} | {title} | {status} | {peak} | {remarks} |\n"


if __name__ == "__main__":
    rows = []
    for name in sys.argv[1:] or jobs.JOBS:
        rows.append(row(name))
        print(rows[-1], end="", flush=True)
    if not sys.argv[1:]:
        PAGE.write_text(HEAD.format(torch=version("torch")) + "".join(rows))
