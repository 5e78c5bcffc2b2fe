"""Rotary embeddings that, past some length, choose all rows' frequencies by the batch's width."""

import math

from dryfit.training.batches import tree
from dryfit.training.batches.batch import Batch
from dryfit.training.batches.padding import is_integer
from dryfit.training.model import Model


def widest_to_trim(model: Model) -> float:
    return min(_limit(model, "dynamic"), _limit(model, "longrope"))


def obstacle(model: Model, batch: Batch) -> str | None:
    """The dynamic kind remembers its widest input, so a piece could not be run again."""
    limit = _limit(model, "dynamic")
    texts = (
        t for n, (path, t) in enumerate(batch.tensors.items()) if not n or "input_ids" in tree.name(path)
    )
    if any(text.ndim == 2 and is_integer(text) and text.shape[1] > limit for text in texts):
        return (
            f"past {limit} tokens, dynamic RoPE changes the model's frequencies as it runs. Shorten the "
            'rows, or choose a fixed `rope_type`, such as "linear" or "yarn".'
        )
    return None


def _limit(model: Model, kind: str) -> float:
    if not model.pretrained:
        return math.inf
    config = model.pretrained[0].config.get_text_config()
    rope = getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None)
    if not isinstance(rope, dict) or rope.get("rope_type", rope.get("type")) != kind:
        return math.inf
    name = "original_max_position_embeddings"
    original = rope.get(name) or getattr(config, name, None) if kind == "longrope" else None
    return int(original or config.max_position_embeddings)
