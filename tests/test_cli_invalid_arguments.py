"""Every option of every command, given each kind of bad value, succeeds or names the option."""

import inspect
import time

import jax
import numpy as np
import pytest
from commands import run

from losscast.cli import app

POWER_LAW = "--alpha 0.7 --beta 0.7"
LOGS = "a.csv b.csv"
# Arguments of a small problem for each command, to which one invalid option is added.
BASE_ARGUMENTS = {
    "predict": f"{POWER_LAW} --width 20 --steps 100 --lr 0.1 --schedule wsd",
    "sensitivities": f"{POWER_LAW} --width 20 --steps 100 --lr 0.1 --schedule wsd",
    "tune": f"{POWER_LAW} --width 20 --schedule wsd",
    "scaling": f"{POWER_LAW} --points 1",
    "dmft": "--dim 10 --steps 2 --particles 256 --schedule wsd",
    "fit": "--load fit.json --schedule wsd",
}
# The other options that an option requires to have any effect.
REQUIRED_OPTIONS = {
    "--drop-at": "--schedule step",
    "--drop-factor": "--schedule step",
    "--batch-fraction": "--samples 30",
    "--runs": "--simulate",
    "dmft --alpha": "--beta 0.7",
    "dmft --beta": "--alpha 0.7",
}
# Options that replace the base arguments.
REPLACEMENT_ARGUMENTS = {"--data": "", "logs": ""}
REPLACEMENT_ARGUMENTS |= dict.fromkeys(
    ["fit --loss", "--logged-lr", "--step-column", "--run"], LOGS
)

# String options also receive these values.
NUMBERS = ["-1", "0", "nan", "inf", "1e300", "1" + "0" * 400, ""]
FILES = ["missing.{}", "missing/file.{}", "empty.{}", "directory.{}", "junk.{}", "junk.txt", ""]
FILES.append("long" * 100 + ".{}")
SUFFIXES = {"--data": "npz", "--plot": "png", "--plot-kernels": "png", "--load": "json"}
SUFFIXES["--save"] = "json"
COMMANDS = {entry.callback.__name__: entry.callback for entry in app.registered_commands}


def generate_cases():
    for name in BASE_ARGUMENTS:
        for option in inspect.signature(COMMANDS[name]).parameters.values():
            kind = str(option.annotation.__origin__)
            flag = option.name if option.name == "logs" else "--" + option.name.replace("_", "-")
            if "bool" not in kind:
                yield name, flag, "Path" in kind


def get_arguments(table, command, option, default):
    return table.get(f"{command} {option}", table.get(option, default)).split()


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory, steps = tmp_path_factory.mktemp("invalid_arguments"), np.arange(10.0, 501, 10)
    for name, lr in {"a.csv": 0.1, "b.csv": 0.05}.items():
        rows = np.c_[steps, np.full_like(steps, lr), 2 + (lr * steps) ** -0.5]
        np.savetxt(directory / name, rows, delimiter=",", header="step,lr,loss", comments="")
    # The problems are small, so compilation is all of the cost.
    jax.config.update("jax_disable_most_optimizations", True)
    run(
        [
            "fit",
            *(str(directory / name) for name in LOGS.split()),
            "--save",
            f"{directory}/fit.json",
        ]
    )
    yield directory
    jax.config.update("jax_disable_most_optimizations", False)


def write_files(directory):
    for suffix in {*SUFFIXES.values(), "csv", "txt"}:
        (directory / f"empty.{suffix}").touch()
        (directory / f"directory.{suffix}").mkdir(exist_ok=True)
        (directory / f"junk.{suffix}").write_bytes(bytes(range(256)))
        (directory / f"missing.{suffix}").unlink(missing_ok=True)


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize(("command", "option", "is_file"), list(generate_cases()))
def test_option_value_succeeds_or_fails_fast_with_one_message(
    command, option, is_file, directory, monkeypatch
):
    monkeypatch.chdir(directory)
    arguments = get_arguments(REPLACEMENT_ARGUMENTS, command, option, BASE_ARGUMENTS[command])
    arguments += get_arguments(REQUIRED_OPTIONS, command, option, "") + [
        option
    ] * option.startswith("--")
    for pattern in FILES if is_file else NUMBERS:
        write_files(directory)
        value, start = pattern.format(SUFFIXES.get(option, "csv")), time.process_time()
        result = run([command, *arguments, value])
        if result.exit_code == 0:
            assert result.stdout and value not in ("nan", ""), value
            continue
        assert result.exit_code == 2 and not result.stdout, value
        # Logs have no option, so their message names the file.
        assert (option if option.startswith("--") else value) in result.stderr, value
        assert result.stderr.count("Error") == 1 and time.process_time() - start < 3, value


def test_every_command_is_in_the_table():
    # A sweep's options are in its file, and test_cli_sweep.py covers their invalid values.
    assert set(COMMANDS) - {"sweep"} == set(BASE_ARGUMENTS)
