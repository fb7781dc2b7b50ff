"""A digest of each of the data's attributes, by which a checkpoint knows its graph.

That of a column is a sum over its rows, so it does not depend on how the graph was cut or on the number of workers.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from edgefuse.core.trees import tensors_in
from edgefuse.distributed import state
from edgefuse.distributed.data.tables import Contents, Schema
from edgefuse.distributed.tensor.row_sharding import Sharding, name_of

_BLOCK_WORDS = 1 << 18


def _mixed(values: np.ndarray) -> np.ndarray:
    """SplitMix64's finaliser."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))


def sum_of_rows(rows: Tensor, ids: Tensor) -> int:
    """The sum of a 64-bit hash of each row's bytes and id. Checkpoints store it, so it must never change."""
    if not rows.numel():
        return 0
    word = np.uint32 if rows.element_size() >= 4 else np.uint8
    width = rows[0].numel() * rows.element_size() // word().itemsize
    factors = _mixed(np.arange(1, width + 1, dtype=np.uint64)) | np.uint64(1)
    total = 0
    block_rows = max(_BLOCK_WORDS // width, 1)
    for block, block_ids in zip(rows.split(block_rows), ids.split(block_rows), strict=True):
        packed = torch.empty(block.shape, dtype=block.dtype, device="cpu").copy_(block)
        words = packed.view(-1).view(torch.uint8).numpy().view(word).reshape(len(block), width)
        keys = _mixed(block_ids.cpu().numpy().astype(np.uint64) + np.uint64(1))
        total += int(_mixed(words.astype(np.uint64) @ factors + keys).sum())
    return total


def of_data(schema: Schema, contents: Contents, shardings: list[Sharding]) -> dict[str, str]:
    """A collective. `contents` has this worker's rows."""
    comm = shardings[0].comm
    sums = []
    for own, sharding in zip(contents, shardings, strict=True):
        found = comm.all_gather_object({name: sum_of_rows(rows, sharding.keys) for name, rows in own.items()})
        sums.append({name: sum(worker[name] for worker in found) for name in own})
    # A plain attribute, such as a path, may differ between machines.
    return comm.all_gather_object(from_sums(schema, sums))[0]


def from_sums(schema: Schema, sums: list[dict[str, int]]) -> dict[str, str]:
    """`sums` has the `sum_of_rows` of each column of each table."""
    digests = {f"data.{name}": _of_value(value) for name, value in schema.shared.items()}
    for table, own in zip(schema.tables, sums, strict=True):
        owner = "data" if table.key is None else f"data[{table.key!r}]"
        digests |= {f"{owner}.{name}": _of_value(value) for name, value in table.shared.items()}
        if not table.ends:
            digests[f"{owner}.num_nodes"] = str(table.size)
        for name, (dtype, shape) in table.columns.items():
            digests[f"{owner}.{name}"] = name_of(dtype, list(shape), table.size, own[name] % 2**64)
    return digests


def _of_value(value: Any) -> str:
    try:
        return state.digest_of(value)
    except TypeError:  # it is, or holds, an object of some other class
        dense = [each for each in tensors_in(value) if each.layout == torch.strided]
        return state.digest_of([type(value).__name__, dense])
