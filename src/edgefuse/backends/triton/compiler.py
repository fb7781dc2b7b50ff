"""Compiles and launches a kernel's Triton source, on a GPU or in Triton's interpreter."""

import functools
import importlib
import linecache
import types
from typing import Any

import numpy as np
import torch
import xxhash

from edgefuse.backends.triton.kernels import Source
from edgefuse.core import process, settings
from edgefuse.core.errors import CompileError

# Fusing would round a message in one way in the forward pass, and in another where backward looks for its ties.
_OPTIONS = {"enable_fp_fusion": False}


@functools.cache
def _triton() -> Any:
    """The module, or the reason why it does not load."""
    try:
        return importlib.import_module("triton")
    except (ImportError, OSError) as error:
        return f"Triton does not load ({error}); install the triton extra"


def is_interpreted() -> bool:
    """Triton reads TRITON_INTERPRET as it defines a function, and it defines its own as it loads."""
    return not isinstance(_triton(), str) and type(_triton().language.sum).__name__ == "InterpretedFunction"


def obstacle(device: torch.device) -> str | None:
    """Why no kernel can run on this device now."""
    if isinstance(_triton(), str):
        return _triton()
    if device.type != "cuda":
        return None if is_interpreted() else "Triton runs the CPU's tensors only with TRITON_INTERPRET=1"
    if torch.version.hip:
        return "the kernels are for NVIDIA's GPUs"
    if torch.cuda.current_stream(device) != torch.cuda.default_stream(device):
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
    return _triton().jit(vars(module)[name], do_not_specialize=["count"])


def launch(source: Source, grid: tuple[int, int], count: int, *tensors: torch.Tensor) -> None:
    """The first launch compiles."""
    kernel = _function(source.text, source.name)[grid]
    arguments = [each.view(torch.int16) if each.dtype == torch.bfloat16 else each for each in tensors]
    if is_interpreted():
        with process.lock, np.errstate(all="ignore"):  # it keeps its state in globals
            kernel(count, *arguments)
    else:
        with torch.cuda.device(tensors[0].device):
            kernel(count, *arguments, num_warps=source.warps, **_OPTIONS)


def ahead_of_time(source: Source, capability: int = 90) -> dict[str, Any]:
    """Each stage of the compile for a GPU that need not be here, down to the "cubin"."""
    if is_interpreted() or isinstance(_triton(), str):
        raise CompileError("compiling ahead of time needs Triton, without TRITON_INTERPRET")
    from triton.backends.compiler import GPUTarget

    aligned = {(at,): [["tt.divisibility", 16]] for at in range(1, len(source.signature))}
    tree = _triton().compiler.ASTSource(
        _function(source.text, source.name), dict(source.signature), attrs=aligned
    )
    options = {"num_warps": source.warps, **_OPTIONS}
    return _triton().compile(tree, GPUTarget("cuda", capability, 32), options).asm
