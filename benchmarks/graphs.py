"""The graphs of the suites: generated ones, and real ones under $EDGEFUSE_DATA."""

import os
import shutil
from pathlib import Path

import numpy as np
import platformdirs
import scipy.sparse
import torch

from edgefuse.graph.generators import Labelled, communities

# nodes, stored edges, share of edges inside a community, features, classes
GENERATED = {
    "arxiv-like": (169_343, 2_300_000, 0.65, 128, 40),
    "arxiv-quarter": (42_336, 575_000, 0.65, 128, 40),
    "arxiv-eighth": (21_168, 287_500, 0.65, 128, 40),
    "collab-eighth": (29_484, 295_000, 0.80, 128, 100),
    "proteins-like": (132_534, 18_000_000, 0.90, 8, 8),
    "products-like": (600_000, 15_000_000, 0.80, 100, 47),
    "reddit-like": (232_965, 25_000_000, 0.76, 602, 41),
    "reddit-size": (232_965, 114_000_000, 0.76, 602, 41),
    "reddit-tenth": (23_297, 11_400_000, 0.25, 602, 41),
}
MATRICES = ("road-NE", "cnr-2000", "ogbl-ddi", "com-dblp", "arxivai", "blogcatalog")
_FOLDERS = {
    "Computers": "pyg/Computers",
    "MUTAG": "tu/MUTAG",
    "Tolokers": "pyg/tolokers",
    **{name: f"planetoid/{name}" for name in ("Cora", "CiteSeer", "PubMed")},
}
_WORK = Path(platformdirs.user_cache_dir("edgefuse-benchmarks"))


def _data() -> Path:
    return Path(os.environ.get("EDGEFUSE_DATA", "data"))


def dataset_root(name: str) -> Path:
    """A writable root for PyG, with a copy of the files if we have them; otherwise PyG downloads them."""
    source = _data() / _FOLDERS[name] / "raw"
    copy = _WORK / _FOLDERS[name] / "raw"
    if source.is_dir() and not copy.is_dir():
        shutil.copytree(source, copy, copy_function=shutil.copyfile)
    return copy.parent.parent


def labelled(name: str) -> Labelled:
    if name not in GENERATED:
        from edgefuse.cli.training import datasets

        return datasets.load(name, dataset_root(name))[0]
    path = _WORK / f"{name}-{'-'.join(map(str, GENERATED[name]))}.npz"
    if not path.exists():
        _WORK.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(f".{os.getpid()}.npz")  # contenders start together, and each may get here
        np.savez(
            partial,
            **{field: tensor.numpy() for field, tensor in vars(communities(*GENERATED[name])).items()},
        )
        partial.replace(path)
    with np.load(path) as arrays:
        return Labelled(**{field: torch.from_numpy(arrays[field]).clone() for field in arrays})


def adjacency(name: str) -> scipy.sparse.csr_array | None:
    """A matrix with a row for each source, or None if its file is missing."""
    if name in MATRICES:
        path = _data() / "graphs" / f"{name}.npz"
        return scipy.sparse.csr_array(scipy.sparse.load_npz(path)) if path.exists() else None
    data = labelled(name)
    ones = np.ones(data.edge_index.shape[1], np.float32)
    return scipy.sparse.csr_array((ones, tuple(data.edge_index.numpy())), shape=(len(data.y),) * 2)


def acm() -> tuple[torch.Tensor, torch.Tensor, dict[str, torch.Tensor]]:
    """The papers' keywords and classes, and the edges from papers to their authors and to their subjects."""
    folder = _data() / "hetero_acm"
    if not folder.is_dir():
        raise FileNotFoundError(f"{folder} is missing; docs/benchmarks.md says what it holds")
    keywords = torch.from_numpy(scipy.sparse.load_npz(folder / "p_feat.npz").toarray()).float()
    classes = torch.from_numpy(np.load(folder / "labels.npy")).long()
    edges = {
        kind: torch.from_numpy(np.loadtxt(folder / name, dtype=np.int64)).t().contiguous()
        for kind, name in (("author", "pa.txt"), ("subject", "ps.txt"))
    }
    return keywords, classes, edges
