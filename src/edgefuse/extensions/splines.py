"""The two steps of SplineConv's messages, in plain torch, so on any device and with every derivative."""

import torch
from torch import Tensor


def spline_basis(
    pseudo: Tensor, kernel_size: Tensor, is_open_spline: Tensor, degree: int = 1
) -> tuple[Tensor, Tensor]:
    """For each edge, the values of the (degree + 1) ** axes B-splines that are not zero there, and their indices.

    `pseudo` is (edges, axes), in [0, 1]. In both results the first axis runs fastest.
    """
    pseudo = pseudo.unsqueeze(1) if pseudo.dim() == 1 else pseudo
    if pseudo.size(1) != kernel_size.numel() or pseudo.size(1) != is_open_spline.numel():
        raise ValueError(
            f"the edges have {pseudo.size(1)} coordinates, but the kernel has {kernel_size.numel()} axes"
        )
    scaled = pseudo * (kernel_size - degree * is_open_spline.long()).to(pseudo.dtype)
    pieces = _pieces(scaled - scaled.floor(), degree)
    knots = scaled.long().unsqueeze(2) + torch.arange(degree + 1, device=pseudo.device)
    if not bool((scaled > -1).all()):  # the originals then read outside the weights
        raise ValueError(f"pseudo-coordinates must lie in [0, 1], but the least is {float(pseudo.min())}")
    knots = knots % kernel_size.view(1, -1, 1)
    basis = pieces[:, 0]
    indices = knots[:, 0]
    for axis in range(1, pseudo.size(1)):
        stride = kernel_size[:axis].prod()
        basis = (pieces[:, axis].unsqueeze(2) * basis.unsqueeze(1)).flatten(1)
        indices = (knots[:, axis].unsqueeze(2) * stride + indices.unsqueeze(1)).flatten(1)
    return basis, indices


def _pieces(offset: Tensor, degree: int) -> Tensor:
    """The uniform B-splines over one interval, along a new last dimension, by the recursion of Cox and de Boor."""
    if degree < 1:
        raise ValueError(f"the degree of a spline must be at least 1, but is {degree}")
    pieces = [1 - offset, offset]
    for order in range(2, degree + 1):
        falling = [(at + 1 - offset) / order * piece for at, piece in enumerate(pieces)]
        rising = [(offset + (order - 1 - at)) / order * piece for at, piece in enumerate(pieces)]
        pieces = [falling[0]]
        for at in range(1, order):
            pieces.append(falling[at] + rising[at - 1])
        pieces.append(rising[-1])
    return torch.stack(pieces, -1)


def spline_weighting(x: Tensor, weight: Tensor, basis: Tensor, weight_index: Tensor) -> Tensor:
    """out[e] = sum over s of basis[e, s] * x[e] @ weight[weight_index[e, s]], as one product for each matrix."""
    indices = weight_index.flatten()
    order = indices.argsort(stable=True)
    edges = order // weight_index.size(1)
    counts: list[int] = torch.bincount(indices, minlength=weight.size(0)).tolist()
    if len(counts) > weight.size(0):
        raise IndexError(f"weight_index holds {len(counts) - 1}, but there are {weight.size(0)} matrices")
    rows = x.index_select(0, edges) * basis.flatten().index_select(0, order).unsqueeze(1)
    matrices = weight.unbind(0)
    products = torch.cat([group @ matrices[at] for at, group in enumerate(rows.split(counts))])
    return products.new_zeros((x.size(0), weight.size(2))).index_add_(0, edges, products)
