"""A PyG graph as tables, from which pieces are cut: one for each type of node and of edge, with tensors as columns."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch_geometric.data import Data, HeteroData

from edgefuse.core.errors import GraphError

ENDS = "edge_index"  # a column of pairs, which is that tensor transposed
_NOT_COLUMNS = (ENDS, "num_nodes")
Contents = list[dict[str, Tensor]]  # the columns of each table, by name


@dataclass(frozen=True)
class Table:
    key: Any  # its type in a HeteroData, or None
    size: int
    columns: dict[str, tuple[str, tuple[int, ...]]]  # the dtype and the shape of a row
    ends: tuple[int, int] | None  # of edges: the tables of their sources and targets
    shared: dict[str, Any] = field(default_factory=dict)  # what all workers hold


@dataclass(frozen=True)
class Schema:
    tables: list[Table]
    shared: dict[str, Any]

    @property
    def node_counts(self) -> list[int]:
        """Of each type. Their tables come before those of edges."""
        return [table.size for table in self.tables if not table.ends]

    def assembled(self, columns: list[dict[str, Any]]) -> Any:
        """A new PyG object with these tensors."""
        data = Data() if self.tables[0].key is None else HeteroData()
        for table, own in zip(self.tables, columns, strict=True):
            store = data if table.key is None else data[table.key]
            sizes = {} if table.ends else {"num_nodes": table.size}
            for name, value in (table.shared | own | sizes).items():
                store[name] = value
        for name, value in self.shared.items():
            data[name] = value
        return data


def tables_of(data: Any) -> tuple[Schema, Contents]:
    """Raises TypeError or GraphError."""
    if not isinstance(data, Data | HeteroData):
        raise TypeError(
            f"data must be a PyG Data or HeteroData, or a partition's folder, but is {type(data).__name__}"
        )
    is_typed = isinstance(data, HeteroData)
    if not data.edge_stores or not all(ENDS in store for store in data.edge_stores):
        raise TypeError(
            "data needs an edge_index; a sparse adj_t cannot be sharded, so leave out ToSparseTensor"
        )
    keys: list[Any] = [*data.node_types, *data.edge_types] if is_typed else [None, None]
    tables: list[Table] = []
    contents: Contents = []
    for at, (key, store) in enumerate(zip(keys, (*data.node_stores, *data.edge_stores), strict=True)):
        is_edges = at >= len(data.node_stores)
        names = [name for name in store if isinstance(store[name], Tensor) and name not in _NOT_COLUMNS]
        for name in names:
            if store[name].layout != torch.strided or store[name].requires_grad:
                raise TypeError(
                    f"data.{name} is sparse or needs a gradient; make it dense, or a parameter of the model"
                )
        size = store[ENDS].shape[-1] if is_edges else store.num_nodes
        ends = None
        if size is None:
            raise TypeError(f"set num_nodes for {key or 'data'}")
        belongs = store.is_edge_attr if is_edges else store.is_node_attr
        own = {name: store[name] for name in names if store[name].shape[:1] == (size,) and belongs(name)}
        if is_edges:
            ends = (keys.index(key[0]), keys.index(key[-1])) if is_typed else (0, 0)
            own = {name: tensor for name, tensor in own.items() if is_typed or name not in contents[0]}
            own[ENDS] = _checked(store[ENDS], [tables[end].size for end in ends]).t()
        columns = {name: (str(t.dtype).removeprefix("torch."), tuple(t.shape[1:])) for name, t in own.items()}
        rest = {name: store[name] for name in store if is_typed and name not in (*own, "num_nodes")}
        tables.append(Table(key, int(size), columns, ends, rest))
        contents.append(own)
    in_tables = set() if is_typed else {"num_nodes", *contents[0], *contents[1]}
    whole = data.stores[0]  # of typed data too, this holds what belongs to no type
    return Schema(tables, {name: whole[name] for name in whole if name not in in_tables}), contents


def _checked(edge_index: Any, sizes: list[int]) -> Tensor:
    edge_index = edge_index.as_tensor() if hasattr(edge_index, "as_tensor") else edge_index
    if edge_index.dim() != 2 or len(edge_index) != 2 or edge_index.dtype not in (torch.int32, torch.int64):
        raise TypeError(
            f"edge_index must be [2, edges] integers, but is {list(edge_index.shape)} {edge_index.dtype}"
        )
    for ids, size in zip(edge_index, sizes, strict=True):
        for extreme in map(int, ids.aminmax()) if len(ids) else ():
            if not 0 <= extreme < size:
                raise GraphError(
                    f"edge_index holds node {extreme}, but there are {size} nodes, numbered from 0"
                )
    return edge_index
