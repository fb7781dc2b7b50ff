"""Graclus' greedy matching: in a random order, each free node pairs with a free neighbour."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from edgefuse.core.errors import CompileError
from edgefuse.graph.indices import as_array, checked_rows
from edgefuse.jit.calls import Arguments, Builder, run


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
    order = as_array(torch.randperm(len(pointers) - 1, device="cpu"))
    labels = np.full(len(order), -1, np.int64)
    graph: dict[str, Any] = {"pointers": pointers, "columns": columns, "weights": weights}
    try:
        run(_match, order=order, labels=labels, nodes=len(order), **graph)
    except CompileError as error:
        raise CompileError(f"graclus needs a compiled kernel: {error}") from error
    return labels


def _match(k: Builder, args: Arguments) -> None:
    with k.loop(0, args.nodes) as turn:
        node = args.order[turn]
        with k.when(args.labels[node] < 0):
            partner = k.variable(node)
            heaviest = k.variable(k.constant(0, "float64"))
            with k.span(args.pointers, node) as edge, k.when(args.labels[args.columns[edge]] < 0):
                if args.weights is None:
                    partner.value = partner.value.equals(node).select(args.columns[edge], partner.value)
                else:
                    with k.when(heaviest.value <= args.weights[edge]):
                        partner.value = args.columns[edge]
                        heaviest.value = args.weights[edge]
            args.labels[node] = args.labels[partner.value] = node.at_most(partner.value)
