"""One call of a chunked module."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from dryfit._core import Step
from dryfit._torch_private.autograd import version
from dryfit.errors import UsageError
from dryfit.training import ranks
from dryfit.training.batches import rotary, tree
from dryfit.training.batches.batch import Batch
from dryfit.training.batches.padding import Axis
from dryfit.training.batches.trim_check import Finding, Padding
from dryfit.training.chunking.joiner import Echo, Joiner
from dryfit.training.chunking.keeper import Keeper, drop_all_activations
from dryfit.training.chunking.layout import survey
from dryfit.training.chunking.tables import Tables
from dryfit.training.chunking.tape import Call, Tape
from dryfit.training.graph import is_reentrant_checkpoint, leaf_of, nodes
from dryfit.training.job import Job
from dryfit.training.memory import blocks
from dryfit.training.memory.fragmentation import set_apart
from dryfit.training.memory.room import Room
from dryfit.training.model import Coupled, Model, total_bytes
from dryfit.training.schedule import Schedule
from dryfit.training.state import Autocast, own_weight_casts

Forward = Callable[[Any], Any]

# Where backward can't be tried in advance, it is taken to need this much more than the forward.
_BACKWARD_FACTOR = 1.3
_MAX_PROBES = 12


class ChunkedCall:
    def __init__(self, forward: Forward, model: Model, batch: Batch, job: Job, keeper: Keeper) -> None:
        self._forward, self._model, self._batch, self._job, self._keeper = forward, model, batch, job, keeper
        self._room = Room(model, job.limits)
        self._schedule: Schedule
        arguments = tree.tensors(batch.value).values()
        self._needs_graph = torch.is_grad_enabled() and any(
            t.requires_grad for t in (*model.trainable, *arguments)
        )
        self._tables = Tables(model)
        self._joiner: Joiner | None = None
        self._result: Any = None
        self._copy: Batch | None = None
        self._probed: set[tuple[Any, ...]] = set()

    def run(self, *, trim: bool, is_guarded: bool) -> Any:
        job, batch, model = self._job, self._batch, self._model
        self._room.check_limit()
        obstacle = batch.obstacle()
        if obstacle is None and batch.rows > 1:
            known = model.obstacle() or rotary.obstacle(model, batch) if is_guarded else None
            obstacle = job.obstacle or known
        obstacle = ranks.shared_obstacle(model, obstacle)
        if obstacle is None:
            try:
                return self._in_pieces(trim and model.obstacle() is None, is_guarded)
            except Coupled as reason:
                obstacle = job.obstacle = str(reason)
                self._joiner = None
                if model.is_sharded:
                    raise UsageError(f"The batch can't be split: {obstacle}") from None
            finally:
                # It refers back to this call, and that cycle would hold the outputs until the next
                # collection.
                vars(self).pop("_schedule", None)
        return self._whole(obstacle)

    def _whole(self, obstacle: str) -> Any:
        room = self._room
        schedule = Schedule(self._model, self._batch, self._job, lambda: room.to_plan(0), obstacle=obstacle)

        def work(step: Step) -> None:
            with schedule.measured(step):
                self._result = self._forward(self._batch.value)
                schedule.finish(step)

        schedule.run(work, work, drop_all_activations)
        return self._result

    def _in_pieces(self, trim: bool, is_guarded: bool) -> Any:
        job, batch, model = self._job, self._batch, self._model
        if self._needs_graph:
            self._keeper.begin_call(model, self._room)
        self._trimmed = self._trimmable() if trim else []
        schedule = self._schedule = Schedule(
            model, batch, job, self._room_to_plan, [a for a, _ in self._trimmed]
        )
        self._is_guarded = is_guarded
        if model.is_sharded and ranks.on_any_rank(model, job.layout is None):
            job.layout = survey(schedule, self._forward, is_guarded)
        if self._needs_graph:
            self._call = Call(model, batch.unbatched.values())
        schedule.run(self._work, lambda step: self._run_piece(step, is_filler=True), drop_all_activations)
        if self._needs_graph:
            self._keeper.end_call()
        return self._joiner.result() if self._joiner else self._result

    def _trimmable(self) -> list[tuple[Axis, Finding]]:
        found = self._job.trim_check.findings(self._model, self._batch, self._forward)
        for axis, finding in found:
            if finding.padding is Padding.CHANGES_RESULTS and axis.is_declared and not axis.pads_left:
                raise UsageError(
                    "The chunked module's output changes when padding is trimmed, so padded positions reach "
                    "it, as in pooling without the mask. Mask them, or pass `trim=False` to `dryfit.chunk`."
                )
        # A causal loss reads the last padded position on the left, so outputs with positions keep them all.
        return [
            (axis, finding)
            for axis, finding in found
            if finding.padding is Padding.IS_HARMLESS
            and not (axis.pads_left and any(finding.length_dims.values()))
        ]

    def _room_to_plan(self) -> int:
        room = self._keeper.room_to_plan() if self._needs_graph else self._room.to_plan(0)
        if self._joiner:
            return max(room - self._joiner.bytes * self._needs_graph, 0)
        rows = range(self._batch.rows)
        whole = self._schedule.step_for(rows)
        if whole.bytes is not None and whole.bytes <= room:
            return room
        # The joined outputs, and their gradient, are beside every piece.
        per_row, per_token = self._job.output_bytes
        outputs = len(rows) * (per_row + per_token * sum(whole.widths))
        return max(room - int(outputs) * (1 + self._needs_graph), 0)

    def _note_output_size(self, output: Any, step: Step) -> None:
        outputs = tree.tensors(output).values()
        per_token = total_bytes(tensor for tensor in outputs if tensor.ndim > 2 and step.widths)
        rows = len(step.rows)
        self._job.output_bytes = (
            (total_bytes(outputs) - per_token) / rows,
            per_token / rows / max(sum(step.widths), 1),
        )

    def _work(self, step: Step) -> None:
        shape = (len(step.rows), *step.widths, step.by_blocks)
        is_new = step.measure and shape not in self._probed and len(self._probed) < _MAX_PROBES
        if self._needs_graph and is_new and not self._model.is_sharded:
            self._probe(step)
            self._probed.add(shape)
        else:
            self._run_piece(step)

    def _probe(self, step: Step) -> None:
        """A forward and a backward that are thrown away. Unlike a later one, this backward may fail."""
        schedule, model = self._schedule, self._model
        self._keeper.drop_all()
        with model.trial(as_compiled=True), schedule.measured(step) as meter, contextlib.ExitStack() as hooks:
            assert meter
            piece = tree.map_tensors(_cut_from_graph, schedule.take(step))
            blame = contextlib.nullcontext() if schedule.is_whole(step) else self._batch.blaming_unbatched()
            with schedule.blocks_for(step), blame:
                outputs = [t for t in tree.tensors(self._forward(piece)).values() if t.grad_fn]
            self._note_output_size(outputs, step)
            graph = nodes(outputs)
            leaves = [leaf for node in graph if (leaf := leaf_of(node)) is not None]
            if not leaves or any(map(is_reentrant_checkpoint, graph)):
                meter.factor = _BACKWARD_FACTOR
                return
            for leaf in leaves:
                hooks.callback(leaf.register_hook(_discard).remove)
            del graph
            meter.before_backward(outputs, accumulates=False)
            with Autocast(model.devices).replayed(enabled=False):
                torch.autograd.grad(outputs, leaves, list(map(torch.ones_like, outputs)), allow_unused=True)

    def _run_piece(self, step: Step, *, is_filler: bool = False) -> None:
        schedule, job = self._schedule, self._job
        is_as_given = schedule.is_whole(step) and all(
            w == a.width for a, w in zip(schedule.trimmed, step.widths, strict=False)
        )
        if is_as_given and not self._model.is_sharded:
            self._result = self._record(step, self._forward)
            schedule.finish(step)
            return
        if job.layout is None:
            job.layout = survey(schedule, self._forward, self._is_guarded)
        self._joiner = self._joiner or Joiner(self._batch, job.layout, self._trimmed)
        output = self._record(step, self._forward_with_echoes)
        self._note_output_size(output, step)
        is_first = self._joiner.prepare(output)
        self._joiner.add(output, step, is_filler=is_filler)
        if not is_filler:
            schedule.finish(step)
        if is_first or step.measure:
            schedule.replan()

    def _record(self, step: Step, forward: Forward) -> Any:
        schedule, keeper, model = self._schedule, self._keeper, self._model
        if not self._needs_graph:
            with schedule.measured(step), own_weight_casts():
                return forward(schedule.take(step))
        keep = keeper.make_room(step, schedule)
        tape = Tape(
            _Rerun(forward, self._source(step), model if step.by_blocks else None), self._call, keeper
        )
        if step.measure and model.is_sharded:
            with schedule.measured(step) as meter:
                assert meter
                meter.factor = _BACKWARD_FACTOR
                output = tape.record(keep=True)
            tape.drop()
        else:
            output = tape.record(keep=keep)
        keeper.add(tape, step, schedule, is_kept=keep)
        if self._joiner:
            self._tables.join(tree.tensors(output).values(), tape)
        if schedule.is_last(step):
            keeper.catch_gradients_of(output)
        return output

    def _source(self, step: Step) -> Callable[[], Any]:
        """Takes from a copy of the batch, since the caller may reuse its tensors before backward."""
        if self._copy is None:
            self._copy = set_apart(self._model.device, self._batch.copy)
        return functools.partial(self._copy.take, step.rows, self._schedule.trimmed, step.widths)

    @property
    def _forward_with_echoes(self) -> Forward:
        """It must not hold this call, whose outputs would then be kept alive by their own graph."""
        forward, per_row = self._forward, set(self._batch.tensors)

        def run(piece: Any) -> Any:
            given = {path: (t, version(t)) for path, t in tree.tensors(piece).items() if path in per_row}
            output = forward(piece)
            unchanged = {id(t): Echo(path) for path, (t, before) in given.items() if version(t) == before}
            return tree.map_tensors(lambda tensor: unchanged.get(id(tensor), tensor), output)

        return run


class _Rerun:
    """A forward on fresh copies of one piece."""

    def __init__(self, forward: Forward, take: Callable[[], Any], by_blocks: Model | None) -> None:
        self._forward, self._take, self._by_blocks = forward, take, by_blocks

    def __call__(self) -> Any:
        with blocks.checkpointed(self._by_blocks) if self._by_blocks else contextlib.nullcontext():
            return self._forward(self._take())


def _cut_from_graph(tensor: Tensor) -> Tensor:
    return tensor.detach().requires_grad_().clone() if tensor.grad_fn else tensor


def _discard(gradient: Tensor | None) -> Tensor | None:
    """Frees each gradient at once, as adding it to an earlier one would."""
    if gradient is None or gradient.layout is not torch.strided:
        return None
    return gradient.new_zeros(()).expand_as(gradient)
