"""The memory of an optimizer's state, which may not exist yet."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from dryfit.training.model import total_bytes

_ADAM = 2


class OptimizerBytes(NamedTuple):
    present: int
    coming: int
    # Temporaries that its step holds for all parameters at once.
    in_step: int


def optimizer_bytes(trained: Iterable[Tensor], optimizers: Iterable[Optimizer]) -> OptimizerBytes:
    """A parameter that no optimizer holds is taken to get Adam."""
    holders: dict[Tensor, list[tuple[Optimizer, Any]]] = {parameter: [] for parameter in trained}
    for optimizer in optimizers:
        # A wrapper has no groups of its own, and the optimizer inside it is found too.
        for group in vars(optimizer).get("param_groups", ()):
            for parameter in group["params"]:
                holders.get(parameter, []).append((optimizer, group))
    present = coming = in_step = 0
    for parameter, found in holders.items():
        states = [optimizer.state.get(parameter) or {} for optimizer, _ in found]
        present += total_bytes(v for state in states for v in state.values() if isinstance(v, Tensor))
        if not any(states):
            coming += parameter.nbytes * max((_copies(*holder) for holder in found), default=_ADAM)
        if parameter.is_cuda and (not found or any(_has_temporaries(*holder) for holder in found)):
            in_step += parameter.nbytes
    return OptimizerBytes(present, coming, in_step)


def _has_temporaries(optimizer: Optimizer, group: Mapping[str, Any]) -> bool:
    is_foreach = group.get("foreach", False) is not False and not group.get("fused")
    return is_foreach and (not isinstance(optimizer, torch.optim.SGD) or bool(group["weight_decay"]))


def _copies(optimizer: Optimizer, group: Mapping[str, Any]) -> int:
    has_momentum = int(bool(group.get("momentum")))
    if isinstance(optimizer, torch.optim.SGD):
        return has_momentum
    if isinstance(optimizer, torch.optim.RMSprop):
        return 1 + has_momentum + bool(group["centered"])
    return _ADAM + bool(group.get("amsgrad"))
