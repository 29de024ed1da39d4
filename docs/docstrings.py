"""A Griffe extension, which shows the docstrings' examples and Equinox's constructors."""

import dataclasses
import inspect
import re
from typing import Any

import griffe

_EXAMPLE = re.compile(r"^>>> .*(?:\n.+)*", re.MULTILINE)


class Docstrings(griffe.Extension):
    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        """Fence each doctest, which Markdown would take for nested quotations."""
        if obj.docstring:
            obj.docstring.value = _EXAMPLE.sub("```pycon\n\\g<0>\n```", obj.docstring.value)

    def on_class_members(self, *, cls: griffe.Class, **_: Any) -> None:
        """Add the `__init__` that a module gets at import, and that the source does not show."""
        if "__init__" in cls.members or isinstance(cls.parent, griffe.Function):
            return
        imported = griffe.dynamic_import(cls.path)
        if not dataclasses.is_dataclass(imported):
            return
        parameters = (
            griffe.Parameter(
                name,
                kind=griffe.ParameterKind[found.kind.name.lower()],
                default=None if found.default is found.empty else repr(found.default),
            )
            for name, found in inspect.signature(imported.__init__).parameters.items()
        )
        constructor = griffe.Function("__init__", parameters=griffe.Parameters(*parameters))
        cls.set_member("__init__", constructor)
