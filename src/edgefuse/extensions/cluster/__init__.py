"""The stand-in for torch_cluster: graphs from point clouds, clusterings and random walks."""

from edgefuse.extensions.cluster.clusterings import graclus_cluster, grid_cluster
from edgefuse.extensions.cluster.points import fps, knn, knn_graph, nearest, radius, radius_graph
from edgefuse.extensions.cluster.sampling import neighbor_sampler, random_walk

__version__ = "1.6.3"  # of the release that this follows
