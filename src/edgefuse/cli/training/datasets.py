"""Loads PyG's node classification data sets by name, for `demo`, `partition` and the benchmarks."""

import contextlib
import pickle
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch_geometric import datasets

from edgefuse.graph.generators import Labelled

_FAMILIES = {
    "Planetoid": ("Cora", "CiteSeer", "PubMed"),
    "Amazon": ("Computers", "Photo"),
    "Coauthor": ("CS", "Physics"),
    "HeterophilousGraphDataset": ("Roman-empire", "Amazon-ratings", "Minesweeper", "Tolokers", "Questions"),
    "CitationFull": ("Cora_ML", "DBLP"),
}
_SINGLES = ("Flickr", "Reddit", "Reddit2", "WikiCS", "Actor")  # these keep `raw/` directly under their root
NAMES = (*(name for names in _FAMILIES.values() for name in names), *_SINGLES)

# Some of PyG's readers unpickle. Nothing but these containers and array types may be named in their files.
_CONTAINER_PACKAGES = {"builtins", "__builtin__", "collections", "copyreg", "copy_reg", "_codecs"}
_CONTAINERS = {
    "list",
    "dict",
    "set",
    "object",
    "int",
    "defaultdict",
    "OrderedDict",
    "_reconstructor",
    "encode",
}
_ARRAY_TYPES = {"ndarray", "dtype", "_reconstruct", "scalar", "csr_matrix"}
_guarded: list[bool] = []


def _refuse_code(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "pickle.find_class" and _guarded[-1]:
        module, name = arguments
        package = module.partition(".")[0]
        is_container = package in _CONTAINER_PACKAGES and name in _CONTAINERS
        is_array = package in ("numpy", "scipy") and name in _ARRAY_TYPES
        if not (is_container or is_array):
            raise pickle.UnpicklingError(f"a data file asks to run {module}.{name}, so it was not loaded")


@contextlib.contextmanager
def _data_only() -> Iterator[None]:
    if not _guarded:
        _guarded.append(False)
        sys.addaudithook(_refuse_code)  # it cannot be removed, so `_guarded` turns it on and off
    _guarded.append(True)
    try:
        yield
    finally:
        _guarded.pop()


def load(name: str, root: Path) -> tuple[Labelled, tuple[Tensor, ...] | None]:
    """The data set, and its first training, test and validation masks if it has any. PyG downloads it if need be."""
    known = next((known for known in NAMES if known.lower() == name.lower()), None)
    if known is None:
        raise ValueError(f"there is no data set {name!r}; use one of {', '.join(NAMES)}")
    family = next((family for family, names in _FAMILIES.items() if known in names), None)
    with _data_only():
        if family is None:
            data = getattr(datasets, known)(str(root if (root / "raw").is_dir() else root / known))[0]
        else:
            data = getattr(datasets, family)(str(root), known)[0]
    problem = Labelled(data.x, data.edge_index, data.y)
    if "train_mask" not in data:
        return problem, None
    masks = (data.train_mask, data.test_mask, data.val_mask)
    return problem, tuple(mask.view(len(mask), -1)[:, 0] for mask in masks)


def random_split(nodes: int, seed: int) -> tuple[Tensor, Tensor]:
    """Half of the nodes to train on, and the rest to test on."""
    train = torch.randperm(nodes, generator=torch.Generator().manual_seed(seed)) < nodes / 2
    return train, ~train
