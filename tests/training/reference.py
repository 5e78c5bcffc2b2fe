"""Small real models, padded batches, and one whole batch in plain PyTorch to compare with."""

import copy

import torch
import transformers as hf
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

TOLERANCE = 1e-5
VOCAB = 97

_BERT = {
    "vocab_size": VOCAB,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 48,
    "pad_token_id": 0,
}
_NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
CONFIGS = {
    "bert": (hf.BertConfig, {**_BERT, **_NO_DROPOUT}),
    "roberta": (hf.RobertaConfig, {**_BERT, **_NO_DROPOUT}),
    "llama": (hf.LlamaConfig, _BERT),
    "mixtral": (hf.MixtralConfig, {**_BERT, "num_key_value_heads": 2, "num_local_experts": 4}),
    "vit": (hf.ViTConfig, {**_BERT, "image_size": 16, "patch_size": 4}),
    "gpt2": (
        hf.GPT2Config,
        {
            **_BERT,
            "bos_token_id": 1,
            "eos_token_id": 1,
            "resid_pdrop": 0.0,
            "embd_pdrop": 0.0,
            "attn_pdrop": 0.0,
        },
    ),
    "t5": (
        hf.T5Config,
        {"vocab_size": VOCAB, "d_model": 32, "d_kv": 16, "d_ff": 48, "num_layers": 2, "num_heads": 2}
        | {"dropout_rate": 0.0, "decoder_start_token_id": 0},
    ),
}


def pretrained(name, head=hf.AutoModel, **options):
    torch.manual_seed(0)
    kind, defaults = CONFIGS[name]
    return head.from_config(kind(**{**defaults, **options})).train()


def text(rows=11, width=24, side="right", seed=0):
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.randint(2, width + 1, (rows,), generator=generator)
    lengths[rows // 2] = width
    mask = (torch.arange(width) < lengths[:, None]).long()
    mask = mask if side == "right" else mask.flip(1)
    return {
        "input_ids": torch.randint(3, VOCAB, (rows, width), generator=generator) * mask,
        "attention_mask": mask,
    }


def labelled(task, rows=11, width=24, side="right", seed=0):
    batch = text(rows, width, side, seed)
    generator = torch.Generator().manual_seed(seed + 1)
    ids, is_padding = batch["input_ids"], batch["attention_mask"] == 0
    if task == "classification":
        return {**batch, "labels": torch.randint(2, (rows,), generator=generator)}
    if task == "seq2seq":
        target = text(rows, 9, seed=seed + 2)
        return {**batch, "labels": target["input_ids"].masked_fill(target["attention_mask"] == 0, -100)}
    labels = ids.masked_fill(is_padding, -100)
    if task == "masked":
        labels[torch.rand(ids.shape, generator=generator) < 0.7] = -100
        labels[::3] = -100
    return {**batch, "labels": labels}


def own_loss(model):
    return lambda batch: model(**batch).loss


class Documents(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.words, self.lstm = nn.Embedding(VOCAB, 8), nn.LSTM(8, 12, 2, batch_first=True)
        self.decide = nn.Linear(12, 3)

    def forward(self, words, lengths):
        packed = pack_padded_sequence(self.words(words), lengths, batch_first=True, enforce_sorted=False)
        return self.decide(self.lstm(packed)[1][0][-1])


def mlp(*middle, width=6):
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Linear(width, 16), *middle, nn.Tanh(), nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 4)
    )


def points(rows=10, width=6, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(rows, width, generator=generator), torch.randint(4, (rows,), generator=generator)


def cross_entropy(model):
    return lambda batch: nn.functional.cross_entropy(model(*batch[:-1]), batch[-1])


def mean_pool(states, mask):
    return (states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


def contrastive(first, second):
    scores = nn.functional.normalize(first, dim=1) @ nn.functional.normalize(second, dim=1).T
    return nn.functional.cross_entropy(scores * 10, torch.arange(len(first)))


def twin(model):
    return copy.deepcopy(model)


def error(got, expected):
    got, expected = (
        torch.cat([tensor.detach().flatten().double() for tensor in side]) for side in (got, expected)
    )
    assert expected.norm() > 0
    return float((got - expected).norm() / expected.norm())


def gradient_error(model, whole):
    assert [p.grad is None for p in model.parameters()] == [p.grad is None for p in whole.parameters()]
    return error(
        *([p.grad.to_dense() for p in side.parameters() if p.grad is not None] for side in (model, whole))
    )


def shapes_seen(module):
    """The shapes of the module's first input, in each forward that records a graph."""
    shapes = []

    def note(_, args):
        if torch.is_grad_enabled():
            shapes.append(tuple(args[0].shape))

    module.register_forward_pre_hook(note)
    return shapes
