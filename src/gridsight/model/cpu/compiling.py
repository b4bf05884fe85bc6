"""Compiling traced functions for this processor, and running them on torch's own threads."""

import ctypes
import inspect
import itertools
import struct
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
from llvmlite import binding, ir

from gridsight.model.cpu.tracing import ADDRESS, FLOAT, INTEGER, Array, Code, Pointer, Value

_ENGINES: list[Any] = []  # each owns the memory of its function


@cache
def processor() -> tuple[str, dict[str, bool]]:
    """LLVM's name for this processor, and which instruction sets it has."""
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    return binding.get_host_cpu_name(), binding.get_host_cpu_features()


@cache
def _parallel_for() -> Any:
    """`at::parallel_for`, from torch's stable C interface. A second pool would fight its threads."""
    library = ctypes.CDLL("torch_cpu.dll" if sys.platform == "win32" else torch._C.__file__)
    function = library.torch_parallel_for
    function.argtypes = [ctypes.c_int64] * 3 + [ctypes.c_void_p] * 2
    return function


def _compile(kinds: list[Any], write: Callable[..., None]) -> int:
    """The address of a function with arguments of these LLVM types, whose body `write` traces."""
    name, features = processor()
    function = ir.Function(ir.Module(), ir.FunctionType(ir.VoidType(), kinds), "function")
    code = Code(function)
    write(code, *map(code.wrap, function.args))
    code.builder.ret_void()
    machine = binding.Target.from_triple(binding.get_process_triple()).create_target_machine(
        name, ",".join("-+"[present] + feature for feature, present in features.items()), jit=True
    )
    module = binding.parse_assembly(str(function.module))
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    # The first level is enough for code that is already unrolled and in vectors, and takes least time.
    tuning = binding.create_pipeline_tuning_options(speed_level=1)
    tuning.loop_unrolling = tuning.loop_vectorization = tuning.loop_interleaving = False
    passes = binding.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(module, passes)
    _ENGINES.append(engine := binding.create_mcjit_compiler(module, machine))
    engine.finalize_object()
    return engine.get_function_address(function.name)


def routine(write: Callable[..., None]) -> Callable[..., int]:
    """Marks a function that kernels call: `write(code, *pointers and integers, *constants)`.

    Its parameters' annotations tell which are which. Given the constants, the result returns its address.
    """
    kinds = {Pointer: ADDRESS, Value: INTEGER}
    annotations = [parameter.annotation for parameter in inspect.signature(write).parameters.values()]
    types = [kinds[annotation] for annotation in annotations if annotation in kinds]
    return cache(lambda *constants: _compile(types, lambda *traced: write(*traced, *constants)))


class Kernel:
    """Stages that run one after another, each as independent tasks: `stage(code, ...)` is one task's work.

    A stage takes those of the kernel's arguments that it names. One annotated `Array` is a float32 CPU
    tensor, a `Value` is an int or a float, and any other is a constant that the code is compiled for.
    Nothing checks a kernel's reads and writes, so its caller answers for shapes and strides.
    """

    def __init__(self, *stages: Callable[..., None]) -> None:
        self._stages = {stage: list(inspect.signature(stage).parameters.values())[1:] for stage in stages}
        kinds = {each.name: each.annotation for parameters in self._stages.values() for each in parameters}
        self._arrays = [name for name in kinds if kinds[name] is Array]
        self._values = [name for name in kinds if kinds[name] is Value]
        self._constants = [name for name in kinds if kinds[name] not in (Array, Value)]
        self._compiled: dict[tuple[Any, ...], tuple[struct.Struct, list[int]]] = {}

    def __call__(self, *tasks: int, **arguments: Any) -> None:
        """Run each stage as that many `tasks`."""
        words = [arguments[name] for name in self._values]
        for name in self._arrays:
            tensor = arguments[name]
            if tensor.dtype is not torch.float32 or not tensor.is_cpu:
                raise TypeError(
                    f"`{name}` must be float32 on the CPU, not {tensor.dtype} on {tensor.device}."
                )
            words += (tensor.data_ptr(), *tensor.shape, *tensor.stride())
        key = (len(words), *[arguments[name] for name in self._constants])
        if key not in self._compiled:
            layout = struct.Struct(
                "qq" + "".join("f4x" if isinstance(word, float) else "q" for word in words)
            )
            kinds = [INTEGER, INTEGER, INTEGER.as_pointer()]
            writers = [partial(self._trace, stage, arguments) for stage in self._stages]
            self._compiled[key] = layout, [_compile(kinds, write) for write in writers]
        layout, addresses = self._compiled[key]
        shared, threads = (ctypes.c_int64 * (2 + len(words)))(), torch.get_num_threads()
        layout.pack_into(shared, 0, 0, 0, *words)
        for count, address in zip(tasks, addresses, strict=True):
            shared[0], shared[1] = 0, count  # the next task to draw, and their number
            _parallel_for()(0, min(count, threads), 1, address, shared)

    def _trace(
        self, stage: Any, examples: dict[str, Any], code: Code, thread: Value, _: Value, shared: Value
    ) -> None:
        places = itertools.count(1)

        def read(kind: Any = INTEGER) -> Any:
            word = code.builder.gep(shared.raw, [INTEGER(next(places))])
            return code.wrap(code.builder.load(code.builder.bitcast(word, kind.as_pointer())))

        code.thread, code.tasks, traced = thread, read(), dict(examples)
        for name in self._values:
            traced[name] = read(FLOAT if isinstance(examples[name], float) else INTEGER)
        for name in self._arrays:
            axes = examples[name].shape
            traced[name] = Array(read(ADDRESS), [read() for _ in axes], [read() for _ in axes])
        with _each_task(code, shared.raw):
            stage(code, *(traced[parameter.name] for parameter in self._stages[stage]))


@contextmanager
def _each_task(code: Code, counter: Any) -> Iterator[None]:
    """Threads draw tasks from one counter, so that a slow or busy core holds no other back."""
    builder = code.builder
    draw, work, done = (builder.append_basic_block() for _ in range(3))
    builder.branch(draw)
    builder.position_at_end(draw)
    code.task = Value(code, builder.atomic_rmw("add", counter, INTEGER(1), "monotonic"))
    builder.cbranch((code.task < code.tasks).raw, work, done)
    builder.position_at_end(work)
    yield
    builder.branch(draw)
    builder.position_at_end(done)
