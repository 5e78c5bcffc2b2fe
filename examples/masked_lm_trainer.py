"""RoBERTa-base at batch 64, with Trainer. One row of 512 tokens pads its whole batch past 24 GB.

dryfit run --gpu rtx3090 --all examples/masked_lm_trainer.py
"""

import torch
from dryfit.transformers import Trainer  # in place of transformers.Trainer
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoConfig, AutoModelForMaskedLM, TrainingArguments

PAD, MASK, VOCABULARY = 1, 4, 50_265


def mask_some(texts: list[Tensor]) -> dict[str, Tensor]:
    tokens = pad_sequence(texts, batch_first=True, padding_value=PAD)
    is_hidden = (torch.rand(tokens.shape) < 0.15) & (tokens != PAD)
    return {
        "input_ids": tokens.masked_fill(is_hidden, MASK),
        "attention_mask": (tokens != PAD).long(),
        "labels": tokens.masked_fill(~is_hidden, -100),
    }


def main() -> None:
    torch.manual_seed(0)
    lengths = [*torch.randint(20, 100, (639,)).tolist(), 512]
    texts = [torch.randint(MASK + 1, VOCABULARY, (length,)) for length in lengths]
    config = AutoConfig.for_model("roberta", vocab_size=VOCABULARY, max_position_embeddings=514)
    arguments = TrainingArguments(
        "masked-lm",
        per_device_train_batch_size=64,
        per_device_eval_batch_size=64,
        num_train_epochs=1,
        fp16=torch.cuda.is_available(),
        save_strategy="no",
    )
    model = AutoModelForMaskedLM.from_config(config)
    trainer = Trainer(
        model, arguments, data_collator=mask_some, train_dataset=texts, eval_dataset=texts[-64:]
    )
    trainer.train()
    print(trainer.evaluate())


if __name__ == "__main__":
    main()
