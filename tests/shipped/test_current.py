"""The shipped results are those of today's studies and code, and the manual's tables are theirs."""

import runpy
from pathlib import Path

import pytest

import fljax
from fljax.files import runs_folder
from fljax.shipped.placing import require_same_settings
from fljax.shipped.summaries import conditions
from fljax.study.study import load_study

ROOT = Path(__file__).parents[2]
NAMES = sorted(path.stem for path in (runs_folder() / "shipped").glob("*.json"))
BUNDLED_DATA = ("leaderboard", "backdoors", "evasion", "breakdown", "privacy", "personal")


def test_the_tables_in_the_manual_are_made_from_the_shipped_files():
    script = runpy.run_path(str(ROOT / "scripts" / "result_tables.py"))
    pages = script["rewritten"]()
    assert {"README.md", "findings.md", "leaderboard.md", "attention.md"} <= {page.name for page in pages}
    for page, text in pages.items():
        assert page.read_text(encoding="utf-8") == text, f"Run `make docs` for {page.name}."


@pytest.mark.parametrize("name", NAMES)
def test_the_rules_and_settings_are_todays(name):
    shipped = fljax.load_shipped(name)
    rules = load_study(name, {"seed": 1, "attack": {"attention_imdb": "word_trigger"}.get(name, "badnets")}).cells
    assert all(cell.identity["aggregator"] == shipped.provenance["rules"][cell.labels["aggregator"]] for cell in rules)
    study = load_study(name, {"aggregator": "fedavg", "seed": 1})
    if name in BUNDLED_DATA:
        require_same_settings(study, shipped)
    for cell in study.cells:
        for key, value in conditions(cell.identity).items():
            assert key.startswith("start_from") or value in shipped.provenance["settings"][key], key


def test_the_leaderboard_has_every_rule_and_both_searches():
    cells = fljax.load_shipped("leaderboard").cells
    assert {rule.name for rule in fljax.aggregators.AGGREGATORS if rule.builtin} - set(cells["aggregator"]) == set()
    assert cells.groupby("aggregator").size().nunique() == 1
    for _, attacks in cells.groupby("dataset")["attack"]:
        assert attacks.eq("adaptive").any() and attacks.str.endswith("evade").any()


def test_no_rate_of_the_leaderboard_is_at_an_end_of_its_range():
    shipped = fljax.load_shipped("leaderboard")
    tried = shipped.trials["clients.lr"]
    assert shipped.cells["clients.lr"].between(tried.min(), tried.max(), inclusive="neither").all()
