"""Triplets through a T5-base encoder, with Lightning. Each takes 1.5 GiB, so 40 GB holds about 24.

dryfit run --gpu a100-40gb --steps 2 examples/triplets_lightning.py --batch-size 1024
"""

import argparse

import lightning
import torch
from dryfit.lightning import LightningModule  # in place of lightning.LightningModule
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset
from transformers import AutoConfig, AutoModelForTextEncoding

TOKENS = 512


class Retriever(LightningModule):
    def __init__(self) -> None:
        super().__init__()
        sizes = {"d_model": 768, "d_ff": 3072, "num_layers": 12, "num_heads": 12}
        config = AutoConfig.for_model("t5", attn_implementation="eager", **sizes)
        self.encoder = AutoModelForTextEncoding.from_config(config)

    def training_step(self, batch: list[Tensor]) -> Tensor:
        query, match, other = (self.encoder(tokens).last_hidden_state[:, 0] for tokens in batch)
        loss = nn.functional.triplet_margin_loss(query, match, other)
        self.log("loss", loss)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=1e-4)


def main() -> None:
    torch.manual_seed(0)
    parser = argparse.ArgumentParser()
    parser.add_argument("--batch-size", type=int, default=256)
    triplets = TensorDataset(*torch.randint(32_000, (3, 8192, TOKENS)))
    trainer = lightning.Trainer(max_epochs=1, precision="16-mixed", gradient_clip_val=1.0)
    trainer.fit(Retriever(), DataLoader(triplets, parser.parse_args().batch_size))


if __name__ == "__main__":
    main()
