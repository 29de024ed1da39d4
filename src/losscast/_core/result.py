"""The base class of every result."""

import contextlib

import jax

from .printing import ReprMixin
from .validation import is_traced
from .xarray_export import XarrayMixin

# A printed table has at most this many rows.
MAX_PRINTED_ROWS = 12


class AbstractResult(XarrayMixin, ReprMixin):
    """A pytree whose `repr` is `_describe()`, or its list of fields if it is traced or batched."""

    def _is_single(self) -> bool:
        raise NotImplementedError

    def _describe(self) -> str:
        raise NotImplementedError

    def __repr__(self) -> str:
        # `jax.tree.map` may have replaced the leaves with objects of any type.
        with contextlib.suppress(AttributeError, TypeError, ValueError, IndexError):
            if not is_traced(self) and self._is_single():
                with jax.ensure_compile_time_eval():
                    return self._describe()
        return ReprMixin.__repr__(self)

    def _require_single(self) -> None:
        if not self._is_single():
            raise ValueError(
                "This result is batched over several members. Select one with "
                "jax.tree.map(lambda x: x[0], result)."
            )
