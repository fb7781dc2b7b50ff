"""Tells the user's own code from that of libraries, so that the report and the check can name a line of it."""

import functools
import linecache
import os
import site
import sysconfig
from collections.abc import Iterable
from typing import NamedTuple

from edgefuse.core.call_sites import CallSite

_FRAMEWORKS = ("edgefuse", "torch", "torch_geometric")  # wherever they are installed
_GENERATED_BY_PYG = ("_propagate", "_edge_updater")
_PYTHONS_OWN = (sysconfig.get_path("stdlib") + os.sep, "<frozen ")
_PACKAGE_FOLDERS = ("purelib", "platlib", "scripts")
_INSTALLED = tuple(
    folder + os.sep for folder in (*map(sysconfig.get_path, _PACKAGE_FOLDERS), site.getusersitepackages())
)


class Line(NamedTuple):
    file: str
    number: int

    @property
    def source(self) -> str:
        return linecache.getline(self.file, self.number).strip()


@functools.lru_cache(4096)
def _is_framework(module: str, file: str) -> bool:
    is_generated = module.endswith(_GENERATED_BY_PYG) or file.startswith("<eval_with_key>")
    return is_generated or module.partition(".")[0] in _FRAMEWORKS


def is_users(module: str, file: str) -> bool:
    return not (file.startswith(_PYTHONS_OWN + _INSTALLED) or _is_framework(module, file))


def line_in(stack: Iterable[CallSite]) -> Line | None:
    """The user's innermost line. In a program that is installed as a package, it is the line that called torch."""
    installed = None
    is_in_framework = False
    for each in stack:
        if is_users(each.module, each.file):
            return Line(each.file, each.line or 0)
        if _is_framework(each.module, each.file):
            is_in_framework = True
        elif is_in_framework and installed is None and each.file.startswith(_INSTALLED):
            installed = Line(each.file, each.line or 0)
    return installed
