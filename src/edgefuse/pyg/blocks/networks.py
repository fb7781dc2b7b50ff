"""Reads a layer's network of Linears, norms and activations as steps, and runs those in stages.

A batch norm that trains ends a stage, since it must first see all rows. All other steps join the stage before them.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch_geometric.nn import MLP, BatchNorm
from torch_geometric.nn.models.schnet import ShiftedSoftplus

from edgefuse.ir import elementwise
from edgefuse.ir.expressions import Domain, Expr, FeatureSum, if_less
from edgefuse.ir.primitives import ColumnSum, Repeat
from edgefuse.ir.stage_graph import ANY_COUNT, Arguments, StageGraph
from edgefuse.pyg.preconditions import is_plain_linear, is_untouched
from edgefuse.pyg.replacements import is_torch_function
from edgefuse.runtime import stage_graphs
from edgefuse.runtime.batch_statistics import Running, normalisation
from edgefuse.runtime.replay import plain_address

_SOFTPLUS_LIMIT = 20  # above which torch gives the input
# The function that each class calls, which is also the op's name in the table.
_ACTIVATIONS = {
    nn.ReLU: (functional, "relu"),
    nn.SiLU: (functional, "silu"),
    nn.GELU: (functional, "gelu"),
    nn.LeakyReLU: (functional, "leaky_relu"),
    nn.Tanh: (torch, "tanh"),
    nn.Sigmoid: (torch, "sigmoid"),
    ShiftedSoftplus: (functional, "softplus"),
}


class Form(NamedTuple):
    """All that a graph needs to know of a step."""

    op: str  # "linear", "norm", "layer_norm", "own" or an activation
    width: int  # of its result
    setting: Any = None  # whether it has a bias, an activation's number, or a layer norm's epsilon


class Step(NamedTuple):
    form: Form
    tensors: Sequence[Tensor] = ()
    norm: Any = None


class Network(NamedTuple):
    steps: list[Step]
    rest: list[Any]  # the modules from the first one that has no step, which are called as they are


def is_float32(tensor: Any, *shape: int) -> bool:
    return bool(plain_address(tensor)) and tensor.dtype is torch.float32 and tensor.shape == shape


def read_network(network: Any, width: int) -> Network:
    """For an input of this width."""
    is_open = isinstance(network, nn.Module) and is_untouched(network)
    if is_open and type(network) is MLP:
        modules = _modules_of_mlp(network)
        found = _read_modules(modules or [], width)
        return found if modules and not found.rest else Network([], [network])
    return _read_modules(list(network) if is_open and type(network) is nn.Sequential else [network], width)


def _modules_of_mlp(mlp: Any) -> list[Any] | None:
    is_dropping = any(p != 0 if mlp.training else not 0 <= p <= 1 for p in mlp.dropout)
    if is_dropping or mlp.supports_norm_batch or not is_torch_function(functional.dropout, "dropout"):
        return None
    lins = list(mlp.lins)
    activation = [] if mlp.act is None else [mlp.act]
    modules = []
    for lin, norm in zip(lins, mlp.norms, strict=False):
        modules += [lin, *activation, norm] if mlp.act_first else [lin, norm, *activation]
    return [*modules, lins[-1]] if mlp.plain_last else modules


def _read_modules(modules: list[Any], width: int) -> Network:
    steps: list[Step] = []
    for at, module in enumerate(modules):
        if _does_nothing(module):
            continue
        readers = (linear_step, _activation, _norm_step, _layer_norm_step)
        if (step := next(filter(None, (read(module, width) for read in readers)), None)) is None:
            return Network(steps, modules[at:])
        steps.append(step)
        width = step.form.width
    return Network(steps, [])


def _does_nothing(module: Any) -> bool:
    if type(module) is nn.Dropout:
        is_off = module.p == 0 or (not module.training and 0 <= module.p <= 1)
        return is_off and is_untouched(module) and is_torch_function(functional.dropout, "dropout")
    return type(module) is nn.Identity and is_untouched(module)


def linear_step(module: Any, width: int) -> Step | None:
    if not is_plain_linear(module):
        return None
    weight = module.weight
    bias = module.bias
    outputs = weight.shape[0] if weight.dim() else 0
    if not (outputs and is_float32(weight, outputs, width) and (bias is None or is_float32(bias, outputs))):
        return None
    return Step(Form("linear", outputs, bias is not None), [weight] if bias is None else [weight, bias])


def _norm_step(module: Any, width: int) -> Step | None:
    if type(module) is BatchNorm and is_untouched(module):
        module = module.module
    if type(module) is not nn.BatchNorm1d or not is_untouched(module):
        return None
    if not all(is_torch_function(owner.batch_norm, "batch_norm") for owner in (functional, torch)):
        return None
    affine = [module.weight, module.bias]
    for first, second in (affine, (module.running_mean, module.running_var)):
        if not (first is second is None or (is_float32(first, width) and is_float32(second, width))):
            return None
    if not (isinstance(module.eps, float) and module.eps > 0):
        return None
    if affine[0] is None:
        affine = [torch.full((width,), value, dtype=torch.float32, device="cpu") for value in (1, 0)]
    return Step(Form("norm", width), affine, module)


def _layer_norm_step(module: Any, width: int) -> Step | None:
    if type(module) is not nn.LayerNorm or module.normalized_shape != (width,) or not is_untouched(module):
        return None
    if not all(is_torch_function(owner.layer_norm, "layer_norm") for owner in (functional, torch)):
        return None
    affine = [module.weight, module.bias]
    if width < 2 or type(module.eps) is not float or not all(is_float32(each, width) for each in affine):
        return None
    return Step(Form("layer_norm", width, module.eps), affine)


def _activation(module: Any, width: int) -> Step | None:
    owner, op = _ACTIVATIONS.get(type(module), (None, ""))
    if owner is None or not is_untouched(module):
        return None
    if not all(is_torch_function(getattr(home, op), op) for home in (owner, torch) if hasattr(home, op)):
        return None
    settings = vars(module)
    setting = settings.get("negative_slope", settings.get("shift"))
    is_covered = settings.get("approximate", "none") == "none" and isinstance(setting, float | int | None)
    return Step(Form(op, width, setting)) if is_covered else None


def apply_forms(x: Expr, forms: Sequence[Form], arguments: Arguments) -> list[Expr]:
    """The value after each step. The graph's next arguments are those of the steps."""
    values = []
    for op, width, setting in forms:
        if op == "linear":
            x = arguments.linear(x, width, setting)
        elif op == "own":
            x = x + arguments.leaf(Domain.EDGE, width) * arguments.leaf(Domain.SHARED, 1)
        elif op == "norm":
            centre, scale, shift = (arguments.leaf(Domain.SHARED, width) for _ in range(3))
            x = (x - centre) * scale + shift
        elif op == "layer_norm":
            centred = x - Repeat(FeatureSum(x) / width, width)
            spread = elementwise.sqrt(FeatureSum(centred * centred) / width + setting)
            weight, bias = (arguments.leaf(Domain.SHARED, width) for _ in range(2))
            x = centred * Repeat(1 / spread, width) * weight + bias
        elif op == "leaky_relu":
            x = if_less(0, x, x, x * setting)
        elif op == "softplus":  # The clamp keeps an infinity out of the branch that is not taken.
            curve = elementwise.log1p(elementwise.exp(elementwise.clamp(x, None, _SOFTPLUS_LIMIT)))
            x = if_less(_SOFTPLUS_LIMIT, x, x, curve) - setting
        else:
            x = elementwise.call(op, x)
        values.append(x)
    return values


@functools.cache
def _graph(width: int, forms: tuple[Form, ...], has_statistics: bool) -> StageGraph:
    """Backward computes no product again, and needs no value of the program's that stock would not have saved."""
    arguments = Arguments()
    values = apply_forms(arguments.leaf(Domain.EDGE, width), forms, arguments)
    out = values[-1]
    kept = [
        values[at + 1] if forms[at + 1].op == "relu" else values[at]
        for at in range(len(forms) - 1)
        if forms[at].op in ("linear", "own")
    ]
    if not has_statistics:
        return StageGraph(arguments.count, (out,), tuple(kept), is_public=True)
    sums = (ColumnSum(ANY_COUNT, out, squares, "float64") for squares in (False, True))
    return StageGraph(arguments.count, (out, *sums), (*kept, out))


def run_network(x: Tensor, network: Network) -> Tensor:
    """Backward may read x, so it must be ours alone. It has at least two rows."""
    count = x.shape[0]
    forms: list[Form] = []
    tensors: list[Tensor] = []
    for form, given, norm in network.steps:
        if norm is not None and (norm.training or norm.running_mean is None):
            x, total, squares = stage_graphs.run(_graph(x.shape[1], tuple(forms), True), count, x, *tensors)
            forms = []
            tensors = list(normalisation(total, squares, given[0], given[1], _running(norm), count, norm.eps))
        elif norm is not None:
            weight, bias = given
            tensors += [
                norm.running_mean.clone(),
                weight / (norm.running_var + norm.eps).sqrt(),
                bias.clone(),
            ]
        else:
            tensors += given
        forms.append(form)
    if forms:
        (x,) = stage_graphs.run(_graph(x.shape[1], tuple(forms), False), count, x, *tensors)
    for module in network.rest:
        x = module(x)
    return x


def _running(norm: Any) -> Running | None:
    """It counts the batch as the module would."""
    if not (norm.training and norm.track_running_stats):
        return None
    momentum = float(norm.momentum or 0)
    if (batches := norm.num_batches_tracked) is not None:
        batches.add_(1)
        momentum = 1 / float(batches) if norm.momentum is None else momentum
    mean = norm.running_mean
    return None if mean is None else Running(mean, norm.running_var, momentum)
