"""The wrapper of every command: it binds the options, and prints errors without a traceback."""

import functools
import inspect
import re
from collections.abc import Callable, Collection
from typing import Any

import typer

from .compilation import configure_jax
from .groups import call_with_options, iterate_options

# Library parameter names whose command-line option has another name.
_ALIASES = {"total_steps": "steps", "last": "steps", "num": "points"}


def wrap_command(function: Callable[..., None]) -> Callable[..., None]:
    """Wrap `function` to configure JAX, and to report invalid input with exit status 2.

    A parameter whose type is a dataclass stands for the options that are its fields.
    """

    @functools.wraps(function)
    def run_command(**options: Any) -> None:
        try:
            with configure_jax():
                call_with_options(function, options)
        except BrokenPipeError:
            raise
        except (ValueError, OSError, ImportError, MemoryError) as error:
            print_message(f"Error: {_substitute_option_names(str(error), options)}")
            raise typer.Exit(2) from None

    parameters = list(iterate_options(function))
    run_command.__signature__ = inspect.Signature(parameters)  # pyright: ignore[reportAttributeAccessIssue]
    run_command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run_command


def print_message(message: str) -> None:
    """Print `message` to standard error. Results go to standard output."""
    typer.echo(message, err=True)


def _substitute_option_names(message: str, options: Collection[str]) -> str:
    def to_option_name(match: re.Match[str]) -> str:
        name = match[1] if match[1] in options else _ALIASES.get(match[1], match[1])
        return "--" + name.replace("_", "-") if name in options else match[0]

    return re.sub(r"`(\w+)`", to_option_name, message)
