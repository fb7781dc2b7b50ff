"""Reads from a call stack what the program is doing, for the sampler."""

import enum
import functools
import inspect
import os
import sysconfig
from collections.abc import Container
from types import CodeType, FrameType
from typing import NamedTuple

from edgefuse.core.call_sites import MODULE_CALLERS, called_module


class Role(enum.Enum):
    """What a function is for. The values are the names that a profile shows."""

    IMPORTING = "imports"
    COMPILING = "compiling"
    MODULE = "module"
    BACKWARD = "backward"
    OPTIMISER = "optimiser"
    SAMPLING = "sampling"
    COPYING = "copying"
    COLLATING = "collating"
    READING = "reading"
    WAITING = "waiting for workers"
    SAVING = "saving"
    FETCHING = "fetching"  # a DataLoader reads the items and then collates them
    TORCH = "torch"  # any other function of torch, PyG or edgefuse
    OTHER = "other"


class Activity(NamedTuple):
    role: Role
    name: str = ""  # the class of the outermost module, or else the program's line
    is_in_eval_mode: bool = False
    precedes_model: bool = False  # no module had been seen running yet


ONE_OFF = (Role.IMPORTING, Role.COMPILING)
LOADING = (Role.SAMPLING, Role.COPYING, Role.COLLATING, Role.READING, Role.WAITING)

_FRAMEWORKS = ("torch", "torch_geometric", "edgefuse")
_STANDARD_LIBRARY = (sysconfig.get_path("stdlib") + os.sep, "<frozen ")
_PACKAGES = (sysconfig.get_path("purelib") + os.sep, sysconfig.get_path("platlib") + os.sep)
# The first entry counts whose text begins a function's "module:name".
_ROLES = {
    Role.IMPORTING: "importlib._bootstrap:_find_and_load _frozen_importlib:_find_and_load",
    Role.COMPILING: "edgefuse.jit.compiler:_compile torch._dynamo.convert_frame:_compile torch._inductor.compile_fx:",
    Role.BACKWARD: "torch.autograd.graph:_engine_run_backward",
    Role.OPTIMISER: "torch.optim. torch.nn.utils.clip_grad: torch.nn.modules.module:zero_grad torch.amp.grad_scaler:",
    Role.SAVING: "torch.serialization:save",
    Role.SAMPLING: (
        "torch.utils.data.sampler: torch_geometric.sampler. torch_geometric.utils._negative_sampling: "
        "torch_geometric.utils._subgraph: torch_geometric.loader.neighbor_sampler:sample "
        "torch_geometric.loader.graph_saint:_sample torch_geometric.nn.kge.loader:sample "
        "edgefuse.graph.sampling. edgefuse.pyg.negative_sampling: edgefuse.extensions.sparse.samplers:"
    ),
    Role.COPYING: (
        "torch.utils.data._utils.pin_memory: torch_geometric.loader.utils: torch_geometric.data.data:to "
        "torch_geometric.loader.node_loader:filter_fn torch_geometric.loader.link_loader:filter_fn "
        "torch_geometric.loader.prefetch:non_blocking_transfer edgefuse.pyg.loaders.batches:"
    ),
    Role.COLLATING: (
        "torch.utils.data._utils.collate: torch_geometric.data.collate: torch_geometric.data.batch:from_data_list "
        "edgefuse.pyg.loaders.collation: edgefuse.pyg.loaders.stored_graphs:"
    ),
    Role.FETCHING: "torch.utils.data._utils.fetch:fetch",
    Role.READING: "torch.utils.data.dataset: torch_geometric.data.dataset:__getitem torch.serialization:load",
    Role.WAITING: "queue:get multiprocessing.queues:get multiprocessing.pool: concurrent.futures._base:result",
}
_PREFIXES = {role: tuple(text.split()) for role, text in _ROLES.items()}
_READERS = ("__getitem__", "__getitems__", "__next__")
_NOT_LOADERS = (*_FRAMEWORKS, "tqdm", "rich")


def is_framework(module: str) -> bool:
    return module.partition(".")[0] in _FRAMEWORKS


@functools.lru_cache(1 << 14)
def _role_of(code: CodeType, module: str) -> Role:
    for role, prefixes in _PREFIXES.items():
        if f"{module}:{code.co_name}".startswith(prefixes):
            return role
    is_generator = code.co_flags & inspect.CO_GENERATOR and code.co_name != "<genexpr>"
    may_load = module.partition(".")[0] not in _NOT_LOADERS and not _is_standard(code.co_filename)
    if may_load and (is_generator or code.co_name in _READERS):
        return Role.READING
    return Role.TORCH if is_framework(module) else Role.OTHER


def _is_standard(file: str) -> bool:
    return file.startswith(_STANDARD_LIBRARY) and not file.startswith(_PACKAGES)


def line_of(frame: FrameType) -> str:
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"


def activity_of(frame: FrameType | None, loop: Container[CodeType]) -> Activity:
    """The functions in `loop` hold the training loop itself, so they are no loader even if they are generators."""
    roles: list[Role] = []  # innermost first
    lines = []
    module_frame = None
    while frame is not None:
        code = frame.f_code
        home = str(frame.f_globals.get("__name__"))
        role = Role.OTHER if code in loop else _role_of(code, home)
        if code.co_name in MODULE_CALLERS and MODULE_CALLERS[code.co_name][0] == home:
            module_frame = frame
        if role in ONE_OFF:
            return Activity(role)
        if role is Role.BACKWARD:
            break
        roles.append(role)
        if not (is_framework(home) or _is_standard(code.co_filename)):
            lines.append(frame)
        # What is around a script that trains as it is imported is no part of the work.
        frame = None if code.co_name == "<module>" and code in loop else frame.f_back
    else:
        role = _main_role(roles)
        if module_frame is not None and (found := _module_activity(module_frame)):
            return found
    own = (each for each in lines if not each.f_code.co_filename.startswith(_PACKAGES))
    line = next(own, lines[0] if lines else None)
    return Activity(role, line_of(line) if line else "")


def _module_activity(frame: FrameType) -> Activity | None:
    try:
        module = called_module(frame)
    except KeyError:  # the call has ended meanwhile
        return None
    state = vars(module)
    kind = type(state.get("_rematerialised", module)).__name__
    return Activity(Role.MODULE, kind, not state.get("training", True))


def _main_role(roles: list[Role]) -> Role:
    """Sampling and collating read items too, so those roles come first."""
    for role in roles:
        if role in (Role.SAVING, Role.OPTIMISER, Role.SAMPLING, Role.COPYING, Role.COLLATING):
            return role
    if Role.WAITING in roles and Role.TORCH not in roles:
        return Role.WAITING
    if Role.READING in roles:
        return Role.READING
    if Role.FETCHING in roles:
        return Role.COLLATING
    return Role.TORCH if Role.TORCH in roles else Role.OTHER
