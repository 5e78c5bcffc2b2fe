"""Rehearses Llama training steps beside the script's imports alone, and measures CPU time and RAM."""

import json
import os
import resource
import statistics
import struct
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from speed import tree_ram

ROUNDS = 3
# A fault could otherwise fill a 70B model, and take the machine down.
MAX_RAM = float(os.environ.get("MAX_RAM_GB", 6)) * 1e9
SCRIPT = [sys.executable, str(Path(__file__).with_name("llama.py"))]
DRYFIT = [sys.executable, "-m", "dryfit", "run", "--gpu", "a100-80gb"]
SHARD_BYTES = 5e9


class Run(NamedTuple):
    cpu_seconds: float
    ram_bytes: int


def cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def measure(command: list[str]) -> Run:
    start, ram = cpu_seconds(), 0
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None:
            if (ram := max(ram, tree_ram(process.pid))) > MAX_RAM:
                process.terminate()
            time.sleep(0.1)
    if process.returncode:
        sys.exit(f"This ended with status {process.returncode} at {ram / 1e9:.1f} GB: {' '.join(command)}")
    return Run(cpu_seconds() - start, ram)


def write_checkpoint(folder: Path) -> None:
    """An 8B model's 16 GB of shards, as sparse files. Reading them would cost RAM as real ones do."""
    import llama
    import torch
    from transformers import LlamaForCausalLM

    config = llama.configure("8B")
    config.save_pretrained(folder)
    with torch.device("meta"):
        weights = LlamaForCausalLM(config).bfloat16().state_dict()
    headers: list[dict[str, object]] = []
    sizes: list[int] = []
    files = {}
    for name, weight in weights.items():
        if not sizes or sizes[-1] + weight.nbytes > SHARD_BYTES:
            headers.append({"__metadata__": {"format": "pt"}})
            sizes.append(0)
        span = [sizes[-1], sizes[-1] + weight.nbytes]
        headers[-1][name] = {"dtype": "BF16", "shape": weight.shape, "data_offsets": span}
        files[name], sizes[-1] = f"model-{len(sizes)}.safetensors", span[1]
    for number, (header, size) in enumerate(zip(headers, sizes, strict=True), 1):
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)
        with open(folder / f"model-{number}.safetensors", "wb") as file:
            file.write(struct.pack("<Q", len(text)) + text)
            file.truncate(file.tell() + size)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))


def main() -> None:
    # Idle threads spin, which would count as CPU time.
    os.environ["OMP_NUM_THREADS"] = "1"
    with tempfile.TemporaryDirectory() as folder:
        write_checkpoint(Path(folder))
        commands = {
            "imports alone": [*SCRIPT, "imports", "8B"],
            "8B LoRA, from its config": [*DRYFIT, "--", *SCRIPT, "lora", "8B"],
            "8B LoRA, from a checkpoint": [*DRYFIT, "--", *SCRIPT, "lora", "8B", folder],
            "70B FSDP2, one rank of 64": [*DRYFIT, "--world-size", "64", "--", *SCRIPT, "fsdp", "70B"],
        }
        rounds = [[measure(command) for command in commands.values()] for _ in range(ROUNDS)]
    for place, name in enumerate(commands):
        seconds = statistics.median(runs[place].cpu_seconds for runs in rounds)
        ratios = sorted(runs[place].cpu_seconds / runs[0].cpu_seconds for runs in rounds)
        ram = max(runs[place].ram_bytes for runs in rounds) / 1e9
        times = f"{statistics.median(ratios):.2f} times the imports ({ratios[0]:.2f} to {ratios[-1]:.2f})"
        print(f"{name}: {seconds:.1f} s of CPU, {times}, {ram:.2f} GB")


if __name__ == "__main__":
    main()
