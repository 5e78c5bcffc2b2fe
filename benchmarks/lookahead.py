"""Times look-ahead on a job with a long row at step 9,013, against its imports and DataLoader alone.

With the argument `train` or `read`, this file is that job or its peer.
"""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

ROUNDS = 3
MODEL = "FacebookAI/roberta-base"
ROWS, LONG_ROW, BATCH = 640_000, 576_800, 64


def job(mode: str) -> None:
    import torch
    import transformers
    from transformers import AutoModelForMaskedLM, AutoTokenizer, Trainer, TrainingArguments

    class Texts(torch.utils.data.Dataset[torch.Tensor]):
        def __len__(self) -> int:
            return ROWS

        def __getitem__(self, index: int) -> torch.Tensor:
            return tokens[: 512 if index == LONG_ROW else lengths[index]]

    torch.manual_seed(0)
    tokens, lengths = torch.randint(5, 50_000, (512,)), torch.randint(16, 97, (ROWS,)).tolist()
    collate: Any = transformers.DataCollatorForLanguageModeling(AutoTokenizer.from_pretrained(MODEL))
    if mode == "read":
        batches = torch.utils.data.DataLoader(Texts(), BATCH, collate_fn=collate)
        next(batch for batch in batches if batch["input_ids"].shape[1] == 512)
        return
    arguments = TrainingArguments(
        "checkpoints",
        per_device_train_batch_size=BATCH,
        train_sampling_strategy="sequential",
        fp16=True,
        save_steps=2000,
        report_to=[],
    )
    Trainer(AutoModelForMaskedLM.from_pretrained(MODEL), arguments, collate, Texts()).train()


def read() -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, __file__, "read"], check=True, capture_output=True)
    return time.perf_counter() - start


def rehearse(report: Path) -> tuple[float, float]:
    """The seconds until the failing step is named, and until the report."""
    command = [
        sys.executable,
        "-m",
        "dryfit",
        "run",
        "--gpu",
        "rtx3090",
        "--json",
        str(report),
        __file__,
        "train",
    ]
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as process:
        named = [time.perf_counter() for line in process.stderr or () if "dryfit: out of memory" in line]
    return named[0] - start, time.perf_counter() - start


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "report.json")
        rounds = [(read(), *rehearse(path)) for _ in range(ROUNDS)]
        report = json.loads(path.read_text())
    peer, named, whole = map(statistics.median, zip(*rounds, strict=True))
    samples, steps_run = report["findings"][0]["samples"], report["coverage"]["steps_run"]
    print(f"step {report['oom']['step']}, samples {samples}, {steps_run} steps run")
    print(f"imports and DataLoader alone: {peer:.1f} s")
    print(f"until the step is named: {named:.1f} s, {named / peer:.2f} times as long")
    print(f"with the second run: {whole:.1f} s, {whole / peer:.2f} times as long")


if __name__ == "__main__":
    job(sys.argv[1]) if sys.argv[1:] else main()
