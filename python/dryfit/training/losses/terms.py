"""Reads from a loss's graph what it was divided by."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from dryfit._torch_private.autograd import saved
from dryfit.training.batches.padding import IGNORED_LABEL
from dryfit.training.graph import inputs_of, kind_of

_MEAN, _SUM = 1, 2
_MAX_NODES = 200
# Between a mean and the loss, these keep it a mean.
_LINEAR = (
    "Add",
    "Sub",
    "Mul",
    "Div",
    "Neg",
    "ToCopy",
    "Clone",
    "Alias",
    "View",
    "Squeeze",
    "Unsqueeze",
    "Stack",
)
_ELEMENTWISE_LOSSES = (
    "MseLoss",
    "BinaryCrossEntropy",
    "BinaryCrossEntropyWithLogits",
    "SmoothL1Loss",
    "HuberLoss",
)
_SELECTIONS = ("Index", "MaskedSelect")


@dataclass(frozen=True)
class Term:
    """One mean inside a loss."""

    count: float
    # The count may be of labels or of a mask's ones. Otherwise it follows from a shape.
    is_selective: bool = True
    # Of a cross-entropy:
    target: Tensor | None = None
    ignored: int = IGNORED_LABEL
    class_weights: Tensor | None = None
    classes: int = 0
    scores: Any = None


def terms_of(loss: Tensor) -> list[Term]:
    """Empty where the graph doesn't show them, as after `torch.compile` or in a fused loss."""
    return [term for _, term in outline(loss) if term]


def outline(loss: Tensor) -> Iterator[tuple[Any, Term | None]]:
    """The nodes from the loss down to its means, or to whatever stands in their place."""
    pending: list[Any] = [loss.grad_fn]
    for _ in range(_MAX_NODES):
        if not pending:
            break
        if (node := pending.pop()) is None:
            continue
        yield node, (term := _read(node))
        if term is None and is_linear(node):
            pending.extend(reversed(inputs_of(node)))


def is_linear(node: Any) -> bool:
    return kind_of(node) in _LINEAR or (kind_of(node) == "Mean" and saved(node, "self_sym_numel") == 1)


def is_no_mean(loss: Tensor) -> bool:
    """Whether it is plainly a sum, or a root or logarithm of a mean."""
    node = loss.grad_fn
    if kind_of(node) in ("Sqrt", "Log", "Log1P", "Exp"):
        return _read(inputs_of(node)[0]) is not None
    ends = (end for end, term in outline(loss) if term or not is_linear(end))
    return _adds_summed_loss(node) and all(_sum_under(end) for end in ends)


def _adds_summed_loss(root: Any) -> bool:
    """As a variational autoencoder's does, to another sum."""
    pending = [root]
    for node in itertools.islice(pending, _MAX_NODES):
        if _is_summed_loss(node):
            return True
        pending += inputs_of(node) if kind_of(node) in ("Add", "Sub") else ()
    return False


def is_summed_ctc(loss: Tensor) -> bool:
    node = loss.grad_fn
    if kind_of(node) != "Sum":
        return False
    (node,) = inputs_of(node)
    # `zero_infinity` adds a step.
    sources = inputs_of(node) if kind_of(node) == "Where" else [node]
    return any(kind_of(source).endswith("CtcLoss") for source in sources)


def _read(node: Any) -> Term | None:
    kind = kind_of(node)
    if kind.startswith("NllLoss") and saved(node, "reduction") == _MEAN:
        return _cross_entropy(node, None)
    if (
        kind == "Div"
        and (total := _sum_under(inputs_of(node)[0]))
        and inputs_of(node)[-1] in (None, inputs_of(node)[0])
    ):
        divisor = saved(node, "other")
        if divisor is not None and getattr(divisor, "ndim", 0) == 0:
            is_cross_entropy = kind_of(total).startswith("NllLoss")
            # A Python number is saved as a tensor that no operator takes while a piece is measured.
            count = float(divisor.tolist() if hasattr(divisor, "tolist") else divisor)
            return _cross_entropy(total, count) if is_cross_entropy else Term(count)
    if type(node).__name__ == "MeanBackward0" and saved(node, "self_sym_sizes") != ():
        return Term(saved(node, "self_sym_numel"), _is_selected(inputs_of(node)[0]))
    if kind in _ELEMENTWISE_LOSSES and saved(node, "reduction") == _MEAN:
        return Term(saved(node, "self").numel(), _is_selected(inputs_of(node)[0]))
    return None


def _cross_entropy(node: Any, divisor: float | None) -> Term:
    target, weights = saved(node, "target"), saved(node, "weight")
    # PyTorch hands this signed number over as an unsigned one.
    ignored = (saved(node, "ignore_index") + (1 << 63)) % (1 << 64) - (1 << 63)
    if divisor is None:
        divisor = float(label_weights(target, ignored, weights).sum())
    scores = saved(node, "self")
    return Term(
        divisor, True, target, ignored, weights, scores.shape[min(1, scores.ndim - 1)], inputs_of(node)[0]
    )


def label_weights(labels: Tensor, ignored: int, class_weights: Tensor | None) -> Tensor:
    counted = labels != ignored
    if class_weights is None:
        return counted
    classes = labels.to(class_weights.device).long().clamp(0, len(class_weights) - 1)
    return class_weights.detach()[classes] * counted.to(class_weights.device)


def _sum_under(node: Any) -> Any:
    while kind_of(node) in ("Neg", "ToCopy"):
        node = inputs_of(node)[0]
    return node if type(node).__name__ == "SumBackward0" or _is_summed_loss(node) else None


def _is_summed_loss(node: Any) -> bool:
    is_loss = kind_of(node).startswith("NllLoss") or kind_of(node) in _ELEMENTWISE_LOSSES
    return is_loss and saved(node, "reduction") == _SUM


def _is_selected(node: Any) -> bool:
    while kind_of(node) in ("Neg", "ToCopy", "Abs", "Pow", "Sub"):
        node = inputs_of(node)[0]
    return kind_of(node) in _SELECTIONS
