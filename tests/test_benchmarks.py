"""benchmarks/everything.py covers every public function and command."""

import inspect
from pathlib import Path

import typer

import losscast as lc
from losscast.cli import app

# These only store their arguments, and compute nothing.
CONSTRUCTORS = {"power_law", "isotropic", "dmft.zero_kernels", "enable_compilation_cache"}


def test_every_function_and_command_has_a_case(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent.parent / "benchmarks")
    from cases import COMMANDS, FUNCTIONS

    modules = {"": lc, "resolvent.": lc.resolvent, "volterra.": lc.volterra, "dmft.": lc.dmft}
    public = {
        prefix + name
        for prefix, module in modules.items()
        for name in dir(module)
        if not name.startswith("_")
        and callable(getattr(module, name))
        and not inspect.isclass(getattr(module, name))
    }
    assert public - {name.partition(":")[0] for name in FUNCTIONS} == CONSTRUCTORS
    assert set(COMMANDS) == set(typer.main.get_command(app).list_commands(None))
