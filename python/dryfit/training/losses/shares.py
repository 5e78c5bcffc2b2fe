"""Each piece's share of the whole batch's loss."""

import math
from collections.abc import Callable
from typing import Any

from torch import Tensor

from dryfit.errors import UsageError
from dryfit.training.batches.batch import Batch
from dryfit.training.losses.counts import Piece, items_by_convention, items_by_term
from dryfit.training.losses.terms import Term
from dryfit.training.model import Model
from dryfit.training.state import values_are_invented

Weight = Callable[[Any], Any]

_SPOILED = "The gradients now hold part of this batch."


class GivenShares:
    """From the user's `weight=`."""

    def __init__(self, weight: Weight, batch: Batch) -> None:
        self._weight = weight
        self._total = self.weigh(batch.value)

    def weigh(self, piece: Any) -> float:
        value = self._weight(piece)
        is_number = (isinstance(value, Tensor) and value.numel() == 1) or (
            hasattr(value, "real") and not hasattr(value, "__len__")
        )
        if not is_number or not 0 <= float(value) < math.inf:
            raise UsageError(
                f"`weight=` must return one number from 0 up, the piece's items. It returned {value!r}."
            )
        return float(value)

    def share(self, weight: float) -> float:
        return weight / self._total if self._total else 0

    def check_total(self, shares: float) -> None:
        if self._total and not math.isclose(shares, 1, rel_tol=1e-4):
            raise UsageError(
                f"`weight=` gives {self._total:g} for the batch, and {shares * self._total:g} for its pieces "
                f"together. It must count items, and not count padding unless `trim=False`. {_SPOILED}"
            )


class FoundShares:
    """From what each piece's loss was divided by. Every later piece checks the first one's conclusion."""

    def __init__(self, model: Model, batch: Batch, *, padding_counts: bool, is_checked: bool) -> None:
        self._model, self._batch, self._padding_counts = model, batch, padding_counts
        self._is_checked = is_checked and not values_are_invented(model.device)
        self._items: list[float] | None = None
        self._seen: list[tuple[int, float, list[float]]] = []

    def items_of(self, row: int) -> float:
        """Once a piece has had a share."""
        assert self._items is not None
        return self._items[row]

    def is_empty(self, rows: list[int]) -> bool:
        return self._items is not None and not any(self._items[row] for row in rows)

    def share(self, piece: Piece, loss: Tensor, terms: list[Term]) -> float:
        if self._items is None:
            # A count of none may have been clamped to 1, or have had 1e-9 added.
            if terms and all(
                term.count < 1e-4 or (term.count == 1 and _is_of_nothing(term, loss)) for term in terms
            ):
                return 0
            self._items = self._find_items(piece, terms)
        items = sum(self._items[row] for row in piece.rows)
        if self._is_checked and terms:
            self._seen.append((len(piece.rows), items, [term.count for term in terms]))
            self._check(is_final=False)
        return items / sum(self._items) if items else 0

    def check_total(self, shares: float) -> None:
        self._check(is_final=True)
        if (
            self._is_checked
            and self._items
            and any(self._items)
            and not math.isclose(shares, 1, rel_tol=1e-4)
        ):
            raise _uneven()

    def _find_items(self, piece: Piece, terms: list[Term]) -> list[float]:
        for term in terms:
            if term.count and (
                items := items_by_term(term, self._batch, piece, self._model, self._padding_counts)
            ):
                return items
        return (None if terms else items_by_convention(self._batch, self._model)) or [1.0] * self._batch.rows

    def _check(self, *, is_final: bool) -> None:
        """Each mean in the loss must be over a multiple of the items, or be the same for every piece."""
        seen = [entry for entry in self._seen if len(entry[2]) == len(self._seen[0][2])]
        rows = {count for count, _, _ in seen}
        for counts in zip(*(counts for _, _, counts in seen), strict=True):
            pairs = [
                (count, items)
                for count, (_, items, _) in zip(counts, seen, strict=True)
                if items or count > 1
            ]
            if all(math.isclose(c * pairs[0][1], pairs[0][0] * i, rel_tol=1e-3) and i for c, i in pairs):
                continue
            # A penalty on the weights has one count for all pieces. So has a mean over rows, if pieces are
            # equal.
            is_over_rows = is_final and len(rows) == 1 and counts[0] == min(rows)
            if len(set(counts)) > 1 or is_over_rows:
                raise _uneven()


def _is_of_nothing(term: Term, loss: Tensor) -> bool:
    if term.target is not None:
        return bool((term.target == term.ignored).all())
    return term.is_selective and float(loss.detach()) == 0


def _uneven() -> UsageError:
    return UsageError(
        "The loss is a mean over items that dryfit can't count from the batch, or a sum of means over "
        "different items, so its pieces would be weighted wrongly. For one mean, pass `weight=`, a function "
        f"that counts a piece's items. For any other loss, use `dryfit.chunk` on the model. {_SPOILED}"
    )
