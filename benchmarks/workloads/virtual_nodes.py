"""OGB's GIN with a virtual node, which each layer adds to a molecule's atoms and then updates from their sum."""

from functools import partial

from torch import Tensor, nn
from torch.nn import functional
from torch_geometric.data import Batch
from torch_geometric.nn import global_add_pool, global_mean_pool

from benchmarks.workloads.molecules import GIN, Molecules, bonded_molecule, train
from benchmarks.workloads.training import Workload


def _update(width: int) -> nn.Module:
    wide = 2 * width
    return nn.Sequential(
        *(nn.Linear(width, wide), nn.BatchNorm1d(wide), nn.ReLU()),
        *(nn.Linear(wide, width), nn.BatchNorm1d(width), nn.ReLU()),
    )


class VirtualNodeGIN(GIN):
    def __init__(self, width: int, bonds: bool) -> None:
        super().__init__(width, bonds)
        self.start = nn.Embedding(1, width)
        self.updates = nn.ModuleList(_update(width) for _ in range(4))

    def forward(self, data: Batch) -> Tensor:
        x = self.atoms(data.x)
        virtual = self.start(data.batch.new_zeros(data.num_graphs))
        for at, (conv, norm) in enumerate(zip(self.convs, self.norms, strict=True)):
            before = x + virtual[data.batch]
            bonds = [self.bonds[at](data.edge_attr)] if self.bonds else []
            x = norm(conv(before, data.edge_index, *bonds))
            x = functional.dropout(x.relu() if at < 4 else x, 0.5, self.training)
            if at < 4:
                virtual = self.updates[at](global_add_pool(before, data.batch) + virtual)
                virtual = functional.dropout(virtual, 0.5, self.training)
        return self.head(global_mean_pool(x, data.batch))


def gin(batch_size: int, width: int, bonds: bool) -> Workload:
    model = VirtualNodeGIN(width, bonds)
    return train(model, Molecules(bonded_molecule), batch_size, functional.binary_cross_entropy_with_logits)


CASES = {
    f"{name}-virtual-{size}": partial(gin, size, width, bonds)
    for name, width, bonds in (("gin", 128, False), ("gine", 300, True))
    for size in (32, 256)
}
