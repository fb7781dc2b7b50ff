"""`compiled()` turns a function that describes a kernel into machine code, once for each set of parameters.

Machine code stays in memory: a kernel compiles in milliseconds, and a damaged object file on disk would
compute wrong values. One engine serves the process, because each further one leaks about a megabyte.
"""

from __future__ import annotations

import functools
import itertools
import time
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any

from edgefuse.core import compat, process, settings, step_clock, watch
from edgefuse.core.errors import CompileError
from edgefuse.core.garbage import collector_paused
from edgefuse.jit import residency, threads
from edgefuse.jit.launch import Kernel
from edgefuse.jit.target import Target, host

if TYPE_CHECKING:
    from edgefuse.jit.builder import Builder

Generator = Callable[..., None]  # called with a Builder, then its parameters

_kernels: dict[Hashable, Kernel | str] = {}  # or the reason why that kernel does not compile
_serial = itertools.count()


def compiled(generator: Generator, *parameters: Hashable) -> Kernel:
    """The kernel that `generator(builder, *parameters)` describes. Raises CompileError."""
    key = (generator, *parameters)
    if key not in _kernels:
        with process.lock:
            if key not in _kernels:
                _kernels[key] = _kernel_or_reason(generator, parameters)
    kernel = _kernels[key]
    if isinstance(kernel, str):
        raise CompileError(kernel)
    return kernel


def _kernel_or_reason(generator: Generator, parameters: tuple[Hashable, ...]) -> Kernel | str:
    try:
        # The IR's many objects would set off a full collection, which takes longer than the compile.
        with collector_paused(), step_clock.leaving_out():
            return _compile(generator, parameters)
    except (ImportError, OSError, RuntimeError, MemoryError) as error:
        return str(error) or type(error).__name__


def assembly(target: Target, generator: Generator, *parameters: Hashable) -> str:
    """The kernel's assembly for any CPU that LLVM knows."""
    _, module = _optimised(target, generator, parameters)
    return _machine(target).emit_assembly(module)


@watch.point("compile")
def _compile(generator: Generator, parameters: tuple[Hashable, ...]) -> Kernel:
    started = time.perf_counter()
    builder, module = _optimised(host(), generator, parameters)
    if settings.debugging(settings.LLVM_IR):
        settings.debug(settings.LLVM_IR, str(module))
    if settings.debugging(settings.ASSEMBLY):
        settings.debug(settings.ASSEMBLY, _machine(host()).emit_assembly(module.clone()))
    address = _emit(module, builder.name)
    if not address:
        raise CompileError(f"LLVM produced no code for {builder.name}")
    milliseconds = (time.perf_counter() - started) * 1e3
    settings.debug(settings.TIMINGS, f"compiled {builder.name} in {milliseconds:.1f} ms")
    return Kernel(address, tuple(builder.arguments), thread_pool())


@functools.cache
def thread_pool() -> threads.ThreadPool:
    return threads.find_pool(function_from_text)


def function_from_text(text: str, name: str) -> int:
    """Compiles LLVM IR that is no kernel, and gives the address of the function of that name in it."""
    with process.lock:
        return _emit(_parse(text, host()), name)


def _optimised(target: Target, generator: Generator, parameters: tuple[Hashable, ...]) -> tuple[Builder, Any]:
    from edgefuse.jit.builder import Builder

    builder = Builder(f"{generator.__name__.lstrip('_')}_{next(_serial)}", target)
    generator(builder, *parameters)
    module = _parse(builder.to_ir(), target)
    _optimise(module, target)
    return builder, module


# `edgefuse regress` finds the phases of a compile by the names of these three functions, and of `_compile`.
def _parse(text: str, target: Target) -> Any:
    import llvmlite.binding as llvm

    module = llvm.parse_assembly(text, compat.llvm_context(llvm))
    module.data_layout = str(_machine(target).target_data)
    module.verify()
    return module


def _optimise(module: Any, target: Target) -> None:
    """The generators vectorise and hoist by themselves, so these few passes do as well as -O3."""
    import llvmlite.binding as llvm

    passes = llvm.create_new_module_pass_manager()
    compat.add_sroa_pass(llvm, passes, module)
    passes.add_simplify_cfg_pass()
    passes.add_loop_rotate_pass()
    passes.run(module, llvm.create_pass_builder(_machine(target), llvm.create_pipeline_tuning_options()))


def _emit(module: Any, name: str) -> int:
    engine = _engine()
    engine.add_module(module)
    engine.finalize_object()
    residency.touched = True
    return int(engine.get_function_address(name))


@functools.cache
def _machine(target: Target) -> Any:
    import llvmlite.binding as llvm

    if target.triple == host().triple:  # the others would bring 10 MB of the library into memory
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
    else:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
    features = [f"+{name}" for name in sorted(target.features)]
    if target.features and target == host():
        # A virtual machine may hide features that the CPU's name implies.
        features = llvm.get_host_cpu_features().flatten().split(",")
    return llvm.Target.from_triple(target.triple).create_target_machine(
        cpu=target.cpu, features=",".join(features), opt=2, jit=True
    )


@functools.cache
def _engine() -> Any:
    import llvmlite.binding as llvm

    llvm.check_jit_execution()
    return llvm.create_mcjit_compiler(llvm.parse_assembly("", compat.llvm_context(llvm)), _machine(host()))
