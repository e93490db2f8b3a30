"""Reads a pickle as inert data. Nothing is imported or called, and byte strings are not fetched."""

import io
import pickle
import struct
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from shardwright.errors import InputError
from shardwright.sources import limits
from shardwright.sources.reading import shown, truncated
from shardwright.sources.stream import Allowance, Stream
from shardwright.storage.store import File

LONGEST_GLOBAL_BYTES = 256
OPERATIONS_PER_CHARGE = 256

CONSTANTS = {pickle.NONE: None, pickle.NEWTRUE: True, pickle.NEWFALSE: False}
TUPLE_LENGTHS = {pickle.EMPTY_TUPLE: 0, pickle.TUPLE1: 1, pickle.TUPLE2: 2, pickle.TUPLE3: 3}
ARGUMENTS = {
    opcode: struct.Struct(layout)
    for layout, opcodes in {
        "<B": (
            *(pickle.PROTO, pickle.BININT1, pickle.LONG1, pickle.BINGET, pickle.BINPUT),
            *(pickle.SHORT_BINUNICODE, pickle.SHORT_BINBYTES),
        ),
        "<H": (pickle.BININT2,),
        "<i": (pickle.BININT,),
        "<I": (pickle.LONG_BINGET, pickle.LONG_BINPUT, pickle.BINUNICODE, pickle.BINBYTES),
        "<Q": (pickle.FRAME, pickle.BINBYTES8, pickle.BYTEARRAY8),
        ">d": (pickle.BINFLOAT,),
    }.items()
    for opcode in opcodes
}


@dataclass(frozen=True, slots=True)
class Global:
    """A class or function that the pickle names, as `module.name`."""

    name: str


@dataclass(frozen=True, slots=True)
class Payload:
    """Where a byte string lies in the stream."""

    offset: int
    size: int


# These two have no repr or equality: a small pickle can share values into an enormous tree.
@dataclass(slots=True, eq=False, repr=False)
class Call:
    """What unpickling would have called, and the state and items it would have given the result."""

    name: str
    arguments: tuple[Any, ...]
    state: Any = None
    items: dict[Any, Any] = field(default_factory=dict)


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Persistent:
    """A reference to something stored outside the pickle."""

    id: Any


def read_pickle(
    stream: Stream | io.BytesIO,
    file: File,
    allowed_globals: Collection[str],
    allowance: Allowance,
    skips_others: bool = False,
    references: list[Persistent] | None = None,
) -> Any:
    """The value of the pickle at the stream's position, which ends up just past it.

    With `skips_others`, an object of any other class is not refused. Its contents are not held to
    the limit of nesting, so the caller must not look into it. `references` gains each Persistent.
    """
    machine = _Machine(stream, file, None if skips_others else allowed_globals, allowance)
    try:
        value = machine.run()
    except (IndexError, KeyError, UnicodeDecodeError):
        raise machine.malformed() from None
    if references is not None:
        references += machine.references
    level = [value]
    for _ in range(limits.NESTING + 1):
        children = [child for parent in level for child in _children(parent, allowed_globals)]
        allowance.spend(file, operations=len(children) // limits.NESTING)
        level = list({id(child): child for child in children}.values())
        if not level:
            return value
    raise _too_deep(file)


def _children(value: Any, classes: Collection[str]) -> Collection[Any]:
    match value:
        case tuple() | list():
            return value
        case dict():
            return value.values()
        case Call(name) if name in classes:
            return value.arguments, value.state, value.items
        case Persistent():
            return (value.id,)
    return ()


def _too_deep(file: File) -> InputError:
    return InputError(
        f"{shown(file.name)} holds a pickle nested deeper than the limit of {limits.NESTING}"
    )


class _Machine:
    """The pickle machine, for the opcodes that protocols 2 to 5 use on plain data."""

    def __init__(
        self,
        stream: Stream | io.BytesIO,
        file: File,
        allowed: Collection[str] | None,
        allowance: Allowance,
    ) -> None:
        self.allowance = allowance
        self.stream, self.file, self.allowed = stream, file, allowed
        self.stack: list[Any] = []
        self.below_marks: list[list[Any]] = []
        self.references: list[Persistent] = []
        self.memo: dict[int, Any] = {}

    def run(self) -> Any:
        while True:
            for done in range(OPERATIONS_PER_CHARGE):
                opcode = self.take(1)
                if opcode == pickle.STOP:
                    self.allowance.spend(self.file, operations=done)
                    return self.stack.pop()
                if layout := ARGUMENTS.get(opcode):
                    self.step_with(opcode, *layout.unpack(self.take(layout.size)))
                else:
                    self.step(opcode)
            self.allowance.spend(self.file, operations=OPERATIONS_PER_CHARGE)

    def step_with(self, opcode: bytes, argument: Any) -> None:
        match opcode:
            case pickle.BINPUT | pickle.LONG_BINPUT:
                self.remember(argument)
            case pickle.BINGET | pickle.LONG_BINGET:
                self.stack.append(self.memo[argument])
            case pickle.BININT | pickle.BININT1 | pickle.BININT2 | pickle.BINFLOAT:
                self.stack.append(argument)
            case pickle.LONG1:
                self.stack.append(int.from_bytes(self.take(argument), "little", signed=True))
            case pickle.SHORT_BINUNICODE | pickle.BINUNICODE:
                self.stack.append(self.take(argument).decode())
            case pickle.SHORT_BINBYTES | pickle.BINBYTES | pickle.BINBYTES8 | pickle.BYTEARRAY8:
                offset = self.stream.tell()
                if offset + argument > self.file.size:
                    raise truncated(self.file, offset + argument)
                self.stack.append(Payload(offset, argument))
                self.stream.seek(offset + argument)

    def step(self, opcode: bytes) -> None:
        stack = self.stack
        match opcode:
            case pickle.MEMOIZE:
                self.remember(len(self.memo))
            case _ if opcode in TUPLE_LENGTHS:
                stack.append(tuple([stack.pop() for _ in range(TUPLE_LENGTHS[opcode])][::-1]))
            case _ if opcode in CONSTANTS:
                stack.append(CONSTANTS[opcode])
            case pickle.MARK:
                if len(self.below_marks) == limits.NESTING:
                    raise _too_deep(self.file)
                self.below_marks.append(stack)
                self.stack = []
            case pickle.TUPLE | pickle.FROZENSET:
                marked = self.pop_mark()
                self.stack.append(tuple(marked))
            case pickle.REDUCE | pickle.NEWOBJ:
                arguments = self.checked(stack.pop(), tuple)
                stack.append(Call(self.checked(stack.pop(), Global).name, arguments))
            case pickle.BUILD:
                state = stack.pop()
                self.checked(stack[-1], Call).state = state
            case pickle.BINPERSID:
                stack.append(Persistent(stack.pop()))
                self.references.append(stack[-1])
            case pickle.STACK_GLOBAL:
                name = self.checked(stack.pop(), str)
                self.push_global(self.checked(stack.pop(), str), name)
            case pickle.GLOBAL:
                self.push_global(self.take_line(), self.take_line())
            case pickle.EMPTY_DICT:
                stack.append({})
            case pickle.EMPTY_LIST | pickle.EMPTY_SET:
                stack.append([])
            case pickle.SETITEM:
                self.set_items([stack.pop(), stack.pop()][::-1])
            case pickle.SETITEMS:
                self.set_items(self.pop_mark())
            case pickle.APPEND | pickle.APPENDS | pickle.ADDITEMS:
                values = [stack.pop()] if opcode == pickle.APPEND else self.pop_mark()
                if not isinstance(self.stack[-1], Call):
                    self.checked(self.stack[-1], list).extend(values)
            case _:
                raise self.malformed()

    def take(self, size: int) -> bytes:
        taken = self.stream.read(size)
        if len(taken) < size:
            raise InputError(f"{shown(self.file.name)} is truncated, in a pickle; copy it again")
        return taken

    def take_line(self) -> str:
        line = self.stream.readline(LONGEST_GLOBAL_BYTES)
        if not line.endswith(b"\n"):
            raise self.malformed()
        return line[:-1].decode()

    def remember(self, slot: int) -> None:
        if slot >= self.allowance.memo_entries:
            raise InputError(
                f"{shown(self.file.name)} holds a pickle past the limit of "
                f"{self.allowance.memo_entries:,} memo entries"
            )
        self.memo[slot] = self.stack[-1]

    def pop_mark(self) -> list[Any]:
        marked, self.stack = self.stack, self.below_marks.pop()
        return marked

    def push_global(self, module: str, name: str) -> None:
        dotted = f"{module}.{name}"
        if self.allowed is not None and dotted not in self.allowed:
            raise InputError(
                f"{shown(self.file.name)} holds a pickle that names {shown(dotted)}, which is no "
                "part of a plain tensor; nothing was run. Save the weights alone, as safetensors"
            )
        self.stack.append(Global(dotted))

    def set_items(self, keys_and_values: list[Any]) -> None:
        target = self.stack[-1]
        items = target.items if isinstance(target, Call) else self.checked(target, dict)
        for position in range(0, len(keys_and_values), 2):
            key, value = keys_and_values[position], keys_and_values[position + 1]
            # Hashing a nested tuple, or integers chosen to collide, has no bound. Such a key,
            # which an optimiser's state has, is replaced by one that hashes by its identity.
            items[key if isinstance(key, str | Call) else object()] = value

    def checked(self, value: Any, kind: type) -> Any:
        if not isinstance(value, kind):
            raise self.malformed()
        return value

    def malformed(self) -> InputError:
        return InputError(
            f"{shown(self.file.name)} is damaged, or is not a pickle of plain tensors "
            f"(byte {self.stream.tell():,} of the pickle)"
        )
