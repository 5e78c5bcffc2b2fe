"""A Llama training step, written as a user would: `llama.py imports|lora|fsdp SIZE [FOLDER]`."""

import argparse
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM

# The width, the inner width, the layers and the heads of Llama 3.
SIZES = {"1B": (2048, 8192, 16, 32), "8B": (4096, 14336, 32, 32), "70B": (8192, 28672, 80, 64)}
VOCABULARY = 128_256


def configure(size: str) -> LlamaConfig:
    width, inner, layers, heads = SIZES[size]
    return LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=width,
        intermediate_size=inner,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=8,
        use_cache=False,
    )


def with_lora(size: str, folder: str | None) -> torch.nn.Module:
    if folder:
        model = LlamaForCausalLM.from_pretrained(folder, dtype=torch.float16)
    else:
        model = AutoModelForCausalLM.from_config(configure(size), dtype=torch.bfloat16)
    return get_peft_model(model, LoraConfig(r=16, target_modules=["q_proj", "v_proj"])).cuda()


def sharded(size: str) -> Any:
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    torch.distributed.init_process_group("nccl")
    model: Any = AutoModelForCausalLM.from_config(configure(size))
    model.gradient_checkpointing_enable()
    for part in (*model.model.layers, model):
        fully_shard(part, mp_policy=MixedPrecisionPolicy(param_dtype=torch.bfloat16))
    return model


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("job", choices=["imports", "lora", "fsdp"])
    parser.add_argument("size", choices=SIZES)
    parser.add_argument("folder", nargs="?")
    flags = parser.parse_args()
    if flags.job == "imports":
        return
    torch.manual_seed(0)
    model = with_lora(flags.size, flags.folder) if flags.job == "lora" else sharded(flags.size)
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad])
    ids = torch.randint(VOCABULARY, (1, 2048)).cuda()
    model.train()(input_ids=ids, labels=ids).loss.backward()
    optimizer.step()


if __name__ == "__main__":
    main()
