"""GPT-2 at batch 32 x 1,024, with Accelerate. During step 3, something else takes 8 GiB of the card.

dryfit run --gpu t4 --all examples/shared_card_accelerate.py
"""

import dryfit.accelerate
import torch
from accelerate import Accelerator
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM


def main() -> None:
    torch.manual_seed(0)
    accelerator = Accelerator(mixed_precision="fp16" if torch.cuda.is_available() else "no")
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model("gpt2"))
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
    taken: list[Tensor] = []
    pieces: list[int] = []

    def loss_of(tokens: Tensor) -> Tensor:
        if step == 3 and pieces and not taken:
            taken.append(torch.empty(8 << 30, dtype=torch.uint8, device=accelerator.device))
        loss: Tensor = model(tokens, labels=tokens).loss
        pieces.append(len(tokens))
        return loss

    for step in range(1, 5):
        batch = torch.randint(50_000, (32, 1024), device=accelerator.device)
        # In place of accelerator.backward(loss_of(batch)).
        dryfit.accelerate.backward(accelerator, loss_of, batch, model=model)
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step}: pieces of {pieces} rows")
        pieces.clear()


if __name__ == "__main__":
    main()
