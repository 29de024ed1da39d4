"""The manual's examples run in order, its links resolve, and it lists every public name."""

import inspect
import re
import sys
import types
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pytest
from commands import run

import losscast as lc

ROOT = Path(__file__).parent.parent
README = ROOT / "README.md"
MANUAL = sorted(ROOT.glob("docs/*.md"))
BLOCK = re.compile(r"^```(python|sh|toml)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def extract_examples(page):
    """The Python blocks, files and commands of `page`, except commands marked `# needs ...`."""
    examples = []
    for language, code in BLOCK.findall(page.read_text("utf-8")):
        if language != "sh":
            examples.append((language, code))
            continue
        for line in code.replace("\\\n", " ").splitlines():
            command, _, comment = line.partition(" # ")
            if command.startswith("losscast ") and not comment.startswith("needs "):
                examples.append((language, command.removeprefix("losscast ")))
    return examples


def get_page_name(page):
    return page.name


@pytest.mark.parametrize(
    "page", list(filter(extract_examples, [README, *MANUAL])), ids=get_page_name
)
def test_the_examples_run(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    module = types.ModuleType("manual")
    monkeypatch.setitem(sys.modules, "manual", module)
    # A placeholder for the user's own arrays.
    features = np.random.default_rng(0).normal(size=(200, 8))
    np.savez("features.npz", x=features, y=features[:, 0] ** 3)
    for language, code in extract_examples(page):
        if language == "toml":
            Path(code.splitlines()[0].removeprefix("# ")).write_text(code, "utf-8")
            continue
        if language == "python":
            exec(compile(code, str(page), "exec"), vars(module))
            output = capsys.readouterr().out
        else:
            result = run(code)
            assert result.exit_code == 0, f"losscast {code}\n{result.output}"
            output = result.stdout
        assert not re.search(r"\bnan\b", output), code
    plt.close("all")


@pytest.mark.parametrize("page", [README, *MANUAL], ids=get_page_name)
def test_relative_link_targets_exist(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text("utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readme_links_every_page_and_notebook():
    text = README.read_text("utf-8")
    paths = (path.relative_to(ROOT) for path in [*MANUAL, *ROOT.glob("notebooks/*.ipynb")])
    assert [path for path in paths if f"]({path.as_posix()})" not in text] == []


@pytest.mark.parametrize("module", [lc, lc.resolvent, lc.volterra, lc.dmft, lc.schedules])
def test_the_api_page_has_every_public_name(module):
    public = {
        name: value
        for name, value in vars(module).items()
        if not name.startswith("_") and not inspect.ismodule(value)
    }
    if module is lc.schedules:
        # Its classes are documented by the functions that make them.
        functions = filter(inspect.isfunction, public.values())
        public = [
            function.__name__ for function in functions if function.__module__ == module.__name__
        ]
    prefix = "losscast.schedules" if module is lc.schedules else module.__name__
    page = (ROOT / "docs/api.md").read_text("utf-8")
    documented_names = re.findall(rf"^::: {prefix}\.(?:predict\.)?(\w+)$", page, re.MULTILINE)
    assert public
    assert [name for name in public if name not in documented_names] == []
