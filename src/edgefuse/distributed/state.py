"""Nested plain data and tensors as one safetensors file, with a digest. Nothing in it can run."""

import json
from collections import Counter
from typing import Any

import numpy as np
import safetensors.torch
import torch
import xxhash
from torch import Tensor

from edgefuse.core.formats import Format, Metadata

_SEQUENCES = {"list": list, "tuple": tuple}
_MAPPINGS = {"dict": dict, "counter": Counter}


def _flattened(value: Any, tensors: dict[str, Tensor], where: str) -> Any:
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, np.generic):
        return _flattened(value.item(), tensors, where)
    if isinstance(value, Tensor) and value.layout == torch.strided:
        tensors[str(len(tensors))] = value.detach().to(
            "cpu", copy=True, memory_format=torch.contiguous_format
        )
        return {"tensor": str(len(tensors) - 1)}
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return {"array": _flattened(torch.from_numpy(value.copy()), tensors, where)}
    if isinstance(value, list | tuple):
        kind = "list" if isinstance(value, list) else "tuple"
        return {kind: [_flattened(item, tensors, where) for item in value]}
    if isinstance(value, dict):
        pairs = [[_flattened(part, tensors, f"{where}/{pair[0]}") for part in pair] for pair in value.items()]
        return {"counter" if isinstance(value, Counter) else "dict": pairs}
    raise TypeError(
        f"cannot store {where}, which is a {type(value).__name__}: only tensors and plain data can be"
    )


def _rebuilt(node: Any, tensors: dict[str, Tensor]) -> Any:
    if not isinstance(node, dict):
        return node
    ((kind, content),) = node.items()
    if kind == "tensor":
        return tensors[content]
    if kind == "array":
        return _rebuilt(content, tensors).numpy()
    if kind in _SEQUENCES:
        return _SEQUENCES[kind](_rebuilt(item, tensors) for item in content)
    return _MAPPINGS[kind]({_rebuilt(key, tensors): _rebuilt(item, tensors) for key, item in content})


def bytes_of(tensor: Tensor) -> Tensor:
    flat = tensor.detach().cpu().reshape(-1)
    if len(flat) <= 1:  # it counts as contiguous whatever its stride
        flat = flat.new_empty(len(flat)).copy_(flat)
    return flat.contiguous().view(torch.uint8)


def digest(text: str, tensors: dict[str, Tensor]) -> str:
    running = xxhash.xxh3_128(text.encode())
    for name, tensor in sorted(tensors.items()):
        running.update(repr((name, str(tensor.dtype), list(tensor.shape))).encode())
        running.update(bytes_of(tensor).numpy().data)
    return running.hexdigest()


def digest_of(value: Any) -> str:
    """Of nested plain data and tensors. Raises TypeError."""
    tensors: dict[str, Tensor] = {}
    return digest(json.dumps(_flattened(value, tensors, "a value")), tensors)


def encoded(value: Any, kind: Format) -> bytes:
    tensors: dict[str, Tensor] = {}
    tree = json.dumps(_flattened(value, tensors, kind.name))
    metadata = kind.metadata(tree=tree, digest=digest(f"{kind.version} {tree}", tensors))
    return safetensors.torch.save(tensors, metadata)


def _is_intact(metadata: Metadata, tensors: dict[str, Tensor]) -> bool:
    return digest(f"{metadata.get('version')} {metadata.get('tree')}", tensors) == metadata.get("digest")


def decoded(data: bytes | Tensor, kind: Format) -> Any:
    """From a file's content, or from a message's payload. Raises FormatError."""
    data = data.numpy().tobytes() if isinstance(data, Tensor) else data
    metadata, tensors = kind.parse_safetensors(data, safetensors.torch.load, _is_intact)
    return _rebuilt(json.loads(metadata["tree"]), tensors)
