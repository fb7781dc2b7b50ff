"""Every private name of torch and PyG that edgefuse relies on, and the features that need each.

A release of either may drop any of them. The features that need the missing name then turn off, with one warning, so
code asks `FEATURE.obstacle` before it uses a name. `tests/core/test_internals.py` hides each name in turn, and
checks that the source uses no other.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import pkgutil
import sys
from dataclasses import dataclass, field
from typing import Any, NoReturn

from edgefuse.core import compat
from edgefuse.core.errors import warn_once


@dataclass(eq=False)
class Feature:
    without: str  # what happens when it is off
    needs: Feature | None = None
    names: list[PrivateName] = field(default_factory=list)

    @functools.cached_property
    def obstacle(self) -> str:
        """Why the feature is off, or "" if it is on."""
        missing = self._first_missing()
        if missing is None:
            return ""
        effects = "; ".join(feature.without for feature in missing.features)
        warn_once(missing.path, f"{missing.absence()}, so {effects}. {_REMEDY}")
        return missing.absence()

    def require(self) -> None:
        """For a feature that has no stock behaviour to fall back on."""
        if (missing := self._first_missing()) is not None:
            raise RuntimeError(f"{self.without}, as {missing.absence()}. {_REMEDY}")

    def _first_missing(self) -> PrivateName | None:
        inherited = self.needs and self.needs._first_missing()
        return inherited or next((name for name in self.names if not name.exists), None)


@dataclass(eq=False)
class PrivateName:
    path: str  # such as "torch.nn:Module._call_impl"
    features: tuple[Feature, ...]

    def __post_init__(self) -> None:
        NAMES.append(self)
        for feature in self.features:
            feature.names.append(self)

    @functools.cached_property
    def exists(self) -> bool:
        """Looked up when first asked, since PyG must not be imported before it is needed."""
        owner_path, _, name = self.path.replace(":", ":.").rpartition(".")
        try:
            owner = pkgutil.resolve_name(owner_path.replace(":.", ":"))
        except (ImportError, AttributeError):
            return False
        return hasattr(owner, name) or (isinstance(owner, type) and _gives_instances(owner, name))

    def absence(self) -> str:
        package = self.path.replace(":", ".").partition(".")[0]
        return f"{package} {sys.modules[package].__version__} has no {self.path.replace(':', '.')}"


def _gives_instances(kind: type, name: str) -> bool:
    """Read from the class, since making a MessagePassing would generate code for it and all its subclasses."""
    constructor = getattr(inspect.unwrap(kind.__init__), "__code__", None)  # type: ignore[misc]
    return name in inspect.get_annotations(kind) or name in getattr(constructor, "co_names", ())


def _resolve(path: str, *features: Feature, otherwise: Any = None) -> Any:
    """The object itself. If it is missing, `otherwise` stands in for it, or else a function that raises."""
    name = PrivateName(path, features)

    def missing(*args: Any, **kwargs: Any) -> NoReturn:
        raise RuntimeError(f"{name.absence()}. {_REMEDY}")

    return pkgutil.resolve_name(path) if name.exists else otherwise or missing


def _expect(owner: str, attributes: str, *features: Feature) -> None:
    """Attributes that the source reads where they are, as in `tensor._version`."""
    for attribute in attributes.split():
        PrivateName(f"{owner}{attribute}" if owner.endswith(":") else f"{owner}.{attribute}", features)


def _never(_: object) -> bool:
    return False


NAMES: list[PrivateName] = []
_REMEDY = "Upgrade edgefuse, or install the release before that one"

KERNELS = Feature("PyG runs unpatched, and our ops run in plain torch")
PATCH = Feature("PyG runs unpatched", needs=KERNELS)
LAZY = Feature("layers with no fast path are not fused", needs=KERNELS)
STAGES = Feature("ops are fused only within a layer's messages", needs=LAZY)
SHARED_TABLES = Feature("each sampled batch copies its features", needs=STAGES)
DROPOUT = Feature("dropout is torch's own", needs=KERNELS)
ADAM = Feature("Adam's step is torch's own", needs=PATCH)
HOOKS = Feature("layers run stock under checkpoints and saved-tensor hooks")
PRUNING = Feature("`autograd.grad` also computes gradients that were not asked for")
RECYCLING = Feature("the memory of results is not used again")
SEGMENTS = Feature("PyG's segment needs torch-scatter beyond the first dimension")
CLUSTER_DATA = Feature("ClusterData needs pyg-lib or torch-sparse")
EDGE_INDEX_SPMM = Feature("EdgeIndex's product by torch-sparse needs the real package")
UNCOALESCED = Feature("a sparse COO matrix must be coalesced before it is read")
FILTERS = Feature("small gathers and dense products take a few microseconds longer")
SAMPLING = Feature("neighbour loaders need pyg-lib", needs=PATCH)
BATCHING = Feature("DataLoader makes its batches graph by graph", needs=PATCH)
FREEZING = Feature("a model cannot be frozen", needs=KERNELS)
PROFILING = Feature("a program cannot be profiled")
REMATERIALISING = Feature("a layer cannot be rematerialised")
SHARDING = Feature("a job cannot be sharded", needs=KERNELS)

# What is watching a call, and what a tensor holds. The stand-ins are safe because no kernel then runs.
functorch_is_active = _resolve("torch:_C._are_functorch_transforms_active", KERNELS)
without_functorch = _resolve("torch:_C._DisableFuncTorch", KERNELS, otherwise=contextlib.nullcontext)
is_functorch_tensor = _resolve("torch:_C._functorch.is_functorch_wrapped_tensor", KERNELS, otherwise=_never)
is_batched_tensor = _resolve("torch:_C._functorch.is_legacy_batchedtensor", KERNELS, otherwise=_never)
is_zero_tensor = _resolve("torch:Tensor._is_zerotensor", KERNELS, otherwise=_never)
_expect("torch.autograd.forward_ad:", "_current_level", KERNELS)
_expect("torch:Tensor", "_version", PATCH, LAZY, REMATERIALISING, SHARDING)
_expect("torch:Tensor", "_base", PATCH, DROPOUT, SHARDING)
_expect("torch:Tensor", "_nnz", PATCH)
_expect("torch:Tensor", "_cdata", FILTERS)
_expect("torch:Tensor", "_indices _values", PATCH, UNCOALESCED, PROFILING)

# Modes.
dispatch_modes = _resolve("torch.utils._python_dispatch:_get_current_dispatch_mode_stack", KERNELS, PROFILING)
TorchDispatchMode = _resolve(
    "torch.utils._python_dispatch:TorchDispatchMode", FREEZING, PROFILING, otherwise=object
)
function_modes = _resolve("torch.overrides:_get_current_function_mode_stack", PATCH, SHARDING, STAGES)
DeviceContext = _resolve("torch.utils._device:DeviceContext", PATCH, STAGES)
pop_function_mode = _resolve("torch:_C._pop_torch_function_stack", SHARDING)
push_function_mode = _resolve("torch:_C._push_on_torch_function_stack", SHARDING)

# Tensor subclasses.
make_wrapper_subclass = _resolve("torch:Tensor._make_wrapper_subclass", LAZY, SHARDING)
without_subclass_functions = _resolve(
    "torch:_C.DisableTorchFunctionSubclass", LAZY, SHARDING, otherwise=contextlib.nullcontext
)
subclass_functions_are_on = _resolve("torch:_C._is_torch_function_enabled", STAGES)
no_torch_function = _resolve("torch:_C._disabled_torch_function_impl", PATCH)
without_torch_functions = _resolve("torch:_C.DisableTorchFunction", SHARDING)
without_torch_dispatch = _resolve("torch:_C._DisableTorchDispatch", LAZY)
forbid_data_pointer = _resolve("torch:_C._set_throw_on_mutable_data_ptr", LAZY)
unsafe_view = _resolve("torch:ops.aten._unsafe_view.default", STAGES)
can_set_data = _resolve("torch:ops.aten._has_compatible_shallow_copy_type.default", STAGES)

# The dispatcher.
_DISPATCHING = (LAZY, FREEZING, PROFILING)
has_kernel = _resolve("torch:_C._dispatch_has_kernel", LAZY)
has_kernel_for = _resolve("torch:_C._dispatch_has_kernel_for_dispatch_key", *_DISPATCHING)
included_keys = _resolve("torch:_C._dispatch_tls_local_include_set", *_DISPATCHING)
excluded_keys = _resolve("torch:_C._dispatch_tls_local_exclude_set", *_DISPATCHING)
with_keys = _resolve("torch:_C._ForceDispatchKeyGuard", *_DISPATCHING)
DispatchKey = _resolve("torch:_C.DispatchKey", *_DISPATCHING)
DispatchKeySet = _resolve("torch:_C.DispatchKeySet", *_DISPATCHING)
_expect("torch:ops.aten.add.Tensor", "_schema _op_dk", *_DISPATCHING)

# Autograd.
current_autograd_node = _resolve("torch:_C._current_autograd_node", LAZY, PROFILING, PRUNING)
is_whole_backward = _resolve("torch.autograd:_is_checkpoint_valid", PRUNING)  # one with no list of inputs
will_execute_node = _resolve("torch:_C._will_engine_execute_node", PRUNING)
current_graph_task_id = _resolve("torch:_C._current_graph_task_id", STAGES)
_expect("torch.autograd.function:BackwardCFunction", "_set_sequence_nr", STAGES)
_expect("torch:Tensor", "_use_count", STAGES)
next_sequence_number = _resolve("torch.autograd:_get_sequence_nr", PROFILING)
_expect("torch.autograd.graph:", "_allow_mutation_on_saved_tensors_enabled", LAZY)
_expect("torch.autograd.graph:", "_engine_run_backward", PROFILING)
_expect("torch.autograd:", "_engine_run_backward", PROFILING)
_expect("torch.autograd.function:BackwardCFunction", "_sequence_nr", LAZY, PROFILING)
_expect("torch.autograd.function:InplaceFunction._backward_cls", "_forward_cls", LAZY)
_expect("torch.utils.checkpoint:_CheckpointFrame", "recompute_fn", HOOKS)
top_saved_tensor_hooks = compat.saved_tensor_hooks_tracker() or _resolve(
    "torch:_C._autograd._top_saved_tensors_default_hooks", HOOKS
)
_expect("torch:ScriptObject", "_type", PROFILING)

# Storages.
storage_use_count = compat.storage_use_counter() or _resolve("torch:_C._storage_Use_Count", RECYCLING, STAGES)
_expect("torch:UntypedStorage", "_cdata", RECYCLING, STAGES)
copy_on_write = _resolve("torch:_lazy_clone", SHARED_TABLES)
is_copy_on_write = _resolve("torch:_C._is_cow_tensor", SHARED_TABLES)
storage_address = _resolve("torch:_C._data_address", SHARED_TABLES)

# The way from `F.dropout` to its C++ code.
dropout_home = _resolve("torch:_VF", DROPOUT)
compiled_functions = _resolve("torch:_C._VariableFunctions", DROPOUT, STAGES)
register_script_builtin = _resolve("torch.jit._builtins:_register_builtin", DROPOUT)

# It has an entry once the program has called `torch.compile`.
_expect("torch._dynamo.eval_frame:", "cached_backends", STAGES)

# The loop over the parameters in Adam's step.
_expect("torch.optim.adam:", "_single_tensor_adam", ADAM)

# The step of a DataLoader that makes a batch, and where PyG keeps its graphs.
MapFetcher = _resolve("torch.utils.data._utils.fetch:_MapDatasetFetcher", BATCHING)
_expect("torch_geometric.data:InMemoryDataset", "_data _data_list", BATCHING)
_expect("torch_geometric.data.storage:BaseStorage", "_mapping", BATCHING)

# Where a program waits for a batch, and where a worker makes one.
LoaderIterator = _resolve("torch.utils.data.dataloader:_BaseDataLoaderIter", PROFILING)
_expect("torch.utils.data.dataloader:_BaseDataLoaderIter", "_num_workers", PROFILING)
DatasetKind = _resolve("torch.utils.data.dataloader:_DatasetKind", PROFILING)

# Modules.
_expect("torch.nn:Module", "_call_impl", PATCH, FREEZING, PROFILING)
_expect("torch.nn:Module", "_modules", PATCH, PROFILING, REMATERIALISING)
_expect("torch.nn:Module", "_compiled_call_impl", PATCH)
_expect("torch.nn:Module", "_parameters _buffers _non_persistent_buffers_set", REMATERIALISING)
_expect("torch.nn:Module", "_apply _load_from_state_dict", REMATERIALISING)
MODULE_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_expect("torch.nn:Module", " ".join(MODULE_HOOKS), PATCH)
_expect("torch.nn.modules.module:", " ".join(f"_global{name}" for name in MODULE_HOOKS), PATCH)

# Links between workers.
_expect("torch.distributed:ProcessGroupGloo", "_Options", SHARDING)
_expect("torch.distributed:ProcessGroupGloo._Options", "_timeout _threads _devices", SHARDING)

# PyG.
LAYER_HOOKS = tuple(
    f"_{step}_forward_{kind}"
    for step in ("propagate", "message", "aggregate", "message_and_aggregate", "edge_update")
    for kind in ("pre_hooks", "hooks")
)
_LAYER = "torch_geometric.nn:MessagePassing"
_expect(_LAYER, " ".join(LAYER_HOOKS), PATCH)
_expect(_LAYER, "_check_input _collect _lift _index_select _index_select_safe", PATCH)
_expect(_LAYER, "fuse aggr_module SUPPORTS_FUSED_EDGE_INDEX", PATCH)
_expect(
    "torch_geometric.utils:", "_segment _segment._torch_segment _scatter _scatter.scatter_argmax", SEGMENTS
)
_expect("torch_geometric.edge_index:", "_torch_sparse_spmm", EDGE_INDEX_SPMM)
_expect("torch_geometric.loader:ClusterData", "_metis", CLUSTER_DATA)
_expect("torch_geometric.nn:GCNConv", "_cached_edge_index _cached_adj_t", PATCH)
_expect("torch_geometric.loader:GraphSAINTEdgeSampler", "_sample_nodes", PATCH)
_expect("torch_geometric.nn:Aggregation", "_deterministic", PATCH)
_expect("torch_geometric.sampler:NeighborSampler", "_sample", SAMPLING)
_expect("torch_geometric.sampler.neighbor_sampler:", "to_csc to_hetero_csc", SAMPLING)
_expect("torch_geometric.loader.node_loader:", "filter_data filter_hetero_data", SAMPLING)
_expect("torch_geometric.loader.link_loader:", "filter_data filter_hetero_data", SAMPLING)
_expect("torch_geometric.loader.utils:", "index_select", SAMPLING)
