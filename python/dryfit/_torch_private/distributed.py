"""The halves of DDP's forward, and the store that ranks share."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel


def forward_alone(ddp: DistributedDataParallel) -> Callable[..., Any]:
    """DDP's forward with no collective, and no reduction in the backward that follows."""

    def forward(*args: Any, **kwargs: Any) -> Any:
        if ddp.device_ids:
            device = torch.device(ddp.device_type, ddp.device_ids[0])
            (args,), (kwargs,) = dist.utils._to_kwargs(args, kwargs, device, False)
        return ddp._run_ddp_forward(*args, **kwargs)

    return forward


def as_output_of(ddp: DistributedDataParallel, output: torch.Tensor) -> Any:
    """All that DDP does around a forward which returns `output`."""
    ddp._pre_forward(None)
    return ddp._post_forward(output)


def is_inside_ddp() -> bool:
    return DistributedDataParallel._get_active_ddp_module() is not None


def shared_store() -> Any:
    return dist.distributed_c10d._get_default_store()
