"""What a kernel is written with. Running one does no arithmetic: each operator adds an LLVM instruction.

So Python's own loops and conditions unroll and specialise a kernel, and those of `Code` run inside it.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from llvmlite import ir

LANES = 16  # floats in a vector: one cache line, which LLVM splits over as many registers as it takes
INTEGER, FLOAT = ir.IntType(64), ir.FloatType()
ADDRESS = FLOAT.as_pointer()


def _operator(on_integers: str, on_floats: str, reflected: bool = False) -> Any:
    def apply(self: "Value", other: "Operand") -> "Value":
        left, right = self.code.alike(*((other, self) if reflected else (self, other)))
        name = on_integers if left.type == INTEGER else on_floats
        # Only `contract`, which fuses a product with a sum: a NaN has to stay one for the trainer to see it.
        options = {} if left.type == INTEGER else {"flags": ["contract"]}
        return Value(self.code, getattr(self.code.builder, name)(left, right, **options))

    return apply


class Value:
    """An int64, a float32, a vector of them or a truth value."""

    def __init__(self, code: "Code", raw: Any) -> None:
        self.code, self.raw = code, raw

    __add__ = __radd__ = _operator("add", "fadd")
    __mul__ = __rmul__ = _operator("mul", "fmul")
    __sub__, __rsub__ = _operator("sub", "fsub"), _operator("sub", "fsub", reflected=True)
    __floordiv__, __mod__ = _operator("sdiv", ""), _operator("srem", "")  # for numbers from 0 up
    __rfloordiv__ = _operator("sdiv", "", reflected=True)
    __truediv__, __rtruediv__ = _operator("", "fdiv"), _operator("", "fdiv", reflected=True)

    def __lt__(self, other: "Operand") -> "Value":
        return self._compare("<", other)

    def __gt__(self, other: "Operand") -> "Value":
        return self._compare(">", other)

    def __and__(self, other: "Value") -> "Value":
        return Value(self.code, self.code.builder.and_(self.raw, other.raw))

    def __bool__(self) -> bool:
        raise TypeError("A value is known only when the kernel runs; use `Code.when` or `Code.where`.")

    def at_most(self, limit: "Operand") -> "Value":
        return self.code.where(self > limit, limit, self)

    def at_least(self, limit: "Operand") -> "Value":
        return self.code.where(self < limit, limit, self)

    def sqrt(self) -> "Value":
        kind, builder = self.raw.type, self.code.builder
        name = f"llvm.sqrt.v{kind.count}f32"
        function = builder.module.declare_intrinsic(name, fnty=ir.FunctionType(kind, [kind]))
        return Value(self.code, builder.call(function, [self.raw]))

    def low_bits_as_exponent(self) -> "Value":
        """The floats whose exponent fields are these floats' lowest bits."""
        kind, builder = self.raw.type, self.code.builder
        bits = builder.bitcast(self.raw, ir.VectorType(ir.IntType(32), kind.count))
        return Value(self.code, builder.bitcast(builder.shl(bits, bits.type([23] * kind.count)), kind))

    def _compare(self, sign: str, other: "Operand") -> "Value":
        left, right = self.code.alike(self, other)
        compare = self.code.builder.icmp_signed if left.type == INTEGER else self.code.builder.fcmp_ordered
        return Value(self.code, compare(sign, left, right))


Operand = Value | int | float


class Pointer:
    """The address of float32s. Adding to it counts floats."""

    def __init__(self, code: "Code", raw: Any) -> None:
        self.code, self.raw = code, raw

    def __add__(self, offset: Value | int) -> "Pointer":
        return Pointer(self.code, self.code.builder.gep(self.raw, [self.code.raw(offset)]))

    def scalar(self) -> Value:
        return Value(self.code, self.code.builder.load(self.raw))

    def load(self, lanes: int = LANES) -> Value:
        return Value(self.code, self.code.builder.load(self._to(ir.VectorType(FLOAT, lanes)), align=4))

    def store(self, vector: Value) -> None:
        self.code.builder.store(vector.raw, self._to(vector.raw.type), align=4)

    def add(self, vector: Value) -> None:
        self.store(self.load(vector.raw.type.count) + vector)

    def _to(self, kind: Any) -> Any:
        return self.code.builder.bitcast(self.raw, kind.as_pointer())


@dataclass(frozen=True)
class Array:
    """A tensor, as a kernel sees it. An index may leave out the last axes."""

    start: Pointer
    shape: list[Value]
    strides: list[Value]

    def __getitem__(self, index: Value | int | tuple[Value | int, ...]) -> Pointer:
        place = self.start
        for position, stride in zip(
            index if isinstance(index, tuple) else (index,), self.strides, strict=False
        ):
            place += position * stride
        return place


class Variable:
    """Carries a value from one turn of a loop to the next."""

    def __init__(self, first: Value) -> None:
        self._code, builder = first.code, first.code.builder
        with builder.goto_entry_block():  # only from there does LLVM move it into a register
            self._slot = builder.alloca(first.raw.type)
        self.value = first

    @property
    def value(self) -> Value:
        return Value(self._code, self._code.builder.load(self._slot))

    @value.setter
    def value(self, value: Value) -> None:
        self._code.builder.store(value.raw, self._slot)


class Code:
    """The body of one function, as far as it is written."""

    # In a stage of a kernel: which task this is, of how many, and a number below `torch.get_num_threads()`
    # that no other running task has.
    task: Value
    tasks: Value
    thread: Value

    def __init__(self, function: Any) -> None:
        entry, body = function.append_basic_block(), function.append_basic_block()
        self.builder = ir.IRBuilder(entry)
        self.builder.branch(body)
        self.builder.position_at_end(body)

    def range(self, start: Value | int, stop: Value | int, step: Value | int = 1) -> Iterator[Value]:
        """A loop inside the kernel. Python runs its body once, and must not break out of it."""
        builder, index = self.builder, Variable(Value(self, self.raw(start)))
        test, body, after = (builder.append_basic_block() for _ in range(3))
        builder.branch(test)
        builder.position_at_end(test)
        builder.cbranch((index.value < stop).raw, body, after)
        builder.position_at_end(body)
        yield index.value
        index.value += step
        builder.branch(test)
        builder.position_at_end(after)

    def share(self, total: Value) -> tuple[Value, Value]:
        """The start and end of this task's even part of `total`."""
        return self.task * total // self.tasks, (self.task + 1) * total // self.tasks

    def when(self, condition: Value) -> Any:
        """A `with` block that runs only if `condition` holds."""
        return self.builder.if_then(condition.raw)

    def where(self, condition: Value, chosen: Any, otherwise: Any) -> Any:
        """One of two values or pointers."""
        return self.wrap(self.builder.select(condition.raw, *self.alike(chosen, otherwise)))

    def zeros(self, lanes: int = LANES) -> Value:
        return Value(self, ir.VectorType(FLOAT, lanes)(None))

    def call(self, address: Value | int, *arguments: Pointer | Value | int) -> None:
        """Call a `routine`."""
        raw = [self.raw(argument) for argument in arguments]
        kind = ir.FunctionType(ir.VoidType(), [argument.type for argument in raw])
        self.builder.call(self.builder.inttoptr(self.raw(address), kind.as_pointer()), raw)

    def wrap(self, raw: Any) -> Any:
        return (Pointer if raw.type == ADDRESS else Value)(self, raw)

    def raw(self, operand: Pointer | Operand) -> Any:
        if isinstance(operand, Pointer | Value):
            return operand.raw
        return (INTEGER if isinstance(operand, int) else FLOAT)(operand)

    def alike(self, *operands: Pointer | Operand) -> list[Any]:
        """The operands in one type: integers become floats beside floats, and vectors beside vectors."""
        raws, builder = [self.raw(operand) for operand in operands], self.builder
        if any(raw.type != INTEGER for raw in raws):
            raws = [builder.sitofp(raw, FLOAT) if raw.type == INTEGER else raw for raw in raws]
        for kind in {raw.type for raw in raws if isinstance(raw.type, ir.VectorType)}:
            raws = [raw if raw.type == kind else self._spread(raw, kind) for raw in raws]
        return raws

    def _spread(self, scalar: Any, kind: Any) -> Any:
        first = self.builder.insert_element(kind(ir.Undefined), scalar, ir.IntType(32)(0))
        return self.builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), kind.count)(None))
