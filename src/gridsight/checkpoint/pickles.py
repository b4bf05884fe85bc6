"""Reading a pickle as data. Nothing that it names is imported or called: a call becomes a `Record` of itself.

Python's unpickler can be told not to import, but still allocates and recurses as a file tells it to.
"""

import pickletools
from dataclasses import dataclass, field
from typing import Any

MAX_OPERATIONS = 2_000_000  # yolov5n takes about 36,000

_LITERALS = {"BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT", "BINUNICODE", "SHORT_BINUNICODE"}
_LITERALS |= {"BINBYTES", "SHORT_BINBYTES", "BINSTRING", "SHORT_BINSTRING", "NONE"}
_CONTAINERS = {"EMPTY_DICT": dict, "EMPTY_LIST": list, "EMPTY_SET": list, "EMPTY_TUPLE": tuple}


@dataclass(eq=False, repr=False)
class Record:
    """A class or function by name or, with `arguments`, what calling it would have made."""

    name: str  # such as "models.common.Conv"
    arguments: Any = None
    state: Any = None  # for most objects, their attributes
    items: dict[Any, Any] = field(default_factory=dict)  # what was stored in it as in a dict


def read_pickle(content: bytes) -> Any:
    """Plain values, lists, tuples, dicts and `Record`s. A persistent id is a `Record` named "persistent".

    An ordered dict is a dict, and a set may be a list. Raises ValueError for a damaged pickle.
    """
    machine = _Machine()
    try:
        for count, (operation, argument, _) in enumerate(pickletools.genops(content)):
            if count > MAX_OPERATIONS:
                raise ValueError(f"it is past the limit of {MAX_OPERATIONS:,} pickle operations")
            machine.step(operation.name, argument)
        return machine.stack.pop()
    except (LookupError, TypeError, AttributeError, OverflowError):
        raise ValueError("its pickle is inconsistent") from None


class _Machine:
    def __init__(self) -> None:
        self.stack: list[Any] = []
        self.marks: list[int] = []
        self.memo: dict[int, Any] = {}

    def step(self, operation: str, argument: Any) -> None:
        stack = self.stack
        if operation in ("BINPUT", "LONG_BINPUT", "MEMOIZE"):
            self.memo[len(self.memo) if argument is None else argument] = stack[-1]
        elif operation in ("BINGET", "LONG_BINGET"):
            stack.append(self.memo[argument])
        elif operation in _LITERALS:
            stack.append(argument)
        elif operation in _CONTAINERS:
            stack.append(_CONTAINERS[operation]())
        elif operation in ("NEWTRUE", "NEWFALSE"):
            stack.append(operation == "NEWTRUE")
        elif operation == "MARK":
            self.marks.append(len(stack))
        elif operation in ("TUPLE", "FROZENSET", "TUPLE1", "TUPLE2", "TUPLE3"):
            stack.append(tuple(self._take(int(operation[-1]) if operation[-1].isdigit() else None)))
        elif operation in ("REDUCE", "NEWOBJ"):
            callee, arguments = self._take(2)
            ordered_dict = callee.name == "collections.OrderedDict"
            stack.append({} if ordered_dict else Record(callee.name, arguments))
        elif operation in ("APPEND", "APPENDS", "ADDITEMS"):
            values = self._take(1 if operation == "APPEND" else None)
            if not isinstance(stack[-1], Record):
                stack[-1].extend(values)
        elif operation in ("SETITEM", "SETITEMS"):
            flat = self._take(2 if operation == "SETITEM" else None)
            pairs = zip(flat[::2], flat[1::2], strict=True)
            # Other keys are of no use here, and hashing them can be made to take for ever.
            kept = {key: value for key, value in pairs if _is_key(key)}
            (stack[-1].items if isinstance(stack[-1], Record) else stack[-1]).update(kept)
        elif operation == "BUILD":
            state = stack.pop()
            if isinstance(stack[-1], Record):
                stack[-1].state = state
        elif operation == "BINPERSID":
            stack.append(Record("persistent", stack.pop()))
        elif operation in ("GLOBAL", "STACK_GLOBAL"):
            parts = argument.split(" ") if argument else self._take(2)
            stack.append(Record(".".join(part[:200] for part in parts)))
        elif operation in ("POP", "POP_MARK"):
            self._take(1 if operation == "POP" else None)
        elif operation not in ("PROTO", "FRAME", "STOP"):
            raise ValueError(f"its pickle uses {operation}, which torch.save does not write")

    def _take(self, count: int | None) -> list[Any]:
        """Pop `count` values or, for None, all since the last mark."""
        start = self.marks.pop() if count is None else len(self.stack) - count
        if start < 0:
            raise IndexError
        values = self.stack[start:]
        del self.stack[start:]
        return values


def _is_key(key: Any) -> bool:
    return isinstance(key, str) or (type(key) is int and abs(key) < 2**31)
