"""Records what ordinary Python code does with some integers, as a template that repeats it.

The code is given `Traced` numbers in their place. Arithmetic on one adds an instruction. Anything
else that could learn about its value, such as a comparison, `range` or `hash`, adds a guard: an
instruction that gives up unless the answer is the same again. `Traced` is no subclass of `int`, so
there is no other way to its value. If every guard holds, the code would take the same path.

runtime/native/core/template.h describes the encoding, and replays it.
"""

import math
import numbers
import operator
import struct
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

_ARITHMETIC = ("add", "sub", "mul")
_OF_REALS = ("truediv", "floor", "ceil", "trunc")
_OF_INTEGERS = ("floordiv", "mod", "lshift", "rshift", "and", "or", "xor")
_OPCODES = (
    *("input", "same size", "eq", "ne", "lt", "le"),
    *(*_ARITHMETIC, "abs", *_OF_REALS, *_OF_INTEGERS, "bit_length"),
)
_OPPOSITES = {"eq": "ne", "ne": "eq", "lt": "ge", "le": "gt", "gt": "le", "ge": "lt"}
_MIRRORED = {"gt": "lt", "ge": "le"}
_FIRST_INEXACT, _FIRST_TOO_LARGE = 2**53, 2**126  # as a double, and for a register

_HEADER, _INSTRUCTION, _FIELD = struct.Struct("<5I"), struct.Struct("<2B3H"), struct.Struct("<IHcx")


class Field(NamedTuple):
    """A place in a plan that holds a traced number."""

    offset: int
    code: str  # of the struct module
    number: "Traced"


class Trace:
    """`inputs` stand for the sizes. Those that are not varying must stay as they are."""

    def __init__(self, sizes: Sequence[int], varying: Collection[int]) -> None:
        self.is_open = True
        self._values: list[float] = []  # of the registers
        self._constants: dict[str, int] = {}  # registers, by the repr of the value
        self._instructions: dict[tuple[str, int, int], int] = {}  # targets, by opcode and operands
        inputs: list[Any] = list(sizes)
        for i, size in enumerate(sizes):
            if i in varying:
                inputs[i] = self._result(("input", i, 0), size)
            else:
                self._instructions["same size", i, self._register(size)] = 0
        self.inputs = tuple(inputs)

    def assign(self, opcode: str, left: Any, right: Any, value: float) -> "Traced":
        return self._result((opcode, self._register(left), self._register(right)), value)

    def guard(self, comparison: str, left: Any, right: Any, holds: bool) -> bool:
        opcode = comparison if holds else _OPPOSITES[comparison]
        if opcode in _MIRRORED:
            opcode, left, right = _MIRRORED[opcode], right, left
        self._instructions[opcode, self._register(left), self._register(right)] = 0
        return holds

    def encode(
        self, outputs: Sequence[Any], plan: bytes = b"", fields: Sequence[Field] = ()
    ) -> bytes:
        patches = [
            _FIELD.pack(offset, self._register(number), code.encode())
            for offset, code, number in fields
        ]
        registers = list(map(self._register, outputs))
        instructions = [self._encode(*each, target) for each, target in self._instructions.items()]
        counts = map(len, (self.inputs, self._values, instructions, patches, registers))
        start = [_HEADER.pack(*counts), *map(_encode_register, self._values)]
        end = struct.pack(f"<{len(registers)}H", *registers) + plan
        return b"".join([*start, *instructions, *patches, end])

    def _encode(self, opcode: str, left: int, right: int, target: int) -> bytes:
        operands = () if opcode in ("input", "same size") else (left, right)
        reads_integers = all([isinstance(self._values[i], int) for i in operands])
        reads_integers = reads_integers and opcode not in _OF_REALS
        return _INSTRUCTION.pack(_OPCODES.index(opcode), reads_integers, target, left, right)

    def _result(self, instruction: tuple[str, int, int], value: float) -> "Traced":
        register = self._instructions.setdefault(instruction, len(self._values))
        if register == len(self._values):
            self._values.append(value)
        return Traced(self, register, value)

    def _register(self, number: Any) -> int:
        if type(number) is Traced:
            if number.register is not None and number.trace is self:
                return number.register
            number = number.value
        register = self._constants.setdefault(repr(number), len(self._values))
        if register == len(self._values):
            self._values.append(number)
        return register


def _encode_register(value: float) -> bytes:
    if not isinstance(value, int):
        return struct.pack("<16xd8x", value)
    real = value if abs(value) < _FIRST_INEXACT else math.nan
    return value.to_bytes(16, "little", signed=True) + struct.pack("<d8x", real)


class Traced:
    """An int or a float, and the register that holds it in the template.

    Once its exact value is guarded, or its trace has ended, it acts as that plain number. So one
    that was left in some cache, which hashed it, does no harm.
    """

    __slots__ = ("register", "trace", "value")

    def __init__(self, trace: Trace, register: int, value: Any) -> None:
        self.trace, self.value = trace, value
        self.register: int | None = register

    @property
    def varies(self) -> bool:
        return self.register is not None and self.trace.is_open

    def fixed(self) -> Any:
        """The plain number. The template then works only where it is the same."""
        if self.varies:
            self.trace.guard("eq", self, self.value, True)
            self.register = None
        return self.value

    def _apply(self, opcode: str, function: Callable[[Any], Any]) -> Any:
        value = function(self.value)
        return self.trace.assign(opcode, self, self, value) if self.varies else value

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So that `isinstance` answers as it would for the plain number."""
        return type(self.value)

    def __bool__(self) -> bool:
        return operator.ne(self, 0)  # type: ignore[no-any-return]

    def __neg__(self) -> Any:
        return operator.mul(self, -1)

    def __abs__(self) -> Any:
        return self._apply("abs", abs)

    def __ceil__(self) -> Any:
        return self._apply("ceil", math.ceil)

    def __floor__(self) -> Any:
        return self._apply("floor", math.floor)

    def bit_length(self) -> Any:
        return self._apply("bit_length", int.bit_length)

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return operator.floordiv(self, other), operator.mod(self, other)

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return operator.floordiv(other, self), operator.mod(other, self)

    def __pow__(self, exponent: Any) -> Any:
        """The result's type depends on the operands' values, so a power is not recorded."""
        return self.fixed() ** fixed(exponent)

    def __rpow__(self, base: Any) -> Any:
        return fixed(base) ** self.fixed()

    def __int__(self) -> int:
        return int(fixed(self if type(self.value) is int else self._apply("trunc", int)))

    def __index__(self) -> int:
        return operator.index(self.fixed())

    def __float__(self) -> float:
        return float(self.fixed())

    def __hash__(self) -> int:
        return hash(self.fixed())

    def __repr__(self) -> str:
        return repr(self.fixed())

    def __format__(self, spec: str) -> str:
        return format(self.fixed(), spec)


def fixed(value: Any) -> Any:
    return value.fixed() if type(value) is Traced else value


def _is_recordable(name: str, values: Sequence[Any]) -> bool:
    """Whether the registers give Python's own result. `values` are the operands and it."""
    kinds = set(map(type, values))
    if kinds <= {int, bool}:
        return bool(max(map(abs, values)) < _FIRST_TOO_LARGE)
    is_plain = kinds <= {int, bool, float} and name not in _OF_INTEGERS
    return is_plain and all([abs(x) < _FIRST_INEXACT or abs(x) == math.inf for x in values])


def _binary(name: str, is_reflected: bool = False) -> Callable[[Traced, Any], Any]:
    function = getattr(operator, f"__{name}__")

    def method(own: Traced, other: Any) -> Any:
        is_traced = type(other) is Traced
        if not (is_traced or isinstance(other, numbers.Number)):
            return NotImplemented
        left, right = (other, own) if is_reflected else (own, other)
        values = [x.value if type(x) is Traced else x for x in (left, right)]
        if not (own.varies or (is_traced and other.varies)):
            return function(*values)
        try:
            value = function(*values)
        except (ArithmeticError, ValueError):  # The code could catch this, and so learn something.
            return function(fixed(left), fixed(right))
        if not _is_recordable(name, [*values, value]):
            return function(fixed(left), fixed(right))
        trace = (own if own.varies else other).trace
        return (trace.guard if name in _OPPOSITES else trace.assign)(name, left, right, value)

    return method


for _name in (*_ARITHMETIC, "truediv", *_OF_INTEGERS):
    setattr(Traced, f"__{_name}__", _binary(_name))
    setattr(Traced, f"__r{_name}__", _binary(_name, is_reflected=True))
for _name in _OPPOSITES:
    setattr(Traced, f"__{_name}__", _binary(_name))
