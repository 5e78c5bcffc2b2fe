"""Checkpoints that are mapped into memory, as by safetensors. They cost no RAM until they are read."""

import weakref
from dataclasses import dataclass, field

import torch


@dataclass(eq=False)
class Mapping:
    start: int
    untouched: torch.UntypedStorage
    """A second mapping of the file, which the script can't write to."""
    holds_weights: bool
    written: set[tuple[int, int]] = field(default_factory=set)


mappings: list[Mapping] = []


def add(mapped: torch.UntypedStorage, untouched: torch.UntypedStorage, holds_weights: bool) -> None:
    mappings.append(Mapping(mapped.data_ptr(), untouched, holds_weights))
    weakref.finalize(mapped, mappings.remove, mappings[-1])


def mapping_of(storage: torch.UntypedStorage) -> Mapping | None:
    address = storage.data_ptr()
    return next((it for it in tuple(mappings) if 0 <= address - it.start < it.untouched.nbytes()), None)


def _span(storage: torch.UntypedStorage, mapping: Mapping) -> tuple[int, int]:
    first = storage.data_ptr() - mapping.start
    return first, first + storage.nbytes()


def note_write(storage: torch.UntypedStorage) -> None:
    if mapping := mapping_of(storage):
        mapping.written.add(_span(storage, mapping))


def untouched(storage: torch.UntypedStorage) -> torch.UntypedStorage | None:
    """A storage that will always hold what this one holds now, if this one is still as in its file."""
    mapping = mapping_of(storage)
    if mapping is None:
        return None
    first, end = _span(storage, mapping)
    if any(start < end and first < stop for start, stop in tuple(mapping.written)):
        return None
    part: torch.UntypedStorage = mapping.untouched[first:end]
    return part
