"""Compiles and launches a kernel's Triton source, on a GPU or in Triton's interpreter."""

import functools
import importlib
import linecache
import types
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash

from edgefuse.core import process, settings
from edgefuse.core.errors import CompileError

# Fusing would round a message in one way in the forward pass, and in another where backward looks for its ties.
_OPTIONS = {"enable_fp_fusion": False}
_VECTOR_BYTES = 16  # of the widest load, which needs that alignment
_DEFAULT_STREAM = 0


class Source(NamedTuple):
    """A kernel whose arguments are a count and then tensors."""

    name: str
    text: str
    signature: tuple[tuple[str, str], ...]  # each argument's name and type
    warps: int


@functools.cache
def _triton() -> Any:
    """The module, or the reason why it cannot be used."""
    try:
        triton = importlib.import_module("triton")
    except (ImportError, OSError) as error:
        return f"Triton does not load ({error}); install the triton extra"
    if tuple(map(int, triton.__version__.split(".")[:2])) < (3, 4):
        return f"the kernels need Triton 3.4, which comes with torch 2.8, and this is {triton.__version__}"
    return triton


def is_interpreted() -> bool:
    """Triton reads TRITON_INTERPRET as it defines a function, and it defines its own as it loads."""
    return not isinstance(_triton(), str) and type(_triton().language.sum).__name__ == "InterpretedFunction"


@functools.cache
def _driver() -> Any:
    """Triton's driver, or the reason why it does not start."""
    if torch.version.hip:
        return "the kernels are for NVIDIA's GPUs"
    try:
        driver = _triton().runtime.driver.active
        driver.get_current_target()
    except Exception as error:  # Triton's errors have no base class, and it runs a C compiler here
        return f"Triton cannot reach the GPU ({type(error).__name__}: {str(error).strip()[-300:]})"
    return driver


def obstacle(device: torch.device) -> str | None:
    """Why no kernel can run on this device now."""
    if isinstance(_triton(), str):
        return _triton()
    if device.type != "cuda":
        return None if is_interpreted() else "Triton runs the CPU's tensors only with TRITON_INTERPRET=1"
    if isinstance(driver := _driver(), str):
        return driver
    gpu = torch.cuda.current_device() if device.index is None else device.index
    if driver.get_current_stream(gpu) != _DEFAULT_STREAM:  # many times faster than torch's own way
        return "prepared graphs belong to the default stream, and this is another or a CUDA graph's capture"
    return None


@functools.cache
def _function(text: str, name: str) -> Any:
    file = f"<edgefuse kernel {xxhash.xxh3_64_hexdigest(text.encode())}>"
    linecache.cache[file] = (len(text), None, text.splitlines(keepends=True), file)  # where Triton reads it
    module = types.ModuleType(__name__)
    vars(module)["tl"] = _triton().language
    exec(compile(text, file, "exec"), vars(module))
    settings.debug(settings.LLVM_IR, text)
    return _triton().jit(vars(module)[name])


def _compile(source: Source, aligned: tuple[bool, ...], target: Any = None) -> Any:
    """For the current GPU, unless there is a `target`. `aligned` has an entry for each tensor."""
    hints = {(at,): [["tt.divisibility", _VECTOR_BYTES]] for at, is_so in enumerate(aligned, 1) if is_so}
    function = _function(source.text, source.name)
    tree = _triton().compiler.ASTSource(function, dict(source.signature), attrs=hints)
    return _triton().compile(tree, target, {"num_warps": source.warps, **_OPTIONS})


@functools.cache
def _binary(source: Source, aligned: tuple[bool, ...], gpu: int) -> Any:
    """Each GPU loads its own."""
    with process.lock:
        return _compile(source, aligned)


def is_aligned(address: int) -> bool:
    return address % _VECTOR_BYTES == 0


def launch(source: Source, grid: tuple[int, int], count: int, *tensors: torch.Tensor) -> None:
    """The first launch compiles. The tensors have the signature's types, and are on one device."""
    if is_interpreted():
        arguments = [each.view(torch.int16) if each.dtype == torch.bfloat16 else each for each in tensors]
        with process.lock, np.errstate(all="ignore"):  # it keeps its state in globals
            _function(source.text, source.name)[grid](count, *arguments)
        return
    # Triton's own look-up of the binary would take longer than many a kernel.
    addresses = [each.data_ptr() for each in tensors]
    gpu = tensors[0].get_device()
    if gpu != torch.cuda.current_device():
        with torch.cuda.device(gpu):
            return launch(source, grid, count, *tensors)
    binary = _binary(source, tuple(map(is_aligned, addresses)), gpu)
    binary[(*grid, 1)](count, *addresses, stream=_DEFAULT_STREAM)


def ahead_of_time(source: Source, capability: int = 90) -> dict[str, Any]:
    """Each stage of the compile for a GPU that need not be here, down to the "cubin"."""
    if is_interpreted() or isinstance(_triton(), str):
        raise CompileError("compiling ahead of time needs Triton, without TRITON_INTERPRET")
    from triton.backends.compiler import GPUTarget

    aligned = (True,) * (len(source.signature) - 1)
    return _compile(source, aligned, GPUTarget("cuda", capability, 32)).asm
