"""What planning needs to know about a model, as it stands at one call."""

import contextlib
import functools
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from dryfit._torch_private.autograd import uses_batch_statistics
from dryfit.errors import UsageError
from dryfit.training.state import Buffers, Metrics, Randomness, own_weight_casts, uncompiled

BALANCING_LOSS = (
    "the mixture of experts' auxiliary loss balances the experts over all rows together. "
    "Turn it off with `output_router_logits=False`."
)


class Coupled(Exception):
    """Running a piece showed that pieces would not add up to the whole. It says why, and the way out."""


def check_unchanged(buffers: Buffers) -> None:
    if name := buffers.changed():
        raise Coupled(
            f"each forward updates the buffer `{name}`, so pieces would see different values. "
            "Put its module in eval mode, or update it outside the forward."
        )


@dataclass(frozen=True)
class Size:
    modules: int
    dense_weights: int
    weight_bytes: int
    gradient_bytes: int
    width: int


class Model:
    def __init__(self, module: nn.Module, inputs: Iterable[Tensor] = ()) -> None:
        if not isinstance(module, nn.Module):
            raise UsageError(f"The model must be a torch.nn.Module, not a {type(module).__name__}.")
        self.module = module
        self.modules = dict(module.named_modules())
        self.parameters = [p for p in module.parameters() if not nn.parameter.is_lazy(p)]
        self.trainable: list[Tensor] = [parameter for parameter in self.parameters if parameter.requires_grad]
        places = dict.fromkeys(tensor.device for tensor in (*self.parameters, *inputs))
        self.devices = [device for device in places if device.type != "meta"] or [torch.device("cpu")]
        self.device = next((device for device in self.devices if device.type != "cpu"), self.devices[0])

    @classmethod
    def at_rest(cls, module: nn.Module, inputs: Iterable[Tensor] = ()) -> "Model":
        """For use outside a forward. After one with no backward, FSDP shows copies in place of parameters."""
        inputs = list(inputs)
        model = cls(module, inputs)
        if not model.is_sharded:
            return model
        for sharded in model._fsdp_modules():
            sharded.reshard()
        return cls(module, inputs)

    def _fsdp_modules(self) -> list[Any]:
        kind = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ())
        return [module for module in self.modules.values() if isinstance(module, kind)]

    @functools.cached_property
    def is_sharded(self) -> bool:
        fsdp = sys.modules.get("torch.distributed.fsdp")
        if fsdp and any(
            isinstance(module, fsdp.FullyShardedDataParallel) for module in self.modules.values()
        ):
            raise UsageError(
                "dryfit does not split batches under FullyShardedDataParallel. Use `fully_shard`."
            )
        is_sharded = bool(self._fsdp_modules())
        if any(_is_tensor_parallel(parameter, is_sharded) for parameter in self.parameters):
            raise UsageError(
                "dryfit does not split batches under tensor parallelism, whose ranks would have to make the "
                "same pieces. Use one device, DDP or FSDP2."
            )
        return is_sharded

    @functools.cached_property
    def pretrained(self) -> list[Any]:
        """The Hugging Face models inside, outermost first."""
        base = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
        return [module for module in self.modules.values() if isinstance(module, base)]

    @property
    def is_causal(self) -> bool:
        """Whether its own loss shifts the labels by one."""
        if not self.pretrained or getattr(self.pretrained[0].config, "is_encoder_decoder", False):
            return False
        names = " ".join(kind.__name__ for kind in type(self.pretrained[0]).__mro__)
        kinds = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")
        return any(kind in names for kind in kinds) and "XLNet" not in names and "XLMWith" not in names

    @property
    def has_relative_positions(self) -> bool:
        names = ("rope_parameters", "rope_theta", "relative_attention_num_buckets")
        return bool(self.pretrained) and any(getattr(self.pretrained[0].config, name, None) for name in names)

    @property
    def hookable(self) -> list[nn.Module]:
        """TorchScript's modules take no hooks."""
        return [module for module in self.modules.values() if not isinstance(module, torch.jit.ScriptModule)]

    @functools.cached_property
    def tables(self) -> dict[str, nn.Embedding | nn.EmbeddingBag]:
        return {name: m for name, m in self.modules.items() if isinstance(m, nn.Embedding | nn.EmbeddingBag)}

    @property
    def renormalized(self) -> dict[Tensor, str]:
        """Tables with `max_norm`: a lookup rewrites the rows that it reads, and a second changes nothing."""
        tables = ((name, table) for name, table in self.tables.items() if table.max_norm is not None)
        return {weight: name for name, table in tables for weight in table.parameters(recurse=False)}

    def size(self) -> Size:
        tables = self.tables.values()
        looked_up = {id(table.weight) for table in tables}
        looked_up -= {id(module.weight) for module in self.modules.values() if type(module) is nn.Linear}
        return Size(
            modules=len(self.modules),
            dense_weights=sum(p.numel() for p in self.parameters if id(p) not in looked_up),
            weight_bytes=total_bytes(self.parameters),
            gradient_bytes=total_bytes(self.trainable),
            width=max((table.embedding_dim for table in tables), default=1024),
        )

    def obstacle(self) -> str | None:
        """Why a row's output, or its gradient, depends on the other rows."""
        for name, module in self.modules.items():
            if uses_batch_statistics(module):
                return (
                    f"`{name or 'the model'}` is a {type(module).__name__} that normalises over all rows. "
                    "Put the BatchNorm layers in eval mode, with running statistics, or use GroupNorm."
                )
        for name, table in self.tables.items() if torch.is_grad_enabled() else ():
            if table.scale_grad_by_freq and any(weight.requires_grad for weight in table.parameters()):
                return (
                    f"`{name or 'the model'}` divides each word's gradient by its count in all rows. "
                    "Set `scale_grad_by_freq=False`."
                )
        for weight, name in self.renormalized.items():
            others = (module for key, module in self.modules.items() if key not in self.tables)
            if any(tied is weight for module in others for tied in module.parameters(recurse=False)):
                return (
                    f"`{name}` shortens the vectors that any row looks up, and another layer shares them. "
                    "Set `max_norm=None`, and renormalise after the optimizer's step."
                )
        return None

    @contextlib.contextmanager
    def trial(self, *, as_compiled: bool = False) -> Iterator[None]:
        """For a forward that is no part of training. Random streams, buffers and metrics stay the same."""
        mode = contextlib.nullcontext() if as_compiled else uncompiled()
        metrics = Metrics(self.modules)
        with mode, Randomness(self.devices).replayed(), Buffers(self.modules).replayed(), own_weight_casts():
            try:
                yield
            finally:
                metrics.restore()


def _is_tensor_parallel(parameter: Any, is_sharded: bool) -> bool:
    """FSDP's own dimensions of the mesh come first: any that replicate, and then one that shards."""
    placements = getattr(parameter, "placements", None)
    if placements is None:
        return False
    shards = (dim for dim, placement in enumerate(placements, 1) if not placement.is_replicate())
    taken = next(shards, len(placements)) if is_sharded else 0
    return any(size > 1 for size in parameter.device_mesh.shape[taken:])


def total_bytes(tensors: Iterable[Tensor | None]) -> int:
    """Of this rank's shards. A sparse tensor counts for nothing."""
    shards = (local(tensor) for tensor in tensors if tensor is not None)
    return sum(shard.nbytes for shard in shards if shard.layout is torch.strided)


def local(tensor: Tensor) -> Tensor:
    if not hasattr(tensor, "to_local"):
        return tensor
    with torch.no_grad():
        return tensor.to_local()  # type: ignore[no-any-return]
