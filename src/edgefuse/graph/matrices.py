"""Reads the sparse matrices of torch, SciPy and torch-sparse into one form, for `Graph.from_sparse` and the layers."""

import sys
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from edgefuse.core import internals
from edgefuse.core.errors import GraphError
from edgefuse.graph.devices import uses_triton
from edgefuse.graph.indices import as_integers, expand_pointers
from edgefuse.graph.resident import expanded
from edgefuse.graph.topology import Topology


@dataclass(frozen=True)
class Matrix:
    """The stored entries, not copied or checked. An entry at (row, column) is an edge from column to row."""

    rows: Any
    columns: Any
    values: Tensor | None
    shape: tuple[int, int]
    compressed: str = ""  # "rows" or "columns" if that field holds pointers

    def coordinates(self) -> tuple[np.ndarray, np.ndarray]:
        """The source and the target of each entry."""
        rows = as_integers(self.rows, "the row indices")
        columns = as_integers(self.columns, "the column indices")
        if self.compressed == "rows":
            rows = expand_pointers(rows, self.shape[0], len(columns))
        elif self.compressed == "columns":
            columns = expand_pointers(columns, self.shape[1], len(rows))
        lengths = {len(rows), len(columns), len(rows if self.values is None else self.values)}
        if len(lengths) > 1:
            raise GraphError(f"the matrix's indices and values differ in length: {sorted(lengths)}")
        return columns, rows

    def topology(self, loops: int | None = None) -> Topology:
        sources, targets = self.resident_coordinates() or self.coordinates()
        return Topology(sources, targets, self.shape[1], self.shape[0], loops)

    def resident_coordinates(self) -> tuple[Tensor, Tensor] | None:
        """As `coordinates`, on a Triton device. None elsewhere, or if the matrix is damaged."""
        rows = self.rows
        columns = self.columns
        if not all(isinstance(each, Tensor) and uses_triton(each.device) for each in (rows, columns)):
            return None
        if self.compressed == "rows":
            rows = expanded(rows, self.shape[0], len(columns))
        elif self.compressed == "columns":
            columns = expanded(columns, self.shape[1], len(rows))
        if rows is None or columns is None:
            return None
        is_valid = len(rows) == len(columns) == len(rows if self.values is None else self.values)
        return (columns, rows) if is_valid else None


def is_sparse_tensor(matrix: Any) -> bool:
    """Whether this is a SparseTensor: our stand-in's, or torch-sparse's if that package is imported."""
    if hasattr(type(matrix), "is_sparse_tensor"):
        return True
    kind = getattr(sys.modules.get("torch_sparse"), "SparseTensor", None)
    return isinstance(kind, type) and isinstance(matrix, kind)


def as_matrix(matrix: Any) -> Matrix:
    if is_sparse_tensor(matrix):
        pointers, columns, values = matrix.csr()
        return Matrix(pointers, columns, values, _shape(matrix.sizes()), "rows")
    if isinstance(matrix, Tensor) and matrix.layout != torch.strided:
        return _from_torch(matrix)
    scipy_sparse = sys.modules.get("scipy.sparse")
    if scipy_sparse and scipy_sparse.issparse(matrix):
        return _from_scipy(matrix)
    raise TypeError(
        "expected a torch COO, CSR or CSC tensor, a SciPy sparse matrix or a torch-sparse SparseTensor, "
        f"but got {'a dense tensor' if isinstance(matrix, Tensor) else type(matrix).__name__}; "
        "for an edge_index use Graph(edge_index, num_nodes)"
    )


def _shape(sizes: Any) -> tuple[int, int]:
    if len(sizes) != 2:
        raise ValueError(f"expected a matrix with one number in each entry, but its shape is {tuple(sizes)}")
    return int(sizes[0]), int(sizes[1])


def _from_torch(matrix: Tensor) -> Matrix:
    shape = _shape(matrix.shape)
    if matrix.dense_dim():
        raise ValueError(
            "expected a matrix with two sparse dimensions, but one is dense; use .to_dense().to_sparse()"
        )
    if matrix.layout == torch.sparse_csr:
        return Matrix(matrix.crow_indices(), matrix.col_indices(), matrix.values(), shape, "rows")
    if matrix.layout == torch.sparse_csc:
        values = matrix.t().values()  # torch cannot differentiate those of a CSC matrix itself
        return Matrix(matrix.row_indices(), matrix.ccol_indices(), values, shape, "columns")
    if matrix.layout != torch.sparse_coo:
        raise TypeError(f"the layout {matrix.layout} is not supported; convert it with .to_sparse_coo()")
    if matrix.requires_grad:  # torch differentiates only the values of a coalesced matrix
        matrix = matrix.coalesce()
    if matrix.is_coalesced():
        rows, columns = matrix.indices()
        return Matrix(rows, columns, matrix.values(), shape)
    internals.UNCOALESCED.require()
    rows, columns = matrix._indices()
    return Matrix(rows, columns, matrix._values(), shape)


def _from_scipy(matrix: Any) -> Matrix:
    shape = _shape(matrix.shape)
    if matrix.format not in ("csr", "csc"):
        matrix = matrix.tocoo()
    kept = matrix.dtype.kind == "c" or matrix.dtype == np.float32
    values = torch.from_numpy(np.array(matrix.data, matrix.dtype if kept else np.float64))
    if matrix.format == "coo":
        return Matrix(matrix.row, matrix.col, values, shape)
    stored = int(matrix.indptr[-1])  # SciPy may keep spare room behind the entries
    if matrix.format == "csr":
        return Matrix(matrix.indptr, matrix.indices[:stored], values[:stored], shape, "rows")
    return Matrix(matrix.indices[:stored], matrix.indptr, values[:stored], shape, "columns")
