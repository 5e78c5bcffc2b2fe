"""The variables and `for` iterators of running frames. Python has no public way to the iterators."""

import ctypes
import dis
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any

_WORD = ctypes.sizeof(ctypes.c_void_p)
_NEWEST_KNOWN = (3, 14)
# In a frame, before its variables.
_HEADER_WORDS = 9 if sys.version_info < (3, 14) else 10
# To a snapshot: the frame's, a variable's and the argument's.
_OWN_REFERENCES = 3
_JUMPS = {*dis.hasjrel, *dis.hasjabs}
_NEVER_FALL_THROUGH = {
    "JUMP_ABSOLUTE", "JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT",
    "RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE",
}  # fmt: skip
_ROTATIONS = {"ROT_TWO": 2, "ROT_THREE": 3, "ROT_FOUR": 4}
_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


def _has_snapshots(frame: FrameType) -> bool:
    """Before Python 3.13, a function's `f_locals` is a copy that stays on the frame."""
    return sys.version_info < (3, 13) and bool(frame.f_code.co_flags & inspect.CO_OPTIMIZED)


def variables(frame: FrameType) -> dict[str, Any]:
    if not frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        return frame.f_locals
    copy = dict(frame.f_locals)
    if _has_snapshots(frame):
        _drop_snapshot(frame)
    return copy


def _drop_snapshot(frame: FrameType) -> None:
    """It would keep this step's tensors alive through the next."""
    snapshot, code = frame.f_locals, frame.f_code
    if sys.getrefcount(snapshot) <= _OWN_REFERENCES:
        snapshot.clear()
        return
    # The script has kept `locals()`, most likely for its settings.
    arguments = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    for name, value in list(snapshot.items()):
        if name not in arguments and not isinstance(value, str | int | float | None):
            del snapshot[name]


def assign(frame: FrameType, name: str, value: object) -> None:
    frame.f_locals[name] = value
    if _has_snapshots(frame):
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))
        _drop_snapshot(frame)


@functools.cache
def _iterator_slots(code: CodeType) -> dict[int, tuple[int, ...]]:
    """For each instruction, the places on the value stack that hold the iterators of the loops around it."""
    instructions = list(dis.get_instructions(code))
    index_at = {instruction.offset: index for index, instruction in enumerate(instructions)}
    # A generator starts by dropping a value that releases count differently.
    prologue = [it.opname for it in instructions[:8]]
    start = prologue.index("RESUME") if "RESUME" in prologue else int(bool(code.co_flags & _SUSPENDS))
    found: dict[int, tuple[int, ...]] = {}
    waiting: list[tuple[int, int, tuple[int, ...]]] = [(start, 0, ())]
    while waiting:
        index, depth, slots = waiting.pop()
        instruction = instructions[index]
        if instruction.offset in found:
            continue
        if not 0 <= depth <= code.co_stacksize:
            return {}
        name, argument = instruction.opname, instruction.arg
        moved = argument or 0 if name in ("SWAP", "ROT_N") else _ROTATIONS.get(name, 0)
        found[instruction.offset] = slots = tuple(slot for slot in slots if slot < depth - moved)
        if instruction.opcode in _JUMPS:
            effect = dis.stack_effect(instruction.opcode, argument, jump=True)
            outer = tuple(slot for slot in slots if name != "FOR_ITER" or slot < depth - 1)
            waiting.append((index_at[instruction.argval], depth + effect, outer))
        if name not in _NEVER_FALL_THROUGH and index + 1 < len(instructions):
            if name == "FOR_ITER" and depth - 1 not in slots:
                slots += (depth - 1,)
            effect = dis.stack_effect(instruction.opcode, argument, jump=False)
            waiting.append((index + 1, depth + effect, slots))
    return found


def _slots_now(frame: FrameType) -> tuple[int, ...]:
    found = _iterator_slots(frame.f_code)
    # Inside a call, the last instruction may be one of the call's cache entries.
    offsets = range(frame.f_lasti, max(frame.f_lasti - 10, -1), -2)
    return next((found[offset] for offset in offsets if offset in found), ())


def _word(address: int) -> ctypes.c_size_t:
    return ctypes.c_size_t.from_address(address)


def _iterator_places(frame: FrameType) -> list[ctypes.c_size_t]:
    code = frame.f_code
    if sys.version_info < (3, 11):
        stack = _word(id(frame) + 8 * _WORD).value
    else:
        names = len({*code.co_varnames, *code.co_cellvars}) + len(code.co_freevars)
        stack = _word(id(frame) + 3 * _WORD).value + (_HEADER_WORDS + names) * _WORD
    return [_word(stack + slot * _WORD) for slot in _slots_now(frame)]


@functools.cache
def can_reach_iterators() -> bool:
    """Whether two known iterators are found where they should be."""
    is_known = sys.implementation.name == "cpython" and sys.version_info[:2] <= _NEWEST_KNOWN
    if not is_known or "t" in sys.abiflags or hasattr(sys, "getobjects"):
        return False
    known = [iter("x"), iter(range(1))]

    def are_found() -> bool:
        return [place.value for place in _iterator_places(sys._getframe(1))] == list(map(id, known))

    for _ in known[0]:
        for _ in known[1]:
            return are_found()
    return False


def replace_iterators(frame: FrameType, replace: Callable[[Iterator[Any]], Iterator[Any]]) -> None:
    """Swap the iterator of each `for` loop whose body the frame is running."""
    for place in _iterator_places(frame) if can_reach_iterators() else ():
        # The lowest bits mark a reference that the frame doesn't own.
        if not place.value or place.value % _WORD:
            continue
        old = ctypes.cast(place.value, ctypes.py_object).value
        if hasattr(type(old), "__next__"):
            new = replace(old)
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(new))
            place.value = id(new)
            ctypes.pythonapi.Py_DecRef(ctypes.py_object(old))
