"""A drop-in for Hugging Face's Trainer, which trains and evaluates any batch size in pieces that fit."""

import contextlib
import functools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.utils.data import DataLoader, IterableDataset
from transformers.trainer_pt_utils import nested_concat
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, get_last_checkpoint

from dryfit.accelerate import check_supported
from dryfit.errors import UsageError
from dryfit.sampling.sampler import BatchSampler
from dryfit.training import backward, evaluation
from dryfit.training.batches import tree
from dryfit.training.losses.accumulation import Task
from dryfit.training.memory.failures import is_out_of_memory, release
from dryfit.training.memory.limits import Limits
from dryfit.training.model import BALANCING_LOSS, Model
from dryfit.training.state import swapped

__all__ = ["Trainer"]

Prediction = tuple[Any, Any, Any]

_SAMPLER_FILE = "batch_sampler.json"
# What a DataLoader takes besides its rows.
_LOADER_OPTIONS = (
    "num_workers",
    "collate_fn",
    "pin_memory",
    "worker_init_fn",
    "multiprocessing_context",
    "prefetch_factor",
    "persistent_workers",
)


class Trainer(transformers.Trainer):
    """Takes Trainer's arguments, and those of `dryfit.backward` that cap or trim the pieces.

    A `batch_sampler` makes the training batches, in place of `per_device_train_batch_size`.
    """

    def __init__(
        self,
        *args: Any,
        memory: int | str | None = None,
        max_tokens: int | None = None,
        max_rows: int | None = None,
        trim: bool = True,
        weight: Callable[[Any], Any] | None = None,
        batch_sampler: BatchSampler | None = None,
        **kwargs: Any,
    ) -> None:
        if not isinstance(batch_sampler, BatchSampler | None):
            raise UsageError(f"`batch_sampler=` must be a dryfit.BatchSampler, not {batch_sampler!r:.60}.")
        self._batch_sampler = batch_sampler
        self._piece_limits = Limits.parse(memory, max_tokens, max_rows)
        self._piece_options: dict[str, Any] = {"trim": trim, "weight": weight}
        self._evaluates_whole = self._piece_limits == Limits()
        super().__init__(*args, **kwargs)
        check_supported(self.accelerator)
        if self.args.n_gpu > 1:
            raise UsageError(
                f"Trainer would use DataParallel on {self.args.n_gpu} GPUs, which dryfit does not support. "
                "Start the script with torchrun, or set CUDA_VISIBLE_DEVICES to one GPU."
            )
        if "lomo" in str(self.args.optim).lower():
            raise UsageError(
                "LOMO steps inside backward, so it would step on each piece. Choose another optimizer."
            )
        if batch_sampler is not None:
            self.add_callback(_SamplerSaver(batch_sampler))

    def get_train_dataloader(self) -> DataLoader[Any]:
        if (sampler := self._batch_sampler) is None:
            return super().get_train_dataloader()
        # Trainer's own loader has the columns and the collator that it would use.
        with swapped(self.accelerator, "prepare", lambda loader: loader):
            stock: Any = super().get_train_dataloader()
        rows = None if isinstance(stock.dataset, IterableDataset) else len(stock.dataset)
        if rows != sampler._lengths.rows:
            raise UsageError(
                f"The batch sampler has {sampler._lengths.rows} lengths, and the training set has "
                f"{'no index' if rows is None else f'{rows} rows'}. It needs one length for each row."
            )
        options = {name: getattr(stock, name) for name in _LOADER_OPTIONS}
        loader: DataLoader[Any] = self.accelerator.prepare(
            DataLoader(stock.dataset, batch_sampler=sampler, **options)
        )
        return loader

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        if self._batch_sampler is not None:
            folder = resume_from_checkpoint
            if folder is True:
                folder = get_last_checkpoint(self.args.output_dir)
            _resume(self._batch_sampler, None if self.args.ignore_data_skip else folder)
        return super().train(resume_from_checkpoint, *args, **kwargs)

    def training_step(self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        model.train()
        if callable(train := getattr(self.optimizer, "train", None)):
            train()
        inputs = self._prepare_inputs(inputs)
        factor = self._share_of_step(inputs, num_items_in_batch)

        def mean_loss(piece: Any) -> tuple[Tensor, None]:
            count = None if num_items_in_batch is None else self._count_labels(piece).clamp(min=1)
            with self._on_this_rank(), self.compute_loss_context_manager():
                loss: Any = self.compute_loss(model, piece, num_items_in_batch=count)
            return loss, None

        def add_gradient(loss: Tensor) -> None:
            self.accelerator.backward(loss * factor)

        task = Task(mean_loss, add_gradient, type(self), self._piece_limits, **self._piece_options)
        loss = backward.run(task, inputs, model)
        if (period := self.args.torch_empty_cache_steps) and self.state.global_step % period == 0:
            torch.cuda.empty_cache()
        return _scaled(loss, factor)

    def prediction_step(
        self,
        model: nn.Module,
        inputs: Any,
        prediction_loss_only: bool,
        ignore_keys: Any = None,
        **options: Any,
    ) -> Prediction:
        inputs = self._prepare_inputs(inputs)
        on_all_ranks = self.get_batch_samples(iter([inputs]), 1, self.args.device)[1]
        stock: Any = super().prediction_step
        step = functools.partial(stock, model, **options)
        with self._on_this_rank():
            loss, logits, labels = self._predict(
                lambda part: step(part, prediction_loss_only, ignore_keys), inputs, model
            )
        if loss is not None and on_all_ranks is not None:
            loss = _scaled(loss, self._share_of_labels(inputs, on_all_ranks))
        return loss, logits, labels

    def _predict(self, step: Callable[[Any], Prediction], inputs: Any, module: nn.Module) -> Prediction:
        model = Model(module)
        if self._evaluates_whole and not model.is_sharded:
            try:
                return step(dict(inputs))
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
            self._evaluates_whole = False
            release(model.device)
        balances = any(getattr(inner.config, "output_router_logits", False) for inner in model.pretrained)
        results = evaluation.in_pieces(
            step, inputs, module, self._piece_limits, BALANCING_LOSS if balances else None
        )
        if len(results) == 1:
            return results[0][1]
        for rows, (_, logits, _) in results:
            for path, tensor in tree.tensors(logits).items():
                if tensor.shape[:1] != (len(rows),):
                    raise UsageError(
                        f"The evaluation batch must be split, and {tree.show(path, 'predictions')} has no "
                        "entry for each row. Leave it out with `ignore_keys`, or lower "
                        "`per_device_eval_batch_size`."
                    )
        pieces = [rows for rows, _ in results]
        shares = evaluation.shares_of(pieces, inputs, model, self._piece_options["weight"])
        losses, logits, labels = zip(*(result for _, result in results), strict=True)
        weighted = [loss * s for loss, s in zip(losses, shares, strict=True) if s and loss is not None]
        return (sum(weighted) if weighted else losses[0]), _joined(logits), _joined(labels)

    def _share_of_step(self, inputs: Any, on_all_ranks: Any) -> Any:
        """What this batch's mean loss counts for in the optimizer step's.

        Trainer leaves that to the model, and some models ignore the count that they are given.
        """
        is_by_labels = getattr(self, "loss_is_scaled_for_ga", None)
        if is_by_labels is None:
            is_by_labels = on_all_ranks is not None or self.compute_loss_func is not None
        if not is_by_labels:
            return 1 / getattr(
                self, "current_gradient_accumulation_steps", self.args.gradient_accumulation_steps
            )
        return 1 if on_all_ranks is None else self._share_of_labels(inputs, on_all_ranks)

    def _share_of_labels(self, inputs: Any, on_all_ranks: Any) -> Tensor:
        share = self._count_labels(inputs) / torch.as_tensor(on_all_ranks).clamp(min=1)
        if not self.args.average_tokens_across_devices:
            return share
        # DDP will divide by the ranks.
        return share * int(self.accelerator.num_processes)

    def _count_labels(self, inputs: Any) -> Tensor:
        with self._on_this_rank():
            return torch.as_tensor(self.get_batch_samples(iter([inputs]), 1, self.args.device)[1])

    def _on_this_rank(self) -> contextlib.AbstractContextManager[None]:
        """Keeps Trainer's label count, which is a collective, out of the pieces."""
        return swapped(self.args, "average_tokens_across_devices", False)


class _SamplerSaver(transformers.TrainerCallback):
    """Trainer resumes by counting batches. The state makes sure that they are the same ones."""

    def __init__(self, sampler: BatchSampler) -> None:
        self._sampler = sampler

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        folder = Path(args.output_dir, f"{PREFIX_CHECKPOINT_DIR}-{state.global_step}")
        if args.should_save and folder.is_dir():
            draft = folder / f"{_SAMPLER_FILE}.part"
            draft.write_text(json.dumps(self._sampler.state_dict()))
            draft.replace(folder / _SAMPLER_FILE)


def _resume(sampler: BatchSampler, folder: str | None) -> None:
    if not folder or not (path := Path(folder, _SAMPLER_FILE)).exists():
        return
    try:
        state = json.loads(path.read_text())
    except (OSError, ValueError) as error:
        raise UsageError(f"Can't read {path}: {error}. Delete it to resume without that check.") from None
    sampler.load_state_dict(state)


def _scaled(loss: Tensor, factor: Any) -> Tensor:
    """A batch with no label has a NaN mean, and counts for nothing."""
    factor = torch.as_tensor(factor, device=loss.device)
    scaled: Tensor = loss * factor
    return scaled.masked_fill(factor == 0, 0)


def _joined(parts: tuple[Any, ...]) -> Any:
    """In halves, so that no row is copied more than a few times."""
    if len(parts) == 1 or parts[0] is None:
        return parts[0]
    return nested_concat(_joined(parts[: len(parts) // 2]), _joined(parts[len(parts) // 2 :]))
