"""Times `dryfit explain` against `pickle.load` on large snapshots, and how it scales. See docs/speed.md."""

import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

STEPS, ROUNDS = 600, 5
# Freeing its objects would take longer than an exit should.
PEER = "import os, pickle, sys; snapshot = pickle.load(open(sys.argv[1], 'rb')); os._exit(0)"
DRYFIT = [sys.executable, "-m", "dryfit"]


def record(folder: Path) -> None:
    """Runs on the virtual GPU, so these are PyTorch's own files. Python's frames alone make the most events
    for their size, which is the hardest case."""
    import torch

    torch.cuda.memory._record_memory_history(stacks="python")
    layer = torch.nn.TransformerEncoderLayer(256, 4, batch_first=True)
    model = torch.nn.TransformerEncoder(layer, 12).cuda()
    optimizer = torch.optim.AdamW(model.parameters())
    for step in range(1, STEPS + 1):
        model(torch.empty(16, 100 + step % 200, 256, device="cuda")).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        if step in (STEPS // 10, STEPS):
            torch.cuda.memory._dump_snapshot(str(folder / f"{step}.pickle"))


def cost(command: list[str]) -> tuple[float, float]:
    """A whole process's CPU seconds, which other work on the machine disturbs least, and peak megabytes."""
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, command
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6


def median_costs(*commands: list[str]) -> list[list[float]]:
    """The commands take turns, so that a busy moment slows them all."""
    rounds = [[cost(command) for command in commands] for _ in range(ROUNDS)]
    by_command = zip(*rounds, strict=True)
    return [[statistics.median(each) for each in zip(*costs, strict=True)] for costs in by_command]


def compare(small: Path, big: Path) -> None:
    ours, peer, tenth, idle = median_costs(
        [*DRYFIT, "explain", str(big)],
        [sys.executable, "-c", PEER, str(big)],
        [*DRYFIT, "explain", str(small)],
        [*DRYFIT, "--version"],
    )
    print(f"snapshots of {big.stat().st_size / 1e6:.0f} MB and {small.stat().st_size / 1e6:.0f} MB")
    print(f"dryfit explain: {ours[0]:.2f} s, {ours[1]:.0f} MB")
    print(f"pickle.load: {peer[0]:.2f} s, {peer[1]:.0f} MB")
    print(f"{peer[0] / ours[0]:.1f} times faster, in {ours[1] / peer[1]:.0%} of the memory")
    # With the interpreter's start left in, any reader would seem to scale well.
    seconds, memory = ((ours[kind] - idle[kind]) / (tenth[kind] - idle[kind]) for kind in (0, 1))
    print(f"ten times the events, less start-up: {seconds:.1f} times the time, {memory:.1f} times the memory")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        rehearsal = [*DRYFIT, "run", "--gpu", "a100-40gb", "--all", "--unprotected", __file__, folder]
        subprocess.run(rehearsal, check=True, stdout=subprocess.DEVNULL)
        compare(*(Path(folder, f"{steps}.pickle") for steps in (STEPS // 10, STEPS)))


if __name__ == "__main__":
    record(Path(sys.argv[1])) if os.environ.get("DRYFIT") else main()
