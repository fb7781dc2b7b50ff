"""Generated data sets of small graphs in space: meshes, point clouds and molecules."""

import torch
from scipy.spatial import Delaunay, KDTree
from torch_geometric.data import Data
from torch_geometric.transforms import FaceToEdge


def mesh(nodes: int) -> Data:
    """A triangulated square, with 11 features a node and two targets, as in CylinderFlow."""
    pos = torch.rand(nodes, 2)
    face = torch.from_numpy(Delaunay(pos.numpy()).simplices).long().t()
    x = torch.randn(nodes, 11)
    data = FaceToEdge()(Data(x=x, y=x[:, :2].sin(), pos=pos, face=face))
    offset = pos[data.edge_index[0]] - pos[data.edge_index[1]]
    data.edge_attr = torch.cat([offset, offset.norm(dim=-1, keepdim=True)], dim=-1)
    return data


def point_cloud(points: int, neighbours: int, classes: int) -> Data:
    """Points on an ellipsoid, each with an edge from its nearest neighbours."""
    pos = torch.nn.functional.normalize(torch.randn(points, 3)) * (torch.rand(3) + 0.5)
    _, nearest = KDTree(pos.numpy()).query(pos.numpy(), neighbours + 1)
    sources = torch.from_numpy(nearest[:, 1:]).flatten()  # the nearest of all is the point itself
    edge_index = torch.stack([sources, torch.arange(points).repeat_interleave(neighbours)])
    return Data(pos=pos, edge_index=edge_index, y=torch.randint(classes, (1,)))


def molecule(atoms: int) -> Data:
    """Atoms of up to ten elements, with an edge for every pair, an energy and forces."""
    return Data(
        z=torch.randint(10, (atoms,)),
        pos=torch.randn(atoms, 3),
        edge_index=(1 - torch.eye(atoms)).nonzero().t(),
        energy=torch.randn(1),
        force=torch.randn(atoms, 3),
    )
