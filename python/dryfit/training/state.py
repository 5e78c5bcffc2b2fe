"""What a forward depends on besides its inputs and weights: random streams, autocast, buffers and modes."""

import contextlib
import os
import random
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from dryfit._torch_private.autograd import own_buffers, uses_batch_statistics

# A bigger buffer is a table or a queue, and too dear to copy at every call.
_MAX_SNAPSHOT_BYTES = 1 << 18


def values_are_invented(device: torch.device) -> bool:
    """In a rehearsal, checks that compare computed numbers would fail on the stand-ins."""
    return device.type == "cuda" and os.environ.get("DRYFIT") == "1"


class Randomness:
    """Where the global random streams stand: PyTorch's, Python's and NumPy's."""

    def __init__(self, devices: Sequence[torch.device]) -> None:
        self._devices = devices
        self._torch = [torch.get_rng_state()]
        self._torch += [torch.get_device_module(d).get_rng_state(d) for d in devices if d.type != "cpu"]
        self._python = random.getstate()
        numpy = sys.modules.get("numpy.random")
        self._numpy = numpy.get_state() if numpy else None

    def restore(self) -> None:
        torch.set_rng_state(self._torch[0])
        for device, state in zip((d for d in self._devices if d.type != "cpu"), self._torch[1:], strict=True):
            torch.get_device_module(device).set_rng_state(state, device)
        random.setstate(self._python)
        if self._numpy:
            sys.modules["numpy.random"].set_state(self._numpy)

    def has_moved(self) -> bool:
        """Whether PyTorch's have. Models draw from the others for LayerDrop even where it is off."""
        return not all(map(torch.equal, self._torch, Randomness(self._devices)._torch))

    def has_any_moved(self) -> bool:
        now = Randomness(self._devices)
        numpy = [state and (state[1].tobytes(), *state[2:]) for state in (self._numpy, now._numpy)]
        return self.has_moved() or now._python != self._python or numpy[0] != numpy[1]

    @contextlib.contextmanager
    def replayed(self) -> Iterator[None]:
        now = Randomness(self._devices)
        self.restore()
        try:
            yield
        finally:
            now.restore()


class Autocast:
    def __init__(self, devices: Sequence[torch.device]) -> None:
        kinds = sorted({"cpu", *(device.type for device in devices)})
        self.key = tuple(
            (kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)) for kind in kinds
        )
        self._cache = torch.is_autocast_cache_enabled()
        self.is_on = any(enabled for _, _, enabled in self.key)

    @contextlib.contextmanager
    def replayed(self, *, enabled: bool = True) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for kind, dtype, was_enabled in self.key:
                stack.enter_context(torch.autocast(kind, dtype, was_enabled and enabled, self._cache))
            yield


@contextlib.contextmanager
def own_weight_casts() -> Iterator[None]:
    """Pieces that shared autocast's copies of the weights would add their gradients in half precision."""
    torch.clear_autocast_cache()
    try:
        yield
    finally:
        torch.clear_autocast_cache()


class Buffers:
    """A model's buffers as they are now. Unless `deep`, big ones are not copied until they are needed."""

    def __init__(self, modules: dict[str, nn.Module], *, deep: bool = False) -> None:
        self._saved = [
            (f"{prefix}.{name}".lstrip("."), own_buffers(module), name, _snapshot(buffer, deep))
            for prefix, module in modules.items()
            for name, buffer in own_buffers(module).items()
            if buffer is not None and not nn.parameter.is_lazy(buffer)
        ]

    def changed(self) -> str | None:
        """The name of a floating-point buffer whose values are no longer the same. Integers are counters."""
        for label, table, name, saved in self._saved:
            now = table.get(name)
            is_comparable = now is not None and now.shape == saved.shape and now.is_floating_point()
            if is_comparable and not values_are_invented(saved.device) and not _is_same(now, saved):
                return label
        return None

    def restore(self) -> None:
        for _, table, name, saved in self._saved:
            if (now := table.get(name)) is not None and now.shape == saved.shape and not _is_expanded(now):
                now.data.copy_(saved)

    @contextlib.contextmanager
    def replayed(self) -> Iterator[None]:
        """The model works on copies, so nothing is updated twice."""
        real = [table.get(name) for _, table, name, _ in self._saved]
        try:
            for _, table, name, saved in self._saved:
                table[name] = saved.clone()
            yield
        finally:
            for (_, table, name, saved), buffer in zip(self._saved, real, strict=True):
                # One that changed its shape is a cache, and the module remembers having grown it.
                if (now := table.get(name)) is not None and now.shape == saved.shape:
                    table[name] = buffer


def _snapshot(buffer: Tensor, deep: bool) -> Tensor:
    is_small = buffer.numel() * buffer.element_size() <= _MAX_SNAPSHOT_BYTES
    return buffer.detach().clone() if deep or is_small else buffer.detach()


def _is_expanded(buffer: Tensor) -> bool:
    """Then nothing can write to it."""
    steps = buffer.stride() if buffer.layout is torch.strided else ()
    return any(step == 0 and size > 1 for step, size in zip(steps, buffer.shape, strict=False))


def _is_same(now: Any, saved: Tensor) -> bool:
    return now.layout is not torch.strided or bool(((now == saved) | (now.isnan() & saved.isnan())).all())


class Metrics:
    """What a model's torchmetrics have counted so far. They don't keep it in buffers."""

    def __init__(self, modules: dict[str, nn.Module]) -> None:
        kind = getattr(sys.modules.get("torchmetrics"), "Metric", ())
        metrics: list[Any] = [module for module in modules.values() if isinstance(module, kind)]
        self._saved = [
            (metric, {**vars(metric), **_copied(metric.metric_state)})
            for metric in metrics
            if hasattr(metric, "metric_state")
        ]

    def restore(self) -> None:
        for metric, saved in self._saved:
            vars(metric).update({**saved, **_copied({name: saved[name] for name in metric.metric_state})})


def _copied(counts: dict[str, Any]) -> dict[str, Any]:
    """Each is a tensor that is added to, or a list that is appended to."""
    return {
        name: value.clone() if isinstance(value, Tensor) else list(value) for name, value in counts.items()
    }


@contextlib.contextmanager
def without_dropout(modules: dict[str, nn.Module], *, in_eval_mode: bool = False) -> Iterator[None]:
    """Sets every dropout rate that a module holds to 0. A rate written in the code needs `in_eval_mode`."""
    changed: list[tuple[nn.Module, str, Any]] = []
    for module in modules.values():
        kind = type(module).__name__.lower()
        for name, value in vars(module).items():
            is_rate = "drop" in name or (name == "p" and ("drop" in kind or "stochastic" in kind))
            if is_rate and isinstance(value, float) and 0 < value < 1:
                changed.append((module, name, value))
        # cuDNN refuses an RNN's backward in eval mode.
        if in_eval_mode and not uses_batch_statistics(module) and not isinstance(module, nn.RNNBase):
            changed.append((module, "training", module.training))
    try:
        for module, name, value in changed:
            setattr(module, name, type(value)(0))
        yield
    finally:
        for module, name, value in changed:
            setattr(module, name, value)


@contextlib.contextmanager
def uncompiled() -> Iterator[None]:
    """Keeps our hooks and trial shapes out of what `torch.compile` records."""
    is_loaded = "torch._dynamo" in sys.modules
    with torch.compiler.set_stance("force_eager") if is_loaded else contextlib.nullcontext():
        yield


@contextlib.contextmanager
def swapped(owner: object, name: str, value: object) -> Iterator[None]:
    """Shadows an attribute on one instance."""
    own = vars(owner)
    before = {name: own[name]} if name in own else {}
    own[name] = value
    try:
        yield
    finally:
        del own[name]
        own.update(before)
