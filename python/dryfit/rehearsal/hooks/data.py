"""Follows the script's DataLoaders: which one feeds training, and whether an epoch has been seen whole."""

from dryfit.rehearsal import virtual_gpu


class Data:
    """Datasets are known by their `id`, so that none is kept alive."""

    def __init__(self) -> None:
        self._latest: int | None = None
        self._training: int | None = None
        self._exhausted: set[int] = set()
        self._has_evaluated_an_epoch = False

    def on_batch(self, dataset: int) -> None:
        self._latest = dataset
        if self._training is None:
            # A pass before training, as for a mean, is no epoch.
            self._exhausted.discard(dataset)
        virtual_gpu.record("batch")

    def on_exhausted(self, dataset: int) -> None:
        self._exhausted.add(dataset)

    def on_backward(self) -> None:
        self._training = self._latest

    def on_evaluation(self) -> None:
        self._has_evaluated_an_epoch |= self._training in self._exhausted

    def on_training(self) -> None:
        """Only when training goes on is the evaluation known to be over."""
        if self._has_evaluated_an_epoch:
            self._has_evaluated_an_epoch = False
            self._exhausted.clear()
            virtual_gpu.record("epoch_evaluated")

    def feeds_training(self, dataset: int) -> bool:
        return dataset == self._training

    def is_held_out(self) -> bool:
        """Whether the latest batch is known to come from another set than training's."""
        return self._training is not None and self._latest != self._training
