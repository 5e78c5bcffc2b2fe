"""One batch's forward and backward, piece by piece. `backward`, `verify` and the drop-ins all run this."""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from dryfit._core import Step
from dryfit.errors import UsageError
from dryfit.training import ranks
from dryfit.training.batches import rotary, tree
from dryfit.training.batches.batch import Batch
from dryfit.training.batches.padding import Axis
from dryfit.training.batches.trim_check import Padding
from dryfit.training.job import Jobs
from dryfit.training.losses.counts import Piece
from dryfit.training.losses.coupling import check_loss, refusing_balancing_loss
from dryfit.training.losses.doubt import is_in_doubt
from dryfit.training.losses.ledger import Ledger, adding_nothing
from dryfit.training.losses.pair_check import check_pairs
from dryfit.training.losses.shares import FoundShares, GivenShares, Weight
from dryfit.training.losses.terms import Term, terms_of
from dryfit.training.memory.fragmentation import GradientPlaces
from dryfit.training.memory.limits import Limits
from dryfit.training.memory.room import Room, optimizers
from dryfit.training.model import Coupled, Model, check_unchanged
from dryfit.training.schedule import Schedule
from dryfit.training.state import (
    Autocast,
    Buffers,
    Metrics,
    Randomness,
    own_weight_casts,
    values_are_invented,
)

_jobs: weakref.WeakKeyDictionary[nn.Module, Jobs] = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class Task:
    # Gives a piece's loss, and anything else that the caller wants back.
    forward: Callable[[Any], tuple[Tensor, Any]]
    backward: Callable[[Tensor], None]
    # Tells one loss from another on the same model.
    purpose: object
    limits: Limits
    trim: bool = True
    weight: Weight | None = None
    # `verify` wants the error that splitting makes, not a refusal.
    is_guarded: bool = True


@dataclass(frozen=True)
class Part:
    rows: list[int]
    share: float
    loss: Tensor
    extra: Any


def jobs_of(model: Model) -> Jobs:
    return _jobs.setdefault(model.module, Jobs())


def accumulate(task: Task, value: Any, model: Model, jobs: Jobs) -> list[Part]:
    """Adds the batch's gradient on this rank, and leaves DDP's reduction to the caller."""
    if not torch.is_grad_enabled():
        raise UsageError("Gradients are switched off here. Call dryfit outside `torch.no_grad()`.")
    # The graph that made the batch can be walked back only once, so the pieces stop short of it.
    sources = {path: tensor for path, tensor in tree.tensors(value).items() if tensor.grad_fn}
    ends = {path: tensor.detach().requires_grad_() for path, tensor in sources.items()}
    batch = Batch(tree.replace(value, ends), jobs.unbatched_shapes)
    if not batch.rows:
        raise UsageError(
            "The batch has no rows. Pass tensors whose first dimension is the row, in dicts or lists."
        )
    with ranks.without_collectives(model):
        parts = _Accumulation(task, batch, model, jobs).run()
    if reached := [path for path, end in ends.items() if end.grad is not None]:
        torch.autograd.backward([sources[path] for path in reached], [ends[path].grad for path in reached])
    return parts


def whole_loss(parts: list[Part]) -> Tensor:
    if len(parts) == 1:
        return parts[0].loss
    dtype = parts[0].loss.dtype
    precise = torch.promote_types(dtype, torch.float32)
    return torch.stack([part.loss.to(precise) * part.share for part in parts]).sum().to(dtype)


class _InDoubt(Exception):
    """Gives up a piece's forward, so that the loss can be checked outside its measurement."""


class _Accumulation:
    def __init__(self, task: Task, batch: Batch, model: Model, jobs: Jobs) -> None:
        self._task, self._batch, self._model = task, batch, model
        self._job = jobs.find(model, batch, task.limits, task.purpose)
        self._room = Room(model, task.limits)
        self._ledger = Ledger()
        self._parts: list[Part] = []
        self._padding_counts = False
        # The state before a job's first split piece, in case that piece shows that it must run whole.
        self._before: tuple[Randomness, Buffers, Metrics] | None = None

    def run(self) -> list[Part]:
        self._room.check_limit()
        job, model = self._job, self._model
        obstacle = self._batch.obstacle(is_all_data=self._batch.rows > 1)
        if obstacle is None and self._batch.rows > 1 and self._task.is_guarded:
            obstacle = job.obstacle or model.obstacle() or rotary.obstacle(model, self._batch)
        obstacle = ranks.shared_obstacle(model, obstacle)
        try:
            self._run_pieces(obstacle)
        except Coupled as coupled:
            job.obstacle = str(coupled)
            if self._parts or model.is_sharded:
                raise UsageError(f"The batch can't be split: {job.obstacle}") from None
        else:
            return self._parts
        for state in self._before or ():
            state.restore()
        self._run_pieces(job.obstacle)
        return self._parts

    def _run_pieces(self, obstacle: str | None) -> None:
        task, batch, model, room = self._task, self._batch, self._model, self._room
        trimmed = self._trimmable() if task.trim and obstacle is None else []
        self._schedule = Schedule(
            model, batch, self._job, lambda: room.to_plan(room.missing_gradients()), trimmed, obstacle
        )
        self._given = GivenShares(task.weight, batch) if task.weight else None
        self._found = FoundShares(
            model, batch, padding_counts=self._padding_counts, is_checked=task.is_guarded
        )
        self._last_empty: Step | None = None
        self._schedule.run(self._work, self._run_filler, lambda: False)
        if not self._parts and self._last_empty:
            self._run_without_items(self._last_empty)
        elif len(self._parts) > 1 or self._last_empty:
            (self._given or self._found).check_total(sum(part.share for part in self._parts))

    def _trimmable(self) -> list[Axis]:
        findings = self._job.trim_check.findings(
            self._model, self._batch, lambda piece: self._forward(piece)[0]
        )
        for axis, finding in findings:
            if finding.padding is Padding.CHANGES_RESULTS and axis.is_declared and not axis.pads_left:
                self._padding_counts = True
                self._job.warn_once(
                    "The loss changes when padding is trimmed, so dryfit keeps the padding. Mask it in "
                    "pooling and in the labels, which is faster, or pass `trim=False`."
                )
        return [axis for axis, finding in findings if finding.padding is Padding.IS_HARMLESS]

    def _work(self, step: Step) -> None:
        with contextlib.suppress(_InDoubt):
            self._run_piece(step)
            return
        for state in self._before or ():
            state.restore()
        given, take = self._given, self._batch.take
        items_of = (lambda row: given.weigh(take([row]))) if given else self._found.items_of
        check_pairs(self._schedule, lambda piece: self._forward(piece)[0], items_of)

    def _run_piece(self, step: Step) -> None:
        schedule = self._schedule
        is_whole = schedule.is_whole(step)
        share = 1.0 if is_whole else self._share_in_advance(step)
        if share == 0 and not self._model.is_sharded:
            self._last_empty = step
            schedule.finish(step)
            return
        missing = (parameter for parameter in self._model.trainable if parameter.grad is None)
        places = (
            GradientPlaces(self._model.device, missing)
            if schedule.is_tight(step) and not step.measure
            else None
        )
        with own_weight_casts(), schedule.measured(step) as meter:
            value = schedule.take(step)
            with schedule.blocks_for(step), self._watching_for_coupling(is_whole):
                loss, extra = self._forward(value)
            del value
            if places:
                places.catch_gradients_of([loss])
            if not is_whole:
                share = self._inspect(step, loss, share)
            if meter:
                meter.before_backward([loss], accumulates=not self._model.is_sharded)
            if share:
                with self._ledger.recording(loss, step.rows, lambda: schedule.set_apart(step)):
                    self._backward(loss, share)
                self._parts.append(Part(step.rows, share, loss.detach(), extra))
            else:
                self._last_empty = step
                # A sharded model must keep in step, and a measurement needs the backward.
                if meter or self._model.is_sharded:
                    with adding_nothing(loss):
                        self._backward(loss, 0)
            schedule.finish(step)

    def _share_in_advance(self, step: Step) -> float | None:
        if self._given:
            return self._given.share(self._given.weigh(self._schedule.take(step)))
        return 0 if self._found.is_empty(step.rows) and self._job.is_surveyed else None

    def _inspect(self, step: Step, loss: Tensor, share: float | None) -> float:
        """Checks a piece's forward before its gradient goes in, and gives its share."""
        terms: list[Term] = terms_of(loss) if share is None or not self._job.is_surveyed else []
        piece = Piece(step.rows, lambda: self._schedule.take(step))
        if self._before:
            check_loss(loss, terms, piece)
            check_unchanged(self._before[1])
        share = self._found.share(piece, loss, terms) if share is None else share
        if share and not self._job.is_mean:
            self._job.is_mean = True
            # Under FSDP a forward is a collective, which one rank can't add by itself.
            can_check = not self._model.is_sharded and not values_are_invented(self._model.device)
            if self._task.is_guarded and can_check and is_in_doubt(loss, piece):
                raise _InDoubt
        self._job.is_surveyed, self._before = True, None
        return share

    def _run_filler(self, step: Step) -> None:
        with own_weight_casts(), Randomness(self._model.devices).replayed():
            loss, _ = self._forward(self._schedule.take(step))
            with adding_nothing(loss):
                self._backward(loss, 0)

    def _run_without_items(self, step: Step) -> None:
        """A batch with no label gives what plain PyTorch does: usually a NaN loss and zero gradients."""
        if self._model.is_sharded:
            self._parts.append(Part(step.rows, 1, torch.tensor(torch.nan, device=self._model.device), None))
            return
        with own_weight_casts(), self._schedule.blocks_for(step):
            loss, extra = self._forward(self._schedule.take(step))
        self._backward(loss, 1)
        self._parts.append(Part(step.rows, 1, loss.detach(), extra))

    def _forward(self, piece: Any) -> tuple[Tensor, Any]:
        loss, extra = self._task.forward(piece)
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            got = (
                f"a tensor of shape {tuple(loss.shape)}"
                if isinstance(loss, Tensor)
                else f"a {type(loss).__name__}"
            )
            raise UsageError(
                f"The loss function returned {got}. It must return the piece's mean loss, as one tensor."
            )
        return loss, extra

    def _backward(self, loss: Tensor, share: float) -> None:
        if not loss.requires_grad:
            if share:
                raise UsageError("The loss does not depend on any parameter that requires a gradient.")
            return
        steps = optimizers.steps
        with Autocast(self._model.devices).replayed(enabled=False):
            self._task.backward(
                loss if share == 1 else loss.to(torch.promote_types(loss.dtype, torch.float32)) * share
            )
        if optimizers.steps != steps and share != 1:
            raise UsageError(
                "An optimizer stepped inside backward, on one piece's gradient. Step it afterwards."
            )

    @contextlib.contextmanager
    def _watching_for_coupling(self, is_whole: bool) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if not is_whole and not self._parts:
                stack.enter_context(self._batch.blaming_unbatched())
            if not is_whole and self._task.is_guarded:
                stack.enter_context(refusing_balancing_loss(self._model))
                if not self._job.is_surveyed and self._before is None:
                    devices, modules = self._model.devices, self._model.modules
                    self._before = Randomness(devices), Buffers(modules, deep=True), Metrics(modules)
            yield
