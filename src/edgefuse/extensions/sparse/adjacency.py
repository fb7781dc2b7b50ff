"""What PyG's `ToSparseTensor` returns to a program that never imports torch_sparse.

Such a program may expect torch's sparse tensor, as it gets without torch-sparse, or a `SparseTensor`, as it gets with
it. This is the former, and answers as the latter wherever torch's own would raise.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch import Tensor

from edgefuse.core import internals
from edgefuse.core.call_sites import call_site
from edgefuse.extensions.sparse.base import as_operand
from edgefuse.extensions.sparse.storage import SparseStorage
from edgefuse.extensions.sparse.tensor import SparseTensor

_MERGE_DUPLICATES = ("to_symmetric", "coalesce")
_ADVICE = "import torch_sparse before ToSparseTensor runs, to get a SparseTensor from the start"


def _is_attribute_syntax() -> bool:
    """True for `adj_t.coo`. `hasattr(adj_t, "coo")` asks which kind it is, and must get the unpatched answer."""
    caller = call_site(skip=(__file__,))
    return caller is not None and caller.instruction in ("LOAD_ATTR", "LOAD_METHOD")


def _class_preserving(name: str) -> Callable[..., Any]:
    """Tensor's method, with a result that is an AdjacencyTensor too."""

    def method(self: AdjacencyTensor, *args: Any, **kwargs: Any) -> Any:
        result = getattr(Tensor, name)(self, *args, **kwargs)
        if result is self:
            return self
        exact = self._exact
        if exact is not None:
            exact = exact.t() if name == "t" else exact.to(result).copy()
        return as_adjacency(result, self._has_values, exact.clone() if exact and name == "clone" else exact)

    return method


def _torch_first(name: str) -> Callable[..., Any]:
    """Tensor's method, or SparseTensor's where that one raises."""

    def method(self: AdjacencyTensor, *args: Any, **kwargs: Any) -> Any:
        try:
            if any(isinstance(argument, SparseTensor) for argument in args):
                raise TypeError(f"torch's {name} takes no SparseTensor")
            return getattr(Tensor, name)(self, *args, **kwargs)
        except (RuntimeError, TypeError) as refusal:
            try:
                result = self._sparse_tensor_method(name)(*map(as_operand, args), **kwargs)
            except (TypeError, ValueError, IndexError, RuntimeError):
                raise refusal from None
        self._restore_duplicates(name)
        return result

    return method


class AdjacencyTensor(Tensor):
    __torch_function__ = internals.no_torch_function
    _has_values: bool = True  # if not, torch's tensor holds ones
    _exact: SparseTensor | None = None  # kept from the start only if torch's tensor has merged duplicates
    replace_with: Callable[[Tensor, SparseTensor], None] | None = None  # in the object that holds it

    def as_sparse_tensor(self) -> SparseTensor:
        if self._exact is not None:
            return self._exact
        plain = self if self.requires_grad else self.detach()  # a view of `self` would prevent `_in_place`
        if self.layout == torch.sparse_csr:
            matrix = SparseTensor.from_torch_sparse_csr_tensor(plain)
        else:
            matrix = SparseTensor.from_torch_sparse_coo_tensor(plain.to_sparse_coo())
        if not self._has_values and not self.requires_grad and matrix.storage.value().eq(1).all():
            matrix.set_value_(None)
        self._exact = None if self.requires_grad else matrix
        return matrix

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(SparseTensor, name) or not _is_attribute_syntax():
            raise AttributeError(f"'Tensor' object has no attribute {name!r}")
        self._restore_duplicates(name)
        return self._sparse_tensor_method(name)

    def _sparse_tensor_method(self, name: str) -> Any:
        is_in_place = name == "__imul__" or (name.endswith("_") and not name.endswith("__"))
        return self._in_place(name) if is_in_place else getattr(self.as_sparse_tensor(), name)

    def _restore_duplicates(self, name: str) -> None:
        """Once the method `name` has counted the duplicate edges that torch merged, products must count them too."""
        exact = self._exact
        if exact is not None and name not in _MERGE_DUPLICATES and exact.nnz() != self._nnz():
            self._take_entries(exact, f"{name} cannot give this adj_t its duplicate edges back")

    def _take_entries(self, matrix: SparseTensor, refusal: str) -> SparseTensor:
        """The object that holds this tensor gets the SparseTensor, and anyone else its entries."""
        exact = self.as_sparse_tensor()
        replace_with = self.replace_with  # the swap below loses it
        if matrix.dim() == 2:
            changed = matrix.to_torch_sparse_csr_tensor()
        else:
            changed = matrix.to_torch_sparse_coo_tensor().coalesce()
        try:
            torch.utils.swap_tensors(self, as_adjacency(changed, matrix.has_value(), exact))
        except RuntimeError:
            raise RuntimeError(f"{refusal} while it has views or is in use by autograd; {_ADVICE}") from None
        exact.storage = matrix.storage  # an earlier change may have given `exact` to the holder
        if replace_with is not None:
            replace_with(self, exact)
        return exact

    def _in_place(self, name: str) -> Callable[..., SparseTensor]:
        def method(*args: Any, **kwargs: Any) -> SparseTensor:
            matrix = getattr(self.as_sparse_tensor().copy(), name)(*args, **kwargs)
            return self._take_entries(matrix, f"{name} cannot change this adj_t")

        return method

    @property
    def storage(self) -> SparseStorage:  # type: ignore[override]
        self._restore_duplicates("storage")
        return _AdjacencyStorage(self)

    to, cpu, cuda, t, clone = map(_class_preserving, ("to", "cpu", "cuda", "t", "clone"))
    float, double = map(_class_preserving, ("float", "double"))
    sum, mean, min, max = map(_torch_first, ("sum", "mean", "min", "max"))
    matmul, narrow, index_select = map(_torch_first, ("matmul", "narrow", "index_select"))
    add, mul, mul_, type_as = map(_torch_first, ("add", "mul", "mul_", "type_as"))
    permute, masked_select = map(_torch_first, ("permute", "masked_select"))
    coalesce, is_coalesced = map(_torch_first, ("coalesce", "is_coalesced"))
    __mul__, __rmul__, __imul__ = map(_torch_first, ("__mul__", "__rmul__", "__imul__"))
    __add__, __matmul__, __getitem__ = map(_torch_first, ("__add__", "__matmul__", "__getitem__"))

    def _plain(self) -> Tensor:
        return self.detach().requires_grad_(self.requires_grad)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(self._plain())

    def __reduce_ex__(self, protocol: Any) -> Any:
        """As torch's own tensor, so that the file opens without edgefuse."""
        return self._plain().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> AdjacencyTensor:
        plain = self.detach().clone().requires_grad_(self.requires_grad)
        return as_adjacency(plain, self._has_values, copy.deepcopy(self._exact, memo))


class _AdjacencyStorage(SparseStorage):
    """`adj_t.storage`. New values that are given to it reach torch's tensor too."""

    __slots__ = ("_adjacency",)  # so that copies, which take `__dict__`, are free of it

    def __init__(self, adjacency: AdjacencyTensor) -> None:
        self._adjacency = adjacency
        self.__dict__ = vars(adjacency.as_sparse_tensor().storage)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "_value":
            self.__dict__ = vars(self._adjacency._in_place("set_value_")(value, "coo").storage)
        else:
            super().__setattr__(name, value)

    def __reduce__(self) -> tuple[Any, ...]:
        return SparseStorage.copy, (self.copy(),)


def as_adjacency(matrix: Any, has_values: bool, exact: SparseTensor | None) -> AdjacencyTensor:
    """Changes the class of `matrix`, which must be a sparse tensor that no one else holds."""
    matrix.__class__ = AdjacencyTensor
    matrix._has_values = has_values
    matrix._exact = exact
    return matrix


def _for_another_process(adjacency: AdjacencyTensor) -> tuple[Any, ...]:
    return as_adjacency, (adjacency._plain(), adjacency._has_values, adjacency._exact)


ForkingPickler.register(AdjacencyTensor, _for_another_process)
