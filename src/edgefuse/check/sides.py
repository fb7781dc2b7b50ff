"""Sets up the process that runs one side of the check: its seeds, its recorder, and what stock may borrow."""

import importlib
import os
import random
import sys
import traceback
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING, Any, NoReturn

import edgefuse
from edgefuse.check.records import Job, Run, Side
from edgefuse.check.rollback import Journal
from edgefuse.core.imports import after_import
from edgefuse.core.report import report
from edgefuse.pyg.stand_ins import workers

if TYPE_CHECKING:
    from edgefuse.check.recorder import Recorder

_SEED = 0
_OUR_FOLDERS = tuple(os.path.join(edgefuse.__path__[0], name, "") for name in ("check", "cli"))


class _NoPatch:
    """What `edgefuse.patch()` gives a script on the stock side."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        pass

    def __call__(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return function


def _no_patch(function: Any = None, /, *, static_graphs: bool = False) -> Any:
    importlib.import_module("torch_geometric")  # as the real one does
    return function or _NoPatch()


class ScriptProcess:
    """Nothing here imports torch before the script does, which may first set variables that torch reads."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._run = Run()
        self._pid = os.getpid()
        self._journal = Journal(job.own_folder)
        self._recorder: Recorder | None = None

    def start(self) -> None:
        random.seed(_SEED)
        self._journal.install()
        after_import(("numpy.random",), _seed_numpy)
        after_import(("torch",), self._watch_torch)
        if self._job.side != Side.PATCHED:
            vars(edgefuse)["patch"] = _no_patch
            if self._job.lends_extensions:
                workers.start()
                after_import(("torch_geometric",), _lend_samplers)

    def _watch_torch(self) -> None:
        import torch

        from edgefuse.check.recorder import Recorder

        self._journal.watch_torch()
        self._recorder = Recorder(self._job, self._run, self._finish)
        self._recorder.install()
        torch.manual_seed(_SEED)

    def watch_patched_layers(self) -> None:
        """Their fast paths do not pass through `Module.__call__`."""
        from torch.fx import GraphModule
        from torch_geometric import nn

        assert self._recorder
        for kind in (nn.MessagePassing, nn.HeteroConv, nn.HeteroLinear, nn.HeteroDictLinear, GraphModule):
            if "__call__" in vars(kind):
                self._recorder.watch_calls(kind)

    def end(self) -> None:
        """When the script has ended by itself, in any way."""
        if os.getpid() != self._pid:
            return
        self._run.failure = _failure(sys.exception())
        if self._recorder and not (self._run.failure or self._run.steps or self._run.calls):
            self._recorder.add_variables(vars(sys.modules["__main__"]))
        self._finish()

    def _finish(self) -> NoReturn:
        """The script's `finally` blocks and exit handlers do not run, since they might save or upload its results."""
        found = report()
        if self._recorder:
            self._recorder.close()
        self._run.imported_pyg = "torch_geometric" in sys.modules
        self._run.report = found.to_dict()
        self._run.report_text = str(found)
        self._run.save(self._job.own_folder)
        with suppress(OSError, ValueError, AttributeError):  # the script may have closed or replaced it
            sys.stdout.flush()
        os._exit(0)


def _failure(error: BaseException | None) -> str:
    if isinstance(error, SystemExit):
        return f"It exited with {error.code!r}." if error.code else ""
    if error is None:
        return ""
    found = traceback.TracebackException.from_exception(error)
    found.stack[:] = [frame for frame in found.stack if not frame.filename.startswith(_OUR_FOLDERS)]
    return "".join(found.format()).rstrip()


def _seed_numpy() -> None:
    """Also the generators that are made without a seed, which draw one from the system."""
    module: Any = sys.modules["numpy.random"]
    module.seed(_SEED)
    module.bit_generator.randbits = random.Random(_SEED).getrandbits


def _lend_samplers() -> None:
    """With `workers.start`, this is all that the patch supplies in place of PyG's compiled extensions."""
    from edgefuse.pyg import installation
    from edgefuse.pyg.loaders import hgt
    from edgefuse.pyg.loaders import installation as sampling
    from edgefuse.pyg.stand_ins import clusters, segments

    sampling.install_permanently()
    hgt.install(ExitStack())
    clusters.install(ExitStack())
    installation.rebind(segments.swaps())
