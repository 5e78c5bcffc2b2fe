"""A small Llama on texts of 1 to 2,000 tokens. Each batch takes as many rows as 14 GiB can hold.

dryfit run --gpu t4 --all examples/batches_by_memory.py
"""

import dryfit
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader
from transformers import AutoConfig, AutoModelForCausalLM

PAD, VOCABULARY = 0, 32_000


def pad(texts: list[Tensor]) -> Tensor:
    return pad_sequence(texts, batch_first=True, padding_value=PAD)


def main() -> None:
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    lengths = (100 * torch.randn(3000).exp()).clamp(1, 2000).long()
    texts = [torch.randint(1, VOCABULARY, (length,)) for length in lengths.tolist()]
    sizes = {"hidden_size": 512, "intermediate_size": 1536, "num_hidden_layers": 4, "num_attention_heads": 8}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model("llama", vocab_size=VOCABULARY, **sizes))
    model.to(device)
    optimizer = torch.optim.AdamW(model.parameters())
    scaler = torch.GradScaler(device)

    def add_gradient(tokens: Tensor) -> None:
        tokens = tokens.to(device)
        with torch.autocast(device):
            loss = model(
                tokens, attention_mask=tokens != PAD, labels=tokens.masked_fill(tokens == PAD, -100)
            ).loss
        scaler.scale(loss).backward()

    cost = dryfit.measure(
        model, lambda rows, length: add_gradient(torch.ones(rows, length, dtype=torch.long))
    )
    sampler = dryfit.BatchSampler(lengths, cost=cost, memory="14GiB")
    loader: DataLoader[Tensor] = DataLoader(texts, batch_sampler=sampler, collate_fn=pad)  # type: ignore[arg-type]
    for epoch in range(2):
        sampler.set_epoch(epoch)
        for tokens in loader:
            add_gradient(tokens)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            print(f"epoch {epoch}: {len(tokens)} rows of {tokens.shape[1]}")


if __name__ == "__main__":
    main()
