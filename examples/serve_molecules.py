"""Freezes a molecule model into a file, and serves requests from that file.

python examples/serve_molecules.py freeze model.safetensors
echo '{"atoms": [6, 6, 8], "bonds": [[0, 1], [1, 2]]}' | python examples/serve_molecules.py serve model.safetensors

Each line of input is a molecule, and gets a line of JSON in reply. Serving needs neither PyG nor the model's code.
"""

import argparse
import json
import sys
from typing import Any

import torch
from torch import Tensor, nn

import edgefuse

ELEMENTS = 119
WIDTH = 64


def as_tensors(molecule: dict[str, Any]) -> tuple[Tensor, Tensor, Tensor]:
    atoms = torch.tensor(molecule["atoms"])
    bonds = torch.tensor(molecule["bonds"], dtype=torch.int64).view(-1, 2).t()
    return atoms, torch.cat([bonds, bonds.flip(0)], 1), torch.zeros(len(atoms), dtype=torch.int64)


def freeze(path: str) -> None:
    from torch_geometric.nn import GIN, global_add_pool

    class Model(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.elements = nn.Embedding(ELEMENTS, WIDTH)
            self.gnn = GIN(WIDTH, WIDTH, num_layers=3, norm="batch_norm")
            self.head = nn.Linear(WIDTH, 1)

        def forward(self, atoms: Tensor, edge_index: Tensor, batch: Tensor) -> dict[str, Tensor]:
            embedding = global_add_pool(self.gnn(self.elements(atoms), edge_index), batch)
            return {"score": self.head(embedding).sigmoid(), "embedding": embedding}

    model = Model().eval()  # its weights are random; load your own here
    ethanol = as_tensors({"atoms": [6, 6, 8], "bonds": [[0, 1], [1, 2]]})
    edgefuse.freeze(model, *ethanol, dynamic=True).save(path)


def serve(path: str) -> None:
    plan = edgefuse.load_plan(path)
    for line in sys.stdin:
        try:
            reply = {name: rows[0].tolist() for name, rows in plan(*as_tensors(json.loads(line))).items()}
        except (KeyError, TypeError, ValueError, RuntimeError) as error:
            reply = {"error": f"{type(error).__name__}: {error}"}
        print(json.dumps(reply), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("action", choices=["freeze", "serve"])
    parser.add_argument("path")
    options = parser.parse_args()
    (freeze if options.action == "freeze" else serve)(options.path)
