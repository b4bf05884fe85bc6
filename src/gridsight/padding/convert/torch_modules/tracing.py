"""Recording a module's forward pass faithfully, or not at all.

Plain torch.fx silently freezes `self.training`, optional arguments, random numbers and `no_grad` blocks, and
turns `x += y` into a copy. This tracer records each of them, guards it, or refuses.
"""

import inspect
import pickle
import random
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, fx, nn
from torch.fx.proxy import Attribute, TraceError
from torch.utils._pytree import tree_leaves, tree_map_only

from gridsight.errors import InputError
from gridsight.padding.convert.torch_modules.effects import Effects
from gridsight.padding.convert.torch_modules.modules import is_leaf, private_copy, why_sealed
from gridsight.padding.convert.torch_modules.runtime import ByMode, require, update

# Keys of `node.meta`. The first two are there only with an example.
SHAPE = "gridsight_shape"  # of a tensor
FIXED = "gridsight_fixed"  # the value of a node that depends on sizes alone
PLACE = "gridsight_place"  # the module whose forward made the node

_SIZE_READS = ("shape", "size", "ndim", "dim", "numel", "dtype", "is_floating_point")
_CONSTANT = "_tensor_constant"  # how torch.fx names the tensors that forward makes from nothing


class Traces(NamedTuple):
    model: nn.Module  # a private copy, which the graphs refer to
    readers: tuple[str, ...]  # the modules whose forward reads `training`
    graphs: dict[tuple[bool, ...], fx.Graph]  # by the readers' flags; the present mode comes first


def trace(model: nn.Module, example: Any) -> Traces:
    """Trace `model` as it is and, if that matters, wholly in training and wholly in evaluation mode."""
    if reason := why_sealed(model):
        raise InputError(f"Cannot trace {type(model).__name__}: it {reason}. Convert it without that")
    inputs = example if example is None or type(example) is tuple else (example,)
    model = private_copy(model)
    present = {name: module.training for name, module in model.named_modules()}
    graph, readers = _trace_once(model, inputs, {})
    runs = [(present, graph)]
    for mode in (False, True):
        flags = {name: m.training if is_leaf(m) and name else mode for name, m in model.named_modules()}
        if readers and flags != present:
            with suppress(InputError):  # the converted module then refuses that mode
                graph, read = _trace_once(model, inputs, flags)
                runs.append((flags, graph))
                readers |= read
    names = tuple(sorted(readers))
    graphs: dict[tuple[bool, ...], fx.Graph] = {}
    for flags, graph in runs:
        graphs.setdefault(tuple(flags[name] for name in names), graph)
    return Traces(model, names, graphs)


def _trace_once(
    model: nn.Module, inputs: tuple[Any, ...] | None, flags: dict[str, bool]
) -> tuple[fx.Graph, set[str]]:
    with _in_modes(model, flags):
        expected = None if inputs is None else _run_original(model, inputs)
        state = _state(model)
        try:
            with _same_random_numbers(), _watching_modes() as read, torch.enable_grad():
                tracer = _Tracer(model, inputs)
                graph = tracer.trace(model)
            _check_faithful(model, graph, tracer, state, expected)
        except Exception as error:
            raise InputError(f"Cannot trace {type(model).__name__}{_whereabouts(error)}: {error}") from error
    return graph, {name for name, module in model.named_modules() if id(module) in read}


def _run_original(model: nn.Module, inputs: tuple[Any, ...]) -> Any:
    scratch = private_copy(model)
    try:
        with _same_random_numbers(), torch.no_grad():
            return scratch(*tree_map_only(Tensor, torch.clone, inputs))
    except Exception as error:
        raise InputError(f"{type(model).__name__} fails on the example: {error}") from error


def _check_faithful(model: nn.Module, graph: fx.Graph, tracer: "_Tracer", state: Any, expected: Any) -> None:
    if changed := [name for name, mark in _state(model).items() if state.get(name) != mark]:
        raise TraceError(f"forward changes {changed[0]}, which a traced module would not do")
    effects = Effects(model, graph)
    for node in graph.find_nodes(op="get_attr"):
        if str(node.target).startswith(_CONSTANT) and effects.surely_written(node):
            raise TraceError("forward writes into a tensor of fixed size that it makes. Use x.new_zeros(...)")
    if tracer.runner is not None:
        got, wanted = (
            [t for t in tree_leaves(tree) if isinstance(t, Tensor)] for tree in (tracer.output, expected)
        )
        try:
            torch.testing.assert_close(got, wanted, equal_nan=True)
        except AssertionError:
            raise TraceError("its trace gives another output than it does on the example") from None


def _whereabouts(error: Exception) -> str:
    """The last line of the user's own code that ran."""
    libraries = (Path(torch.__file__).parent, Path(__file__).parents[2])
    for frame in traceback.extract_tb(error.__traceback__)[::-1]:
        if frame.line and not any(Path(frame.filename).is_relative_to(folder) for folder in libraries):
            return f" at {frame.filename}, line {frame.lineno} (`{frame.line}`)"
    return ""


def _state(model: nn.Module) -> dict[str, Any]:
    """A mark for each attribute, which changes when forward assigns to it or adds to it."""

    def mark(value: Any) -> Any:
        if isinstance(value, Tensor):
            return id(value), None if value.is_inference() else value._version
        if isinstance(value, list | dict | set):
            return id(value), [id(each) for each in (value.values() if isinstance(value, dict) else value)]
        return value if isinstance(value, int | float | str) else id(value)

    generators = {
        "Python's random generator": hash(random.getstate()),
        "numpy's random generator": pickle.dumps(np.random.get_state()),
    }
    return generators | {
        f"{path or 'self'}.{name}": (mark(value),)
        for path, module in model.named_modules()
        for name, value in (module._buffers | vars(module)).items()
        if not name.startswith(_CONSTANT)
    }


@contextmanager
def _in_modes(model: nn.Module, flags: dict[str, bool]) -> Iterator[None]:
    before = {name: model.get_submodule(name).training for name in flags}
    try:
        for name, flag in flags.items():
            model.get_submodule(name).training = flag
        yield
    finally:
        for name, flag in before.items():
            model.get_submodule(name).training = flag


@contextmanager
def _same_random_numbers() -> Iterator[None]:
    """Leave the caller's generators where they were, so that two runs also draw the same numbers."""
    devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    with torch.random.fork_rng(devices=list(devices)):
        yield


@contextmanager
def _watching_modes() -> Iterator[set[int]]:
    """Collect the ids of the modules whose `training` is read. torch.fx patches `nn.Module` likewise."""
    read: set[int] = set()

    def get(module: nn.Module) -> bool:
        read.add(id(module))
        return vars(module)["training"] if "training" in vars(module) else module.__getattr__("training")  # type: ignore[return-value]

    nn.Module.training = property(get, lambda module, flag: vars(module).update(training=flag))  # type: ignore[assignment]
    try:
        yield read
    finally:
        del nn.Module.training


def _in_place(name: str) -> Callable[..., fx.Proxy]:
    return lambda proxy, operand: proxy.tracer.create_proxy(
        "call_function", update, (name, proxy, operand), {}
    )


class _Proxy(fx.Proxy):
    tracer: "_Tracer"

    __iadd__, __isub__, __imul__ = _in_place("iadd"), _in_place("isub"), _in_place("imul")
    __itruediv__, __ifloordiv__ = _in_place("itruediv"), _in_place("ifloordiv")
    __imod__, __ipow__ = _in_place("imod"), _in_place("ipow")
    __iand__, __ior__, __ixor__ = _in_place("iand"), _in_place("ior"), _in_place("ixor")
    __ilshift__, __irshift__ = _in_place("ilshift"), _in_place("irshift")

    def __getattr__(self, name: str) -> "_Attribute":
        return _Attribute(self, name)

    def __setitem__(self, key: Any, value: Any) -> None:
        self.tracer.create_proxy("call_method", "__setitem__", (self, key, value), {})

    def __int__(self) -> int:
        return int(self.tracer.fix(self))

    def __float__(self) -> float:
        return float(self.tracer.fix(self))

    def __len__(self) -> int:
        return self.tracer.fix(self.tracer.create_proxy("call_method", "__len__", (self,), {}))


class _Attribute(Attribute, _Proxy):
    pass


class _Tracer(fx.Tracer):
    """With `inputs`, it also runs each node as it records it, so that it can follow branches on sizes."""

    proxy_buffer_attributes = True

    def __init__(self, model: nn.Module, inputs: tuple[Any, ...] | None) -> None:
        super().__init__()
        self.inputs = tree_map_only(Tensor, torch.clone, inputs)
        self.output: Any = None
        self.runner = None if inputs is None else fx.Interpreter(private_copy(model), False, fx.Graph())
        self._running = False
        self._context = _context()
        self._random_state = torch.get_rng_state()

    def proxy(self, node: fx.Node) -> fx.Proxy:
        return _Proxy(node, self)

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return is_leaf(m)

    def call_module(self, m: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if self._running:
            return forward(*args, **kwargs)
        if not is_leaf(m):
            self._check_type_tests(m.forward)
        return super().call_module(m, forward, args, kwargs)

    def getattr(self, attr: str, attr_val: Any, parameter_proxy_cache: dict[str, Any]) -> Any:
        return attr_val if self._running else super().getattr(attr, attr_val, parameter_proxy_cache)

    def create_args_for_root(self, root_fn: Any, is_module: bool, concrete_args: Any = None) -> Any:
        """Optional arguments that the example leaves out take their defaults, and are held to them."""
        if isinstance(self.root, ByMode):
            root_fn = self.root.current_forward()
        self._check_type_tests(root_fn)
        signature = inspect.signature(root_fn)
        given = signature.bind_partial(None, *(self.inputs or ())).arguments
        held: dict[str, Any] = {
            name: {} if each.kind is each.VAR_KEYWORD else each.default
            for name, each in signature.parameters.items()
            if name not in given and (each.default is not each.empty or each.kind is each.VAR_KEYWORD)
        }
        held |= {name: None for name, value in given.items() if value is None}
        self._arguments = given | held
        function, (root, *proxies) = super().create_args_for_root(root_fn, is_module)
        arguments = [root]
        for proxy in proxies:
            name = proxy.node.target.lstrip("*")
            if name in held:
                require(proxy, held[name], f"the argument {name!r}")
            arguments.append(held.get(name, proxy))
        return function, arguments

    def create_node(self, *args: Any, **kwargs: Any) -> fx.Node:
        if _context() != self._context:
            raise TraceError("forward switches gradients or autocast, which a traced module would not do")
        if not torch.equal(torch.get_rng_state(), self._random_state):
            raise TraceError("forward draws random numbers that a trace would freeze. Use torch.rand_like(x)")
        node = super().create_node(*args, **kwargs)
        node.meta[PLACE] = self.scope.module_path
        if self.runner is not None:
            self._running = True
            try:
                with torch.no_grad():
                    self._run(node, self.runner)
            finally:
                self._running = False
            self._random_state = torch.get_rng_state()
        return node

    def _run(self, node: fx.Node, runner: fx.Interpreter) -> None:
        name = str(node.target)
        if node.op == "placeholder":
            value = self._arguments.get(name.lstrip("*"), ())
        elif node.op == "get_attr" and name.startswith(_CONSTANT):
            value = vars(self.root)[name].clone()
        else:
            value = runner.run_node(node)
        runner.env[node] = self.output = value
        if isinstance(value, Tensor):
            node.meta[SHAPE] = tuple(value.shape)
        elif not any(isinstance(leaf, Tensor) for leaf in tree_leaves(value)):
            read = node.args[1] if node.target is getattr else node.target
            if read in (*_SIZE_READS, "__len__") or all(FIXED in each.meta for each in node.all_input_nodes):
                node.meta[FIXED] = value

    def fix(self, proxy: fx.Proxy) -> Any:
        """The example's value for a size, which the converted module then insists on."""
        if FIXED not in proxy.node.meta:
            advice = "" if self.runner else ". If it depends on sizes alone, pass an example input"
            raise TraceError(f"the code takes its course from a tensor{advice}")
        require(proxy, proxy.node.meta[FIXED], f"a size or setting in {self.scope.module_path or 'forward'}")
        return proxy.node.meta[FIXED]

    def to_bool(self, obj: fx.Proxy) -> bool:
        return bool(self.fix(obj))

    def iter(self, obj: fx.Proxy) -> Iterator[Any]:
        return (obj[index] for index in range(len(obj)))  # type: ignore[index]

    def _check_type_tests(self, forward: Any) -> None:
        names = set(getattr(getattr(forward, "__code__", None), "co_names", ()))
        if self.runner is None and ({"isinstance", "Tensor"} <= names or "is_tensor" in names):
            raise TraceError(
                f"{forward.__qualname__} asks whether a value is a tensor, which a trace may get wrong. "
                "Pass an example input, so that the trace can be checked"
            )


def _context() -> tuple[bool, ...]:
    autocast = (torch.is_autocast_enabled(device) for device in ("cpu", "cuda"))
    return torch.is_grad_enabled(), torch.is_inference_mode_enabled(), *autocast
