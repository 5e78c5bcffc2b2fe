"""Merges what the pieces returned besides their losses."""

from typing import Any

import torch
from torch import Tensor

from dryfit.training.batches import tree
from dryfit.training.losses.accumulation import Part


def merge_values(values: list[Any], parts: list[Part], reduce: str = "mean", *, by_row: bool = True) -> Any:
    """Numbers are reduced, and tensors with an entry for each row are joined. The rest become a list."""
    leaves = [tree.leaves(value) for value in values]
    if len(values) == 1:
        return values[0]
    if any(found.keys() != leaves[0].keys() for found in leaves):
        return values
    merged = {path: _merge([found[path] for found in leaves], parts, reduce, by_row) for path in leaves[0]}
    return tree.replace(values[0], merged)


def _merge(values: list[Any], parts: list[Part], reduce: str, by_row: bool) -> Any:
    if by_row and all(_has_rows(value, part, values[0]) for value, part in zip(values, parts, strict=True)):
        order = torch.tensor([row for part in parts for row in part.rows]).argsort()
        return torch.cat(values)[order.to(values[0].device)]
    if not all(map(_is_number, values)):
        return (
            values[0]
            if all(value is values[0] or _is_equal_text(value, values[0]) for value in values)
            else values
        )
    if reduce in ("max", "min", "sum"):
        return {"max": max, "min": min, "sum": sum}[reduce](values)  # type: ignore[operator]
    if not isinstance(values[0], Tensor) and len(set(values)) == 1:
        return values[0]
    total = sum(part.share for part in parts)
    # The mean of a piece with no items is NaN.
    counted = ((value, part.share) for value, part in zip(values, parts, strict=True) if part.share)
    return sum(value * (share / total) for value, share in counted) if total else values[0]


def _has_rows(value: Any, part: Part, first: Any) -> bool:
    return isinstance(value, Tensor) and value.shape == (len(part.rows), *getattr(first, "shape", ())[1:])


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) or (isinstance(value, Tensor) and value.numel() == 1)


def _is_equal_text(value: Any, other: Any) -> bool:
    return isinstance(value, str) and value == other
