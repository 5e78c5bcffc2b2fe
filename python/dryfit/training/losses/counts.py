"""Finds the tensor in the batch whose items a loss is a mean over."""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from dryfit.training.batches import tree
from dryfit.training.batches.batch import Batch
from dryfit.training.batches.padding import IGNORED_LABEL, is_integer, is_labels
from dryfit.training.losses.terms import Term, label_weights
from dryfit.training.model import Model


@dataclass
class Piece:
    rows: list[int]
    take: Callable[[], Any]

    @functools.cached_property
    def tensors(self) -> dict[tree.Path, Tensor]:
        """Taken afresh, since the loss may have edited its own."""
        with torch.no_grad():
            return tree.tensors(self.take())


def items_by_term(
    term: Term, batch: Batch, piece: Piece, model: Model, padding_counts: bool
) -> list[float] | None:
    """Each row's number of items, from the labels or the mask that add up to this piece's count."""
    if not term.is_selective:
        return None
    labels, masks, others = [], [], []
    for path, tensor in batch.tensors.items():
        if is_integer(tensor) and (is_labels(path, tensor) or _holds(tensor, term)):
            labels.append(path)
        elif tensor.ndim >= 2 and _is_binary(tensor):
            masks.append(path)
        elif is_integer(tensor) and term.target is not None:
            others.append(path)
    # A piece with no padding can't tell its token ids from its mask.
    for path in labels + (others + masks if padding_counts else masks + others):
        tensor, part = batch.tensors[path], piece.tensors[path]
        ignored, class_weights = (0, None) if path in masks else (term.ignored, term.class_weights)
        for start in _starts(term, part, ignored, model):
            kept = _from(part, start)
            if path not in masks and term.target is not None and not _is_target(kept, term):
                continue
            items = _per_row(label_weights(_from(tensor, start), ignored, class_weights))
            if math.isclose(sum(items[row] for row in piece.rows), term.count, rel_tol=1e-5):
                return items
    return None


def items_by_convention(batch: Batch, model: Model) -> list[float] | None:
    """Each row's number of labels, as a Hugging Face model counts them."""
    named = {tree.name(path): tensor for path, tensor in batch.tensors.items()}
    unnamed = (t for path, t in batch.tensors.items() if t.ndim >= 2 and is_labels(path, t))
    labels = named.get("shift_labels", named.get("labels", next(unnamed, None)))
    if not model.pretrained or labels is None or not is_integer(labels):
        return None
    start = int(model.is_causal and "shift_labels" not in named and labels.ndim == 2)
    return _per_row(_from(labels, start) != IGNORED_LABEL)


def _starts(term: Term, part: Tensor, ignored: int, model: Model) -> Iterator[int]:
    """The first column that counts, likeliest first: 1 where each token is predicted from the one before."""
    if part.ndim != 2:
        yield 0
        return
    is_shifted = model.is_causal
    if term.target is not None and term.target.numel() == part.numel():
        is_shifted = not torch.equal(
            (term.target != term.ignored).view(-1).cpu(), (part != ignored).view(-1).cpu()
        )
    elif term.target is not None:
        is_shifted |= term.target.numel() == part[:, 1:].numel()
    yield from (1, 0) if is_shifted else (0, 1)


def _is_target(labels: Tensor, term: Term) -> bool:
    """In any order, since a loss may transpose them."""
    assert term.target is not None
    ours, theirs = (tensor.cpu().long().flatten() for tensor in (labels, term.target))
    return torch.equal(ours[ours != term.ignored].sort().values, theirs[theirs != term.ignored].sort().values)


def _holds(tensor: Tensor, term: Term) -> bool:
    """Whether it has the index that this cross-entropy ignores, or is its whole target."""
    if term.target is None:
        return False
    return tensor.ndim == 1 or (not _is_binary(tensor) and bool((tensor == term.ignored).any()))


def _is_binary(tensor: Tensor) -> bool:
    return tensor.ndim <= 3 and tensor.layout is torch.strided and bool(((tensor == 0) | (tensor == 1)).all())


def _from(tensor: Tensor, start: int) -> Tensor:
    return tensor[:, start:] if start else tensor


def _per_row(weights: Tensor) -> list[float]:
    return weights.reshape(len(weights), -1).sum(1).tolist()
