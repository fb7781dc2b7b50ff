"""The CPU that code is generated for."""

import functools
from dataclasses import dataclass

from edgefuse.core.errors import CompileError
from edgefuse.jit import residency


@dataclass(frozen=True)
class Target:
    triple: str
    cpu: str
    features: frozenset[str]

    @functools.cached_property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @functools.cached_property
    def vector_bytes(self) -> int:
        return 64 if "avx512f" in self.features else 32 if "avx" in self.features else 16

    @functools.cached_property
    def multiplier_bytes(self) -> int:
        """Zen 4 takes each vector through its multipliers in two halves."""
        return min(self.vector_bytes, 32) if self.cpu == "znver4" else self.vector_bytes

    @functools.cached_property
    def registers(self) -> int:
        return 16 if self.is_x86 and "avx512f" not in self.features else 32

    @functools.cached_property
    def vector_name(self) -> str:
        names = {"avx512f": "AVX-512", "avx2": "AVX2", "avx": "AVX", "sse2": "SSE2", "neon": "NEON"}
        fallback = "NEON" if self.triple.startswith(("aarch64", "arm64")) else "generic"
        return next((name for feature, name in names.items() if feature in self.features), fallback)

    @functools.cached_property
    def has_fma(self) -> bool:
        """Without the instruction, LLVM calls the C library's `fma` for each element."""
        return not self.is_x86 or "fma" in self.features or "fma4" in self.features

    @functools.cached_property
    def emulates_bfloat16(self) -> bool:
        """Whether torch's products in bfloat16 are known to have no instructions of their own."""
        return self.is_x86 and self.features.isdisjoint({"avx512bf16", "amx-bf16"})

    @functools.cached_property
    def converts_float16(self) -> bool:
        """Without the instructions LLVM calls helper functions that the process may not have."""
        return "f16c" in self.features or self.vector_name == "NEON"


@functools.cache
def host() -> Target:
    try:
        import llvmlite.binding as llvm
    except (ImportError, OSError) as error:
        raise CompileError(f"llvmlite does not load: {error}") from error
    residency.release()
    try:
        features = frozenset(name for name, present in llvm.get_host_cpu_features().items() if present)
    except RuntimeError:  # LLVM cannot list them on some systems; the CPU's name then implies them
        features = frozenset()
    return Target(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)
