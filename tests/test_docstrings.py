"""Run the doctests in src, and check that the public API has examples."""

import doctest
import inspect
import pkgutil
import re
from importlib import import_module
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SOURCE_DIRECTORY = ROOT / "src"
# Select by text, so that collection imports nothing and never runs vgcn.__main__.
DOCTEST_MODULES = sorted(
    ".".join(path.relative_to(SOURCE_DIRECTORY).with_suffix("").parts).removesuffix(".__init__")
    for path in SOURCE_DIRECTORY.rglob("*.py")
    if ">>> " in path.read_text(encoding="utf-8")
)
PUBLIC_NAMES = re.findall(
    r"^::: (\S+)$", (ROOT / "docs" / "api.md").read_text(encoding="utf-8"), re.MULTILINE
)


@pytest.mark.parametrize("module_name", DOCTEST_MODULES)
def test_doctests_pass(module_name, tmp_path, monkeypatch):
    monkeypatch.setenv("MPLBACKEND", "agg")
    # Empty globals make each example import what it uses.
    doctests = doctest.DocTestFinder().find(import_module(module_name), globs={})
    runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS)
    failure_reports = []
    for index, example_group in enumerate(doctests):
        (directory := tmp_path / str(index)).mkdir()
        monkeypatch.chdir(directory)
        runner.run(example_group, out=failure_reports.append)
    assert not runner.failures, "".join(failure_reports)
    assert runner.tries, f"{module_name} contains '>>>', but doctest found no example."


@pytest.mark.parametrize("name", PUBLIC_NAMES)
def test_public_name_has_example(name):
    """Require an example in a function's docstring, or in that of a class or a public member."""
    target = pkgutil.resolve_name(name)
    docstrings = [target.__doc__]
    if inspect.isclass(target):
        docstrings += [
            member.__doc__
            for base in target.__mro__
            if base.__module__.startswith("vgcn.")
            for member_name, member in vars(base).items()
            # Skip data attributes, whose __doc__ is that of their type.
            if not member_name.startswith("_") and hasattr(member, "__get__")
        ]
    parser = doctest.DocTestParser()
    assert any(parser.get_examples(docstring or "") for docstring in docstrings)
