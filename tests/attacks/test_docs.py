import doctest
import inspect
import re
import runpy
from pathlib import Path

import pytest

from fljax import aggregators, attacks

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("attack", list(attacks.ATTACKS), ids=lambda attack: attack.name)
def test_an_attack_is_exported_and_its_example_runs(attack):
    assert attack.name in attacks.__all__
    names = {attack.name: getattr(attacks, attack.name)}
    example = doctest.DocTestParser().get_doctest(attack.__doc__, names, attack.name, None, 0)
    failed, attempted = doctest.DocTestRunner().run(example)
    assert attempted and not failed


@pytest.mark.parametrize("method", [*attacks.ATTACKS, *aggregators.AGGREGATORS, *aggregators.PRE_AGGREGATORS], ids=repr)
def test_every_option_is_described(method):
    assert set(method.options) <= set(re.findall(r"^    (\w+): ", inspect.getdoc(method), re.MULTILINE))


def test_the_page_of_methods_is_current():
    page = runpy.run_path(str(ROOT / "scripts" / "write_methods.py"))["page"]()
    assert (ROOT / "docs" / "methods.md").read_text(encoding="utf-8") == page, "Run scripts/write_methods.py."
