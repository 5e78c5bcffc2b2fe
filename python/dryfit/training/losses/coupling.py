"""Notices, from one piece's forward, a loss that is not a sum over independent rows."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from dryfit.training.graph import inputs_of, kind_of, leaf_of
from dryfit.training.losses.counts import Piece
from dryfit.training.losses.terms import Term, is_no_mean, is_summed_ctc
from dryfit.training.model import BALANCING_LOSS, Coupled, Model

_USE_CHUNK = "Use `dryfit.chunk` on the model, with a plain `loss.backward()`."
_PASSING = ("LogSoftmax", "ToCopy", "View", "UnsafeView", "Squeeze", "Mul", "Div", "T", "Transpose", "Select")
_MAX_CANDIDATES_PER_ROW = 16


def check_loss(loss: Tensor, terms: list[Term], piece: Piece) -> None:
    if is_summed_ctc(loss):
        raise Coupled(
            "the CTC loss is a sum, and pieces need a mean. Set its reduction, which Hugging Face calls "
            '`ctc_loss_reduction`, to "mean".'
        )
    if is_no_mean(loss):
        raise Coupled(f"the loss is a sum, or a function of a mean, and pieces need a mean. {_USE_CHUNK}")
    if any(_picks_among_rows(term, piece) for term in terms):
        raise Coupled(f"the loss compares each row with the others. {_USE_CHUNK}")


def _picks_among_rows(term: Term, piece: Piece) -> bool:
    """In-batch negatives: row n's target is n, the batch doesn't say so, and no layer made the scores."""
    rows, target = len(piece.rows), term.target
    if target is None or target.shape != (rows,) or term.classes % rows:
        return False
    if term.classes > rows * (_MAX_CANDIDATES_PER_ROW if rows > 1 else 1) or target.tolist() != list(
        range(rows)
    ):
        return False
    given = (tensor.flatten().tolist() for tensor in piece.tensors.values() if tensor.numel() == rows)
    return target.tolist() not in given and not comes_from_a_layer(term.scores)


def comes_from_a_layer(node: Any) -> bool:
    node = _source(node)
    if kind_of(node) == "Mm":
        return any(operand is None or leaf_of(_source(operand)) is not None for operand in inputs_of(node))
    return kind_of(node) in ("Addmm", "Convolution")


def _source(node: Any) -> Any:
    """Of a product with a learned temperature, the side that is not the temperature."""
    while kind_of(node) in _PASSING:
        operands = [operand for operand in inputs_of(node) if operand is not None]
        node = next((operand for operand in operands if leaf_of(operand) is None), operands[0])
    return node


@contextlib.contextmanager
def refusing_balancing_loss(model: Model) -> Iterator[None]:
    def check(module: Any, _: Any, output: Any) -> None:
        values = (getattr(output, name, None) for name in ("aux_loss", "encoder_aux_loss"))
        is_tuple_with_it = isinstance(output, tuple) and getattr(module.config, "output_router_logits", False)
        if is_tuple_with_it or any(isinstance(value, Tensor) and value.requires_grad for value in values):
            raise Coupled(BALANCING_LOSS)

    with contextlib.ExitStack() as stack:
        for module in model.pretrained[:1]:
            if getattr(module.config.get_text_config(), "router_aux_loss_coef", 0):
                stack.callback(module.register_forward_hook(check).remove)
        yield
