"""Tells the usual losses, whose graph shows a mean over rows' items, from those to check by value."""

from typing import Any

import torch
from torch import Tensor

from dryfit._torch_private.autograd import saved
from dryfit.training.graph import inputs_of, kind_of, leaf_of, nodes
from dryfit.training.losses.counts import Piece
from dryfit.training.losses.coupling import comes_from_a_layer
from dryfit.training.losses.terms import Term, is_linear, outline

_RESHAPES = ("View", "Squeeze")
_POINTWISE = ("Pow", "Abs", "Neg", "ToCopy", *_RESHAPES)
_DISTANCES = ("Cdist", "Pdist", "EuclideanDist")


def is_in_doubt(loss: Tensor, piece: Piece) -> bool:
    """False for the usual losses, which are spared the extra forwards of a check by value."""
    return not all(_is_plain(node, term, piece) for node, term in outline(loss)) or any(
        kind_of(node) in _DISTANCES or (kind_of(node) == "Mm" and not comes_from_a_layer(node))
        for node in nodes([loss])
    )


def _is_plain(node: Any, term: Term | None, piece: Piece) -> bool:
    kind = kind_of(node)
    if term is None:
        return is_linear(node) and (kind not in ("Mul", "Div") or _is_by_a_constant(node, len(piece.rows)))
    if term.class_weights is not None or _has_weights(node):
        return False
    if kind == "Div":
        # Any other divisor may be the whole batch's.
        return term.target is not None and int((term.target != term.ignored).sum()) == term.count
    if kind == "Mean":
        (node,) = inputs_of(node)
        if kind_of(node) in ("Pow", "Abs") and kind_of(inputs_of(node)[0]) == "Sub":
            return _is_given(_target_of(node), piece)
        while kind_of(node) in _POINTWISE:
            node = inputs_of(node)[0]
        is_cross_entropy = kind_of(node).startswith("NllLoss") and not _has_weights(node)
        return is_cross_entropy or kind_of(node) in ("Addmm", "Mm", "Convolution")
    return term.target is not None or _is_given(saved(node, "target"), piece)


def _has_weights(node: Any) -> bool:
    """They may have been counted from the piece's labels."""
    return any(saved(node, name) is not None for name in ("weight", "pos_weight"))


def _is_given(target: Tensor | None, piece: Piece) -> bool:
    """A target that the loss made itself may be normalised over the piece."""
    if target is None:
        return False
    flat = target.detach().flatten()
    alike = (tensor for tensor in piece.tensors.values() if tensor.numel() == len(flat))
    return any(flat.allclose(tensor.flatten().to(flat), atol=1e-6) for tensor in alike)


@torch.no_grad()
def _target_of(penalty: Any) -> Tensor | None:
    """Of `(linear(x) - target) ** 2`, whose graph keeps only the difference."""
    layer, other = inputs_of(inputs_of(penalty)[0])
    while kind_of(layer) in _RESHAPES:
        (layer,) = inputs_of(layer)
    if other is not None or kind_of(layer) != "Addmm":
        return None
    first, _, last = inputs_of(layer)
    bias, weight = leaf_of(first), leaf_of(inputs_of(last)[0]) if kind_of(last) == "T" else None
    if bias is None or weight is None:
        return None
    guess, difference = torch.addmm(bias, saved(layer, "mat1"), weight.T), saved(penalty, "self")
    return guess.flatten() - difference.flatten() if guess.numel() == difference.numel() else None


def _is_by_a_constant(node: Any, rows: int) -> bool:
    """Whether a product or quotient looks like a fixed weight, and not like a statistic of the piece."""
    first, *others = inputs_of(node)
    if first is None or any(others):
        return False
    number = saved(node, "other")
    if isinstance(number, Tensor):
        # A Python number is saved in 64 bits.
        if number.ndim or number.element_size() != 8:
            return False
        number = number.tolist()
    return bool(number % 1 == 0 if kind_of(node) == "Div" else number % rows != 0)
