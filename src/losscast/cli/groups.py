"""Options that several commands share are written once, as the fields of a dataclass."""

import dataclasses
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any


def iterate_options(function: Callable[..., Any]) -> Iterator[inspect.Parameter]:
    """Yield the parameters of `function`, with each dataclass expanded into its fields."""
    for parameter in _get_parameters(function):
        if _is_group(parameter):
            yield from iterate_options(parameter.annotation)
        else:
            yield parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY)


def call_with_options(function: Callable[..., Any], options: Mapping[str, Any]) -> Any:
    """Call `function` with `options`, grouped into their dataclasses."""
    arguments = {
        parameter.name: call_with_options(parameter.annotation, options)
        if _is_group(parameter)
        else options[parameter.name]
        for parameter in _get_parameters(function)
    }
    return function(**arguments)


def _get_parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
    return list(inspect.signature(function, eval_str=True).parameters.values())


def _is_group(parameter: inspect.Parameter) -> bool:
    return isinstance(parameter.annotation, type) and dataclasses.is_dataclass(parameter.annotation)
