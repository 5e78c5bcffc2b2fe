"""One contrastive loss over 128 scans of 80 slices. A scan's activations take 6 GiB, so 16 GB holds two.

dryfit run --gpu t4 --steps 2 examples/contrastive_scans.py
dryfit run --gpu t4 --gpus 4 --steps 2 -- torchrun --nproc-per-node 4 examples/contrastive_scans.py
"""

import argparse
import os

import dryfit
import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModel

SLICES, SIDE = 80, 224


class Volume(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.per_slice = AutoModel.from_config(AutoConfig.for_model("beit", num_channels=1))

    def forward(self, scans: Tensor) -> Tensor:
        slices = nn.functional.interpolate(scans, SIDE).view(-1, 1, SIDE, SIDE)
        vectors: Tensor = self.per_slice(slices).pooler_output
        return nn.functional.normalize(vectors.view(len(scans), SLICES, -1).mean(1))


def main() -> None:
    torch.manual_seed(0)
    parser = argparse.ArgumentParser()
    parser.add_argument("--scans", type=int, default=128)
    parser.add_argument("--one-by-one", action="store_true", help="call the encoder once for each scan")
    options = parser.parse_args()

    torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    encoder: nn.Module = dryfit.chunk(Volume().cuda())  # the added line
    if "RANK" in os.environ:
        torch.distributed.init_process_group("nccl")
        encoder = nn.parallel.DistributedDataParallel(encoder)
    optimizer = torch.optim.AdamW(encoder.parameters(), lr=1e-4)
    scaler = torch.amp.GradScaler()
    for _ in range(100):
        # Scans 2n and 2n + 1 are of one patient.
        scans = torch.rand(options.scans, SLICES, 96, 96, device="cuda")
        with torch.autocast("cuda"):
            vectors = (
                torch.cat([encoder(scan) for scan in scans.split(1)])
                if options.one_by_one
                else encoder(scans)
            )
            scores = 20 * vectors[0::2] @ vectors[1::2].T
            loss = nn.functional.cross_entropy(scores, torch.arange(len(scores), device="cuda"))
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()


if __name__ == "__main__":
    main()
