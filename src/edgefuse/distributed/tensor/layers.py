"""Sharding rules for the functions behind torch's layers and losses."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from edgefuse.backends.cpu import keyed_masks
from edgefuse.core.trees import map_tensors
from edgefuse.distributed.tensor.calls import Call, dimensions, rule
from edgefuse.distributed.tensor.exchange import LinearMap, Map, all_reduce
from edgefuse.distributed.tensor.placement import full_tensor
from edgefuse.distributed.tensor.shapes import along
from edgefuse.distributed.tensor.sharded import Sharded
from edgefuse.runtime.torch_state import holds_plain_values


def _on_rows(call: Call, count: int, min_dims: int, last_dims: int = 0) -> Any:
    """The first `count` tensors have a row each. The rest are parameters."""
    data = call.tensors()[:count]
    primary = next((tensor for tensor in data if isinstance(tensor, Sharded)), None)
    if primary is None:
        return call.run(full_tensor)
    if primary.dim() < min_dims or primary.axis >= (primary.dim() - last_dims if last_dims else 1):
        call.refuse()
    sharding = primary.sharding
    axis = primary.axis
    out = call.run(lambda t: call.aligned(t, sharding, axis) if any(t is d for d in data) else full_tensor(t))
    return map_tensors(lambda each: Sharded(each, sharding, axis), out)


rule("linear")(lambda call: _on_rows(call, 1, 2, 1))
rule("bilinear")(lambda call: _on_rows(call, 2, 2, 1))
rule("prelu group_norm")(lambda call: _on_rows(call, 1, 1 + (call.stem == "group_norm")))
rule("layer_norm rms_norm")(lambda call: _on_rows(call, 1, 2, len(call.given(1, "normalized_shape"))))
rule("conv1d")(lambda call: _on_rows(call, 1, 3))
rule("conv2d")(lambda call: _on_rows(call, 1, 4))
rule("gru_cell rnn_tanh_cell rnn_relu_cell")(lambda call: _on_rows(call, 2, 2))
rule("lstm_cell")(lambda call: _on_rows(call, 3, 2))
rule("cross linalg_cross")(lambda call: along(call, call.dims(2, default=-1)))
rule("cosine_similarity")(lambda call: along(call, dimensions(call.given(2, "dim", 1), call.primary().dim())))
rule("pairwise_distance")(lambda call: along(call, [call.primary().dim() - 1]))
rule("pad")(lambda call: _on_rows(call, 1, 2, len(call.given(1, "pad")) // 2))


rule("cdist")(lambda call: call.refuse() if isinstance(call.args[1], Sharded) else _on_rows(call, 1, 2, 1))


@rule("lstm gru rnn_tanh rnn_relu")
def _recurrent(call: Call) -> tuple[Tensor, ...]:
    """Each row is a sequence of its own."""
    x = call.x
    if not isinstance(x, Sharded):
        return call.run(full_tensor)
    if len(call.args) != 9 or not isinstance(call.args[3], bool) or x.axis != 1 - call.args[8]:
        call.refuse("runs along rows that lie on different workers")
    if call.args[5] and call.args[6]:
        call.refuse("has dropout of its own, whose masks would depend on the mesh")
    states = map_tensors(lambda state: call.aligned(state, x.sharding, 1), call.args[1])
    out, *last = call.function(x.local, states, *call.args[2:])
    return Sharded(out, x.sharding, x.axis), *(Sharded(state, x.sharding, 1) for state in last)


def _rescaled(call: Call, centred: Tensor, variance: Tensor) -> Tensor:
    """The last steps of a normalisation by channel. `variance` has kept its dimensions."""
    weight, bias = (call.kwargs[name] for name in ("weight", "bias"))
    across = [-1, *[1] * (centred.dim() - 2)]
    scale = (variance + call.kwargs["eps"]).rsqrt()
    out = centred * (scale if weight is None else scale * weight.view(across))
    return out if bias is None else out + bias.view(across)


@rule("instance_norm")
def _instance_norm(call: Call) -> Tensor:
    if call.function is not functional.instance_norm or call.kwargs["running_mean"] is not None:
        call.refuse("cannot keep running statistics")
    variance, mean = torch.var_mean(call.x, list(range(2, call.x.dim())), unbiased=False, keepdim=True)
    return _rescaled(call, call.x - mean, variance)


@rule("gumbel_softmax")
def _gumbel(call: Call) -> Tensor:
    x = call.x
    dim = call.kwargs["dim"]
    soft = ((x - torch.empty_like(x).exponential_().log()) / call.kwargs["tau"]).softmax(dim)
    if not call.kwargs["hard"]:
        return soft
    return torch.zeros_like(x).scatter_(dim, soft.argmax(dim, keepdim=True), 1.0) - soft.detach() + soft


@rule("embedding")
def _embedded(call: Call) -> Tensor:
    index = call.x
    if call.function is not functional.embedding or isinstance(call.given(1, "weight"), Sharded):
        call.refuse("needs a plain table; index it instead")
    if call.kwargs["max_norm"] is not None or call.kwargs["scale_grad_by_freq"] or call.kwargs["sparse"]:
        call.refuse("cannot use max_norm, scale_grad_by_freq or sparse")
    return Sharded(call.run(lambda t: index.local if t is index else t), index.sharding, index.axis)


@rule("one_hot")
def _one_hot(call: Call) -> Tensor:
    x = call.x
    classes = call.given(1, "num_classes", -1)
    classes = int(x.max()) + 1 if classes < 0 else classes
    return Sharded(functional.one_hot(x.local, classes), x.sharding, x.axis)


def _dropped(x: Tensor, mask: Map) -> Tensor:
    if holds_plain_values(x):
        return LinearMap.apply(x, mask, lambda gradient: _dropped(gradient, mask))
    return x * mask(torch.ones(x.shape, dtype=x.dtype, device=x.device))


@rule("dropout")
def _dropout(call: Call) -> Tensor:
    """Each call draws its seed from torch's generator, which the job seeds from its own seed and the step."""
    x = call.x
    p = call.given(1, "p", 0.5)
    if not (call.given(2, "training train", True) and 0 < p < 1):
        return call.row_by_row()
    rows = x.local.movedim(x.axis, 0) if x.axis else x.local
    keys = x.sharding.keys
    seed = int(torch.randint(2**62, (), device="cpu"))
    out = _dropped(rows, lambda each: keyed_masks.dropped(each, keys, seed, 1 - p))
    out = Sharded(out.movedim(0, x.axis) if x.axis else out, x.sharding, x.axis)
    return x.copy_(out) if call.is_in_place or call.given(3, "inplace", False) else out


@rule("batch_norm")
def _batch_norm(call: Call) -> Tensor:
    if call.function is not functional.batch_norm:
        call.refuse("has a rule only as torch.nn.functional.batch_norm")
    if not call.kwargs["training"]:
        return _on_rows(call, 1, 2)
    x = call.x.to(torch.promote_types(call.x.dtype, torch.float32))
    dims = [0, *range(2, x.dim())]
    count = x.numel() // x.shape[1]
    mean = x.mean(dims, keepdim=True)
    centred = x - mean
    variance = (centred * centred).mean(dims, keepdim=True)
    with torch.no_grad():
        for running, value in zip(call.args[1:3], (mean, variance * count / (count - 1)), strict=True):
            if running is not None:
                running.lerp_(value.flatten().to(running.dtype), call.kwargs["momentum"])
    return _rescaled(call, centred, variance).to(call.x.dtype)


def _reduction(call: Call) -> str:
    has_old_options = any(call.kwargs.get(name) is not None for name in ("size_average", "reduce"))
    if has_old_options or "reduction" not in call.kwargs:
        call.refuse("needs to be called through torch.nn.functional, with reduction=")
    return call.kwargs["reduction"]


@rule("cross_entropy nll_loss")
def _classified(call: Call) -> Tensor:
    reduction = _reduction(call)
    primary = call.primary()
    if primary.axis or call.x.dim() < 2:
        call.refuse()
    x, target = (call.aligned(tensor, primary.sharding, 0) for tensor in call.args)
    weight = None if call.kwargs["weight"] is None else full_tensor(call.kwargs["weight"])
    options = call.kwargs | {"reduction": reduction.replace("mean", "sum"), "weight": weight}
    out = call.function(x, target, **options)
    if reduction == "none":
        return Sharded(out, primary.sharding)
    if target.is_floating_point():
        count = torch.tensor(x.numel() / x.shape[1])
    else:
        counted = target != call.kwargs["ignore_index"]
        count = counted.sum() if weight is None else weight[target[counted]].sum()
    both = all_reduce(primary.sharding.comm, torch.stack([out.double(), count.to(out.device, torch.float64)]))
    return (both[0] / both[1].detach() if reduction == "mean" else both[0]).to(out.dtype)


@rule(
    "mse_loss l1_loss smooth_l1_loss huber_loss binary_cross_entropy binary_cross_entropy_with_logits kl_div "
    "poisson_nll_loss soft_margin_loss hinge_embedding_loss margin_ranking_loss"
)
def _elementwise_loss(call: Call) -> Tensor:
    reduction = _reduction(call)
    if call.stem in ("mse_loss", "l1_loss", "huber_loss") and call.kwargs.get("weight") is not None:
        call.refuse("cannot use weight=; multiply its result for reduction='none' instead")
    losses = replace(call, kwargs=call.kwargs | {"reduction": "none"}).row_by_row()
    if reduction == "batchmean":
        return losses.sum() / len(call.x)
    return losses if reduction == "none" else getattr(losses, reduction)()


@rule("multilabel_soft_margin_loss multi_margin_loss triplet_margin_loss cosine_embedding_loss")
def _loss_of_each_row(call: Call) -> Tensor:
    reduction = _reduction(call)
    losses = _on_rows(replace(call, kwargs=call.kwargs | {"reduction": "none"}), len(call.args), 2)
    return losses if reduction == "none" else getattr(losses, reduction)()
