"""The examples in the source's docstrings.

They run from here and not by `--doctest-modules`, so that they have the other tests' environment, and so that
only modules with examples are imported, each under the name that aiquery itself uses for it.
"""

import doctest
import importlib
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PACKAGES = {"aiquery": "aiquery", "udfs": "aiquery.udfs", "tracing_tables": "tracing_tables"}
"""Each folder, and the name under which it is imported."""


def prompts(file):
    return re.findall(r'^ *(?:r?""")?>>> .*', file.read_text(), re.M)


def modules_with_examples():
    for folder, package in PACKAGES.items():
        for file in sorted((ROOT / folder).rglob("*.py")):
            if any("+SKIP" not in prompt for prompt in prompts(file)):
                parts = file.relative_to(ROOT / folder).with_suffix("").parts
                name = ".".join([package, *parts]).removesuffix(".__init__")
                yield pytest.param(name, file, id=name)


@pytest.mark.parametrize(("name", "file"), list(modules_with_examples()))
def test_docstring_examples(name, file):
    docstrings = doctest.DocTestFinder().find(importlib.import_module(name))
    found = sum(len(docstring.examples) for docstring in docstrings)
    assert found == len(prompts(file)), (
        "doctest sees only the docstrings of modules, classes and their functions"
    )

    runner, report = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS), []
    for docstring in docstrings:
        runner.run(docstring, out=report.append)
    assert not runner.failures, "".join(report)
