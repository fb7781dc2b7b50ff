"""PyG's negative sampling on our kernels, with stock's own pairs. `installation.py` puts it in place.

`batched_negative_sampling` needs nothing of its own, since it calls `negative_sampling` for each graph.
"""

import functools
import inspect
import random
import typing
from collections.abc import Callable
from types import FunctionType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch_geometric import EdgeIndex, utils

from edgefuse.core import decisions, watch
from edgefuse.core.errors import CompileError
from edgefuse.graph.devices import is_gpu
from edgefuse.graph.indices import as_array, plain_index
from edgefuse.graph.sampling import negatives
from edgefuse.graph.sampling.key_set import MAX_KEYS, KeySet
from edgefuse.graph.sampling.twister import Twister
from edgefuse.pyg import break_even, bypass, replacements
from edgefuse.pyg.preconditions import Unsupported
from edgefuse.runtime.torch_state import holds_plain_values

Stock = Callable[..., Any]

_MIN_NATIVE_DRAWS = 128  # Python makes fewer in the time that it takes to copy its generator
_MIN_HASHED_EDGES = 32  # NumPy compares with fewer directly


def negative_sampling(stock: Stock, /, *args: Any, **kwargs: Any) -> Tensor:
    caller = decisions.named("negative_sampling")
    try:
        if reason := bypass.obstacle() or _replaced(stock) or _mismatch(stock):
            raise Unsupported(reason)
        request = _request(stock, *args, **kwargs)
        is_small = request.per_try < _MIN_NATIVE_DRAWS
        out = _draw_in_python(request) if is_small else _draw_natively(request)
    except (Unsupported, CompileError) as refusal:
        caller.fell_back(str(refusal))
    else:
        caller.ran("stock's own pairs, from Python's generator")
        return out.to((args[0] if args else kwargs["edge_index"]).device)
    return stock(*args, **kwargs)


def _draw_in_python(request: negatives.Request) -> Tensor:
    _compile(request.pairs.kind)
    return negatives.draw(request, None)


@functools.cache
def _compile(kind: negatives.Kind) -> None:
    """Should that fail, nothing has been drawn yet, and stock can take over."""
    edges = torch.tensor([[0], [1]], device="cpu")
    request = negatives.Request(edges, negatives.Pairs(kind, 3, 3), wanted=1, per_try=9)
    negatives.draw(request, None)  # which takes all the pairs, and no random number


def _draw_natively(request: negatives.Request) -> Tensor:
    before = random.getstate()
    twister = Twister(before)
    out = negatives.draw(request, twister)
    after = twister.state()
    if random.getstate() != before:
        raise Unsupported("another thread drew random numbers meanwhile")
    random.setstate(after)
    return out


def _request(
    stock: Stock,
    /,
    edge_index: Any = None,
    num_nodes: Any = None,
    num_neg_samples: Any = None,
    method: Any = "sparse",
    force_undirected: Any = False,
    *more: Any,
    **unknown: Any,
) -> negatives.Request:
    """Stock's two methods differ only in how they look up an edge."""
    if more or unknown or method not in ("sparse", "dense") or type(force_undirected) is not bool:
        raise Unsupported("it has an option that our kernels lack")
    edges = _plain_edges(edge_index)
    if num_nodes is None and type(edge_index) is EdgeIndex:
        num_nodes = utils.num_nodes.maybe_num_nodes(edge_index)
    pairs, positives = _pairs(edges, num_nodes, force_undirected)
    if positives >= pairs.count:
        raise Unsupported("there are as many edges as pairs of nodes")
    wanted = _wanted(stock, num_neg_samples, edges.shape[1]) // (2 if pairs.kind == "undirected" else 1)
    per_try = int(1.1 * wanted / (1.0 - positives / pairs.count))
    if wanted < 1 or min(per_try, pairs.count) > MAX_KEYS:
        raise Unsupported(f"it asks for no pair, or would draw more than {MAX_KEYS:,}")
    return negatives.Request(edges, pairs, wanted, per_try)


def _plain_edges(edge_index: Any) -> Tensor:
    """On the CPU. For a GPU's edges too, stock draws from Python's generator."""
    edges = plain_index(edge_index) if type(edge_index) is EdgeIndex else edge_index
    is_plain = holds_plain_values(edges) and edges.dtype == torch.int64 and not edges.is_neg()
    if not (is_plain and (edges.is_cpu or is_gpu(edges.device))):
        raise Unsupported("edge_index is not a plain int64 tensor on the CPU or CUDA")
    if edges.dim() != 2 or edges.shape[0] != 2 or not edges.numel():
        raise Unsupported("edge_index is empty, or does not have two rows")
    edges = edges.cpu()
    return edges if edges.stride(1) == 1 else edges.contiguous()


def _pairs(edges: Tensor, num_nodes: Any, is_undirected: bool) -> tuple[negatives.Pairs, int]:
    """The pairs that may be drawn, and how many of the edges are among them."""
    is_bipartite = type(num_nodes) in (tuple, list)
    kind: negatives.Kind = "bipartite" if is_bipartite else "undirected" if is_undirected else "directed"
    survey = negatives.survey(edges, kind)
    if num_nodes is None:
        num_nodes = max(survey.last_source, survey.last_target) + 1
    sizes = num_nodes if is_bipartite else (num_nodes, num_nodes)
    if [type(size) for size in sizes] != [int, int]:
        raise Unsupported("num_nodes is not an int or a pair of them")
    if not (
        survey.last_source < sizes[0] and survey.last_target < sizes[1] and max(sizes) <= negatives.MAX_NODES
    ):
        raise Unsupported("a node is out of range")
    return negatives.Pairs(kind, *sizes), survey.pairs


def _wanted(stock: Stock, num_neg_samples: Any, edges: int) -> int:
    if num_neg_samples is None:
        return edges
    if type(num_neg_samples) in (int, np.int64):
        return int(num_neg_samples)
    # A float is a share of the edges from PyG 2.7 on.
    if type(num_neg_samples) is float and float in typing.get_args(
        stock.__annotations__.get("num_neg_samples")
    ):
        return int(num_neg_samples * edges)
    raise Unsupported(f"num_neg_samples is a {type(num_neg_samples).__name__}")


def _replaced(stock: Stock) -> str:
    generator = getattr(random.getstate, "__self__", None)
    if type(generator) is not random.Random or getattr(random.sample, "__self__", None) is not generator:
        return "random.sample was replaced"
    helpers = replacements.called_by(stock)
    if stock.__globals__.get("random") is not random or not all(map(replacements.is_stock_code, helpers)):
        return "a function that it calls was replaced"
    return ""


def _with_globals(function: Any, namespace: dict[str, Any]) -> Stock:
    return FunctionType(
        function.__code__, namespace, argdefs=function.__defaults__, closure=function.__closure__
    )


@functools.cache
@watch.point("compile")
def _mismatch(stock: Stock) -> str:
    """A release of PyG or of Python may draw in another way. This compares, on a generator of its own."""
    generator = random.Random(0)
    namespace = stock.__globals__ | {"random": generator}
    for name, helper in stock.__globals__.items():
        if inspect.isfunction(helper) and helper.__globals__ is stock.__globals__:
            namespace[name] = _with_globals(helper, namespace)
    edges = torch.arange(400, device="cpu").view(2, -1) ** 2 % 97
    for nodes in (97, 100_000):  # a draw takes one word, and then two
        twister = Twister(generator.getstate())
        ours = negatives.draw(_request(stock, edges, nodes), twister)
        with torch.random.fork_rng(devices=[]):
            expected = _with_globals(stock, namespace)(edges, nodes)
        if not torch.equal(ours, expected) or twister.state() != generator.getstate():
            return "this release of PyG or Python draws its pairs in another way"
    return ""


class _NumpyWithHashing:
    """NumPy for one call of stock's code, which asks `isin` about the same edges until every draw misses them."""

    def __init__(self) -> None:
        self._edges: Tensor | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(np, name)

    @property
    def has_hashed(self) -> bool:
        return self._edges is not None

    def isin(self, asked: Any, edges: Any) -> np.ndarray:
        if not (_are_keys(asked) and _are_keys(edges)):
            return np.isin(asked, edges)
        return self._look_up(asked, edges)

    @watch.point("negatives")
    def _look_up(self, asked: Tensor, edges: Tensor) -> np.ndarray:
        if edges is not self._edges:
            self._edges = edges
            self._set = KeySet(as_array(edges).copy())
            self._set.absorb()
        return self._set.contains(as_array(asked.contiguous()))


def _are_keys(keys: Any) -> bool:
    return type(keys) is Tensor and keys.dtype == torch.int64 and keys.dim() == 1 and len(keys) <= MAX_KEYS


def structured_negative_sampling(stock: Stock, /, *args: Any, **kwargs: Any) -> Any:
    """Stock's own code and draws, with a hash set in place of the sorts in `np.isin`."""
    caller = decisions.named("structured_negative_sampling")
    edge_index = args[0] if args else kwargs.get("edge_index")
    is_tiny = isinstance(edge_index, Tensor) and edge_index.numel() < 2 * _MIN_HASHED_EDGES
    if reason := break_even.TINY if is_tiny else bypass.obstacle():
        caller.fell_back(reason)
        return stock(*args, **kwargs)
    numpy = _NumpyWithHashing()
    out = _with_globals(stock, stock.__globals__ | {"np": numpy})(*args, **kwargs)
    if numpy.has_hashed:
        caller.ran("stock's own draws, looked up in a hash set")
    else:
        caller.fell_back("edge_index is not a plain int64 tensor")
    return out


def wrappers() -> dict[Stock, Stock]:
    """Ours for each of PyG's functions."""
    return {
        utils.negative_sampling: negative_sampling,
        utils.structured_negative_sampling: structured_negative_sampling,
    }
