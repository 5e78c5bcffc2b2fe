"""An LSTM over batches of 32 documents. One has 150,000 words, and padding the rest to it would take 37 GiB.

dryfit run --gpu t4 --all examples/long_documents.py
"""

import dryfit
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_sequence

VOCABULARY, TOPICS = 30_000, 8


class Topics(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Sequential(nn.Embedding(VOCABULARY, 2048), nn.Linear(2048, 256))
        self.read = nn.LSTM(256, 512)
        self.score = nn.Linear(512, TOPICS)

    def forward(self, words: Tensor, lengths: Tensor) -> Tensor:
        _, (summary, _) = self.read(
            pack_padded_sequence(self.embed(words), lengths, True, enforce_sorted=False)
        )
        scores: Tensor = self.score(summary[0])
        return scores


def main() -> None:
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = Topics().to(device)
    optimizer = torch.optim.Adam(model.parameters())

    def loss_of(piece: tuple[Tensor, Tensor, Tensor]) -> Tensor:
        words, lengths, topics = piece
        return nn.functional.cross_entropy(model(words.to(device), lengths), topics.to(device))

    all_lengths = torch.randint(30, 500, (20, 32))
    all_lengths[12, 5] = 150_000
    for lengths in all_lengths:
        documents = [torch.randint(VOCABULARY, (length,)) for length in lengths.tolist()]
        batch = pad_sequence(documents, batch_first=True), lengths, torch.randint(TOPICS, (len(lengths),))
        dryfit.backward(loss_of, batch, model=model)  # in place of loss_of(batch).backward()
        optimizer.step()
        optimizer.zero_grad()


if __name__ == "__main__":
    main()
