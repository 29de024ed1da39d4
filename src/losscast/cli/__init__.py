"""The command-line interface: one module per command, and their shared helpers."""

import typer

from .dmft import dmft
from .fit import fit
from .predict import predict
from .runtime import wrap_command
from .scaling import scaling
from .sensitivities import sensitivities
from .sweep import sweep
from .tune import tune

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
app.command()(wrap_command(predict))
app.command()(wrap_command(dmft))
app.command()(wrap_command(tune))
app.command()(wrap_command(scaling))
app.command()(wrap_command(sensitivities))
app.command()(wrap_command(fit))
app.command()(wrap_command(sweep))


@app.callback()
def _describe_app() -> None:
    """Predict SGD's loss curve without training."""


def main() -> None:
    app(prog_name="losscast")
