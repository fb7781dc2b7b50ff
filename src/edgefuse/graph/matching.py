"""Graclus' greedy matching: in a random order, each free node pairs with a free neighbour."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from edgefuse.core.errors import CompileError
from edgefuse.graph.indices import as_array, checked_rows
from edgefuse.graph.layouts import addresses
from edgefuse.jit.compiler import compiled

if TYPE_CHECKING:
    from edgefuse.jit.builder import Builder


def greedy_matching(pointers: Any, columns: Any, weight: Tensor | None) -> np.ndarray:
    """For each node of a CSR graph, the lower number of its pair, or its own.

    A node takes its first free neighbour. With weights it takes the heaviest, the last of equals, and none whose
    weight is negative; a loop then competes too. A seed gives the pairs of pyg-lib and torch-cluster.
    """
    pointers, columns = checked_rows(pointers, columns)
    if weight is not None and weight.shape != columns.shape:
        raise ValueError(
            f"weight must have shape {columns.shape}, as the edges, but has {tuple(weight.shape)}"
        )
    weights = None if weight is None else as_array(weight.detach().cpu().double().contiguous())
    try:
        kernel = compiled(_match, columns.dtype.name, weights is not None)
    except CompileError as error:
        raise CompileError(f"graclus needs a compiled kernel: {error}") from error
    order = as_array(torch.randperm(len(pointers) - 1, device="cpu"))
    labels = np.full(len(order), -1, np.int64)
    arrays = addresses(pointers=pointers, columns=columns, weights=weights, order=order, labels=labels)
    kernel.launch(1, arrays | {"nodes": len(order)})
    return labels


def _match(k: Builder, index: str, weighted: bool) -> None:
    pointers, columns = k.array("pointers", index), k.array("columns", index)
    labels = k.array("labels", "int64")
    with k.loop(0, k.integer("nodes")) as turn:
        node = k.array("order", "int64")[turn]
        with k.when(labels[node] < 0):
            partner, heaviest = k.variable(node), k.variable(k.constant(0, "float64"))
            with k.loop(pointers[node], pointers[node + 1]) as edge, k.when(labels[columns[edge]] < 0):
                if weighted:
                    weight = k.array("weights", "float64")[edge]
                    with k.when(heaviest.value <= weight):
                        partner.value, heaviest.value = columns[edge], weight
                else:
                    partner.value = partner.value.equals(node).select(columns[edge], partner.value)
            labels[node] = labels[partner.value] = node.at_most(partner.value)
