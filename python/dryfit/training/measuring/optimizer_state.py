"""The memory of an optimizer's state, which may not exist yet."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from dryfit.training.model import total_bytes

_ADAM = 2


def state_bytes(trained: Iterable[Tensor], optimizers: Iterable[Optimizer]) -> tuple[int, int]:
    """What is there already for these parameters, and what is to come. With no optimizer, that is Adam's."""
    holders: dict[Tensor, list[tuple[Optimizer, Any]]] = {parameter: [] for parameter in trained}
    for optimizer in optimizers:
        # A wrapper has no groups of its own, and the optimizer inside it is found too.
        for group in vars(optimizer).get("param_groups", ()):
            for parameter in group["params"]:
                holders.get(parameter, []).append((optimizer, group))
    present = coming = 0
    for parameter, found in holders.items():
        states = [optimizer.state.get(parameter) or {} for optimizer, _ in found]
        present += total_bytes(v for state in states for v in state.values() if isinstance(v, Tensor))
        if not any(states):
            coming += parameter.nbytes * max((_copies(*holder) for holder in found), default=_ADAM)
    return present, coming


def _copies(optimizer: Optimizer, group: Mapping[str, Any]) -> int:
    has_momentum = int(bool(group.get("momentum")))
    if isinstance(optimizer, torch.optim.SGD):
        return has_momentum
    if isinstance(optimizer, torch.optim.RMSprop):
        return 1 + has_momentum + bool(group["centered"])
    return _ADAM + bool(group.get("amsgrad"))
