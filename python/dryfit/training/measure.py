"""`dryfit.measure`."""

import warnings

import torch
from torch import nn

from dryfit import _core
from dryfit.errors import UsageError
from dryfit.sampling.arguments import whole
from dryfit.sampling.cost import Cost
from dryfit.sampling.ranks import world_size
from dryfit.training import ranks
from dryfit.training.measuring.ladder import ON_CPU, ON_GPU, Ladder
from dryfit.training.measuring.optimizer_state import OptimizerBytes, optimizer_bytes
from dryfit.training.measuring.peaks import peaks_kept
from dryfit.training.measuring.probe import Probe, Step
from dryfit.training.memory.limits import Limits
from dryfit.training.memory.room import Room
from dryfit.training.model import Model, total_bytes

_LIMIT_NAMES = ("max_position_embeddings", "n_positions", "max_seq_len", "max_target_positions")


def measure(model: nn.Module, step: Step, *, max_length: int | None = None, accumulates: bool = True) -> Cost:
    """Fit what a training step takes in memory, for `BatchSampler(lengths, cost=..., memory=...)`.

    `step(rows, length)` runs one forward and backward pass on a made-up batch of that shape, as training
    will. Lengths are tried up to `max_length`, or else as far as the model and the memory allow. Weights,
    buffers, gradients, random streams and peak statistics are left as they were.

    `accumulates=False` promises that the loop frees the gradients before each forward.
    """
    facts = Model.at_rest(model)
    _check(facts, step)
    on_gpu = facts.device.type == "cuda"
    effort = ON_GPU if on_gpu else ON_CPU
    if max_length is None:
        longest = min([effort.longest, *_stated_limits(facts)])
    else:
        longest = whole("max_length=", max_length, 1)
    probe, room = Probe(facts, step, accumulates=accumulates), Room(facts, Limits())
    with peaks_kept(facts.device):
        free = room.free() - total_bytes(facts.trainable)
        ladder = Ladder(probe, free, effort)
        with probe.running():
            ladder.climb(longest, is_required=max_length is not None)
    name = torch.cuda.get_device_name(facts.device) if on_gpu else facts.device.type
    optimizer = optimizer_bytes(probe.trained, probe.optimizers)
    resident = _resident(facts, probe, optimizer) + probe.rounding
    in_step = optimizer.in_step
    if not accumulates:
        # The readings hold the gradients, and the optimizer's temporaries come beside them.
        resident -= total_bytes(leaf for leaf in probe.trained if leaf.grad is None)
        in_step += total_bytes(probe.trained) if in_step else 0
    return Cost(_core.Profile.fit(name, resident, in_step, ladder.readings))


def _check(model: Model, step: Step) -> None:
    if not callable(step):
        raise UsageError(f"`step` must be a function of rows and length, not a {type(step).__name__}.")
    if any(map(nn.parameter.is_lazy, model.module.parameters())):
        raise UsageError("The model has lazy modules, whose weights would be made here. Run it once first.")
    if not model.trainable:
        raise UsageError("The model has no parameter that requires a gradient, so it has no training step.")
    syncs = ranks.is_distributed() and any(isinstance(m, nn.SyncBatchNorm) for m in model.modules.values())
    if model.is_sharded or syncs or sum(device.type != "cpu" for device in model.devices) > 1:
        raise UsageError(
            "`dryfit.measure` needs the whole model on one device, with no collective in its forward. "
            "For FSDP, SyncBatchNorm or a model over several GPUs, give the sampler `max_tokens=`."
        )
    if model.device.type == "cpu" and torch.cuda.is_available():
        warnings.warn(
            "The model is on the CPU, where a step takes other memory than on a GPU. "
            "If it will train on the GPU, move it there before `dryfit.measure`.",
            stacklevel=3,
        )


def _stated_limits(model: Model) -> list[int]:
    configs = [getattr(module, "config", None) for module in model.modules.values()]
    limits = (getattr(config, name, None) for config in configs for name in _LIMIT_NAMES)
    return [limit for limit in limits if isinstance(limit, int) and limit > 0]


def _resident(model: Model, probe: Probe, optimizer: OptimizerBytes) -> int:
    """What will be there beside each batch, whether or not it is there yet."""
    coming = optimizer.coming + total_bytes(leaf for leaf in probe.trained if leaf.grad is None)
    if world_size() > 1 and not ranks.replicas_in(model):
        # DDP's buckets
        coming += total_bytes(model.trainable)
    if model.device.type == "cuda":
        return torch.cuda.memory_allocated(model.device) + coming
    tensors = [*model.parameters, *model.module.buffers(), *(leaf.grad for leaf in probe.trained)]
    return total_bytes(tensors) + optimizer.present + coming
