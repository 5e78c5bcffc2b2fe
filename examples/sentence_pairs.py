"""all-MiniLM-L6-v2 with 8,192 in-batch negatives, with sentence-transformers. It downloads the model.

dryfit run --gpu t4 --steps 2 examples/sentence_pairs.py
"""

import argparse
import random

import dryfit.sentence_transformers
from datasets import Dataset
from sentence_transformers import (
    SentenceTransformer,
    SentenceTransformerTrainer,
    SentenceTransformerTrainingArguments,
)
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

WORDS = ["glue", "clamp", "plane", "oak", "joint", "saw", "bench", "grain"]


def sentences(count: int, longest: int) -> list[str]:
    return [" ".join(random.choices(WORDS, k=random.randint(3, longest))) for _ in range(count)]


def main() -> None:
    random.seed(0)
    parser = argparse.ArgumentParser()
    parser.add_argument("--batch-size", type=int, default=8192)
    size = parser.parse_args().batch_size

    model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2")
    dryfit.sentence_transformers.chunk(model)  # the added line
    pairs = Dataset.from_dict({"question": sentences(3 * size, 20), "answer": sentences(3 * size, 120)})
    arguments = SentenceTransformerTrainingArguments(
        "sentence-pairs", per_device_train_batch_size=size, num_train_epochs=1, save_strategy="no"
    )
    SentenceTransformerTrainer(model, arguments, pairs, loss=MultipleNegativesRankingLoss(model)).train()


if __name__ == "__main__":
    main()
