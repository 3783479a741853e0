"""Whatever changes a result changes its cell's name, and nothing that differs between two processes does."""

import functools
import os
import subprocess
import sys
import threading
import types
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st

import fljax
from fljax.aggregators.base import Aggregator
from fljax.attacks.base import DataAttack
from fljax.study.study import load_study
from tests import tiny
from tests.study.test_matrix import cell_id, labels


class Net(nn.Module):
    width: int = 4
    start: object = nn.initializers.normal(0.1)

    @nn.compact
    def __call__(self, x):
        return nn.Dense(4)(nn.relu(nn.Dense(self.width, kernel_init=self.start)(x.reshape(len(x), -1))))


class Dropping(nnx.Module):
    def __init__(self, rate=0.1, act=nnx.relu, seed=0):
        self.out, self.drop, self.act = nnx.Linear(64, 4, rngs=nnx.Rngs(seed)), nnx.Dropout(rate, rngs=nnx.Rngs(0)), act

    def __call__(self, x):
        return self.out(self.drop(self.act(x.reshape(len(x), -1))))


def scaled(updates, *, scale: float = 1.0):
    return jax.tree.map(lambda x: scale * x.mean(0), updates)


class Scaler:
    def __init__(self, scale):
        self.scale = scale

    def __call__(self, updates):
        return scaled(updates, scale=self.scale)


def defined(text, **scope):
    """`rule` as a notebook's cell defines it."""
    scope |= {"__name__": "__main__", "scaled": scaled, "jax": jax, "jnp": jnp, "fljax": fljax}
    exec(compile(text, f"/tmp/ipykernel_{os.getpid()}/1.py", "exec"), scope)
    return scope["rule"]


def in_module(scale):
    module = types.ModuleType("helpers")
    module.scale, module.lock = scale, threading.Lock()
    return defined("def rule(u): return scaled(u, scale=helpers.scale)", helpers=module)


def closure(scale):
    return lambda updates: scaled(updates, scale=scale)


def stateful(scale):
    def rule(updates, *, state):
        return fljax.Aggregate(scaled(updates, scale=state), state=state)

    return Aggregator(rule, init=lambda updates: jnp.float32(scale))


def wrapping(scale):
    @functools.wraps(fljax.aggregators.fedavg.fn, assigned=("__module__", "__name__"))
    def rule(updates):
        return scaled(updates, scale=scale)

    del rule.__wrapped__
    return rule


def takes(updates, *, how=None):
    return scaled(updates, scale=how() if callable(how) else how)


RULES = {
    "partial": lambda s: functools.partial(scaled, scale=s),
    "positional partial": lambda s: functools.partial(lambda scale, updates: scaled(updates, scale=scale), s),
    "closure": closure,
    "array": lambda s: closure(np.float32([s])),
    "device array": lambda s: closure(jnp.float32(s)),
    "callable": Scaler,
    "method": lambda s: Scaler(s).__call__,
    "jit": lambda s: jax.jit(closure(s)),
    "init": stateful,
    "wraps": wrapping,
    "module": in_module,
    "constant": lambda s: defined(f"rule = lambda u: scaled(u, scale={s})"),
    "default": lambda s: defined("def rule(u, scale=S): return scaled(u, scale=scale)", S=s),
    "global": lambda s: defined("def rule(u): return scaled(u, scale=S['a'][0])", S={"a": [s]}),
    "set": lambda s: defined(
        "def rule(u): return scaled(u, scale=S * ('b' in {'a', 'b', 'c'}) * len(T))", S=s, T={*"xy"}
    ),
    "helper": lambda s: defined(f"def h(n): return h(n - 1) if n else {s}\ndef rule(u): return scaled(u, scale=h(1))"),
    "class attribute": lambda s: defined(f"class C:\n    s = {s}\ndef rule(u): return scaled(u, scale=C.s)"),
    "live option": lambda s: {"name": takes, "how": lambda: s},
    "array option": lambda s: {"name": takes, "how": jnp.float32(s)},
    "pre": lambda s: {"name": "fedavg", "pre": [lambda u: jax.tree.map(lambda x: s * x, u)]},
}


def poison(images, labels, *, target_label: int = 0):
    return images, labels


def linen_class(s):
    class Local(nn.Module):
        @nn.compact
        def __call__(self, x):
            return s * nn.Dense(4)(x.reshape(len(x), -1))

    return Local


OTHERS = {
    "field": lambda s: {"model": Net(int(8 * s))},
    "initialiser": lambda s: {"model": Net(start=nn.initializers.normal(s))},
    "nested": lambda s: {"model": nn.Sequential([Net(int(8 * s)), nn.relu])},
    "remat": lambda s: {"model": nn.remat(linen_class(s))()},
    "class": lambda s: {"model": linen_class(s)},
    "rate": lambda s: {"model": Dropping(s / 2)},
    "activation": lambda s: {"model": Dropping(act=nnx.gelu if s == 1 else nnx.relu)},
    "weights": lambda s: {"model": Dropping(seed=int(s))},
    "factory": lambda s: {"model": lambda: Net(int(8 * s))},
    "trigger": lambda s: {"attack": DataAttack(poison, trigger=lambda images: images * s)},
    "mask": lambda s: {"attack": DataAttack(poison, gradient_mask=lambda update: s)},
    "flat": lambda s: {"aggregator": Aggregator(scaled, flat=s == 1)},
    "then": lambda s: {"attack": {"name": "badnets", "then": closure(s)}},
}
LIVE = {kind: lambda s, make=make: {"aggregator": make(s)} for kind, make in RULES.items()} | OTHERS


def names():
    return [cell_id(version=1, **make(s)) for make in LIVE.values() for s in (1.0, 0.5)]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", LIVE)
def test_live_objects_that_differ_get_two_names_and_two_labels(kind):
    one, again, other = (LIVE[kind](s) for s in (1.0, 1.0, 0.5))
    assert cell_id(version=1, **one) == cell_id(version=1, **again) != cell_id(version=1, **other)
    [key] = one
    for version in (1, None):
        first, second = labels(key, version=version, matrix={key: [one[key], other[key]]})
        assert first != second
        assert max(len(first), len(second)) < 50


@pytest.mark.slow
def test_another_process_gives_the_same_names():
    script = "from tests.study.test_identity import names; print(*names())"
    root, environment = Path(__file__).parents[2], os.environ | {"PYTHONHASHSEED": "7"}
    assert (
        subprocess.check_output([sys.executable, "-c", script], cwd=root, env=environment, text=True).split() == names()
    )


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("field", ["Net(width=8)", "Net(width=4)"]),
        ("rate", ["Dropping(drop.rate=0.5)", "Dropping(drop.rate=0.25)"]),
        ("activation", ["Dropping(act=gelu)", "Dropping(act=relu)"]),
        ("weights", ["Dropping", "Dropping #2"]),
        ("partial", ["scaled(scale=1)", "scaled(scale=0.5)"]),
        ("closure", ["<lambda>(scale=1)", "<lambda>(scale=0.5)"]),
        ("callable", ["Scaler(scale=1)", "Scaler(scale=0.5)"]),
        ("array option", ["takes(how=1)", "takes(how=0.5)"]),
    ],
)
def test_labels_say_what_differs(kind, expected):
    one, other = LIVE[kind](1.0), LIVE[kind](0.5)
    [key] = one
    assert labels(key, version=1, matrix={key: [one[key], other[key]]}) == expected


def test_tied_weights_are_not_equal_weights():
    def pair(tied):
        first, second = (nnx.Linear(64, 64, rngs=nnx.Rngs(0)) for _ in range(2))
        return nnx.Sequential(lambda x: x.reshape(len(x), -1), first, first if tied else second, Dropping())

    assert cell_id(version=1, model=pair(True)) == cell_id(version=1, model=pair(True))
    assert cell_id(version=1, model=pair(True)) != cell_id(version=1, model=pair(False))


def test_moving_code_changes_no_name():
    text = "def rule(u):\n    return scaled(u)"
    assert cell_id(version=1, aggregator=defined(text)) == cell_id(version=1, aggregator=defined(f"\n# note\n{text}"))


def test_a_changed_global_is_traced_again(tmp_path):
    helper = "@jax.jit\ndef helper(u): return scaled(u, scale=S)\n"
    rule = defined(helper + "@fljax.aggregator(version=1)\ndef rule(u): return helper(u)", S=1.0)
    moving = fljax.run(tiny.study(aggregator=rule), tmp_path).cells
    rule.fn.__globals__["S"] = 0.0
    assert (
        moving["accuracy"].item()
        > 0.9
        > 0.6
        > fljax.run(tiny.study(aggregator=rule), tmp_path).cells["accuracy"].item()
    )


@pytest.mark.slow
def test_training_changes_no_name_though_the_objects_count_their_calls(tmp_path):
    seen, counts, calls = [], {"n": 0}, 0

    def rule(updates):
        nonlocal calls
        seen.append(updates)
        counts["n"] += 1
        calls += 1
        return scaled(updates)

    study = tiny.study(version=1, rounds=1, aggregator=rule, matrix={"model": [Net(), Dropping(), tiny.Normed]})
    cells = fljax.run(study, tmp_path).cells
    assert calls
    assert set(cells["status"]) == {"done"}
    assert [cell.id for cell in load_study(study).cells] == list(cells["cell"])


@pytest.mark.parametrize(("held", "said"), [(threading.Lock(), "a lock"), ((x for x in "ab"), "a generator")])
def test_what_cannot_be_read_is_never_reused(held, said):
    rule = closure(held)
    with pytest.warns(UserWarning, match=f"holds {said}, which fljax cannot compare"):
        assert cell_id(version=1, aggregator=rule) != cell_id(version=1, aggregator=rule)


def test_two_live_datasets_of_one_name_are_two_cells():
    made = [fljax.data.base.NamedDataset(lambda s=s: fljax.Dataset(**tiny.arrays(s)), name="mine") for s in (0, 1)]
    assert labels("dataset", matrix={"dataset": made}) == ["mine", "mine #2"]


def test_files_count_by_content_in_lists_and_as_defaults(tmp_path):
    def rule(updates, *, more: tuple[Path, ...] = (), usual: Path = tmp_path / "usual"):
        return scaled(updates)

    found = set()
    for name in ("more", "usual", "more", "usual"):
        (tmp_path / name).write_text(str(len(found)))
        found.add(cell_id(version=1, aggregator={"name": rule, "more": [str(tmp_path / "more")]}))
    assert len(found) == 4


PLUGINS = {
    "plugin": {"mine.py": "import fljax\nrule = fljax.aggregator(lambda u: SCALE * u.mean(0), flat=True, name='mine')"},
    "neighbour": {
        "mine.py": "import fljax, near\nrule = fljax.aggregator(lambda u: near.s * u.mean(0), flat=True, name='mine')",
        "near.py": "s = SCALE",
    },
}


def from_file(updates, *, path: Path | None = None):
    return scaled(updates, scale=float(path.read_text()))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("property")


def study_of(folder, kind, scale, changes):
    """A study in which `scale` reaches the result by the way that `kind` names."""
    if kind in PLUGINS:
        for name, text in PLUGINS[kind].items():
            (folder / name).write_text(text.replace("SCALE", str(scale)))
        changes = changes | {"plugins": [str(folder / "mine.py")], "aggregator": "mine"}
    elif kind == "option's file":
        (folder / "scale").write_text(str(scale))
        changes = changes | {"aggregator": {"name": from_file, "path": folder / "scale"}}
    elif kind == "data file":
        np.savez(folder / "data.npz", **tiny.arrays(int(scale)))
        changes = changes | {"dataset": folder / "data.npz"}
    else:
        changes = changes | ({"server": {"lr": scale}} if kind == "setting" else LIVE[kind](scale))
    return tiny.study(version=1, rounds=1, execution={"devices": 1}, **changes)


@pytest.mark.slow
@settings(max_examples=20)
@given(
    st.sampled_from([*PLUGINS, "option's file", "data file", "setting"]) | st.sampled_from([*RULES, "factory"]),
    st.sampled_from([{}, {"seed": 1}, {"seed": "1"}, {"seed": 2}, {"partition": {"alpha": 1}}, {"partition": "iid"}]),
    st.sampled_from([1.0, 0.5]),
)
def test_two_studies_share_a_name_only_if_they_share_a_result(folder, tmp_path_factory, kind, changes, scale):
    studies = [(kind, 1.0, {}), (kind, scale, changes)]
    results = [fljax.run(study_of(folder, *study), tmp_path_factory.mktemp("out")).cells.iloc[0] for study in studies]
    assert [result["status"] for result in results] == ["done", "done"]
    assert (results[0]["cell"] == results[1]["cell"]) == (results[0]["loss"] == results[1]["loss"])


def test_a_live_data_attacks_settings_are_read_in_the_order_that_named_stored_cells():
    hook = fljax.attacks.badnets.trigger
    attack = fljax.data_attack(trigger=hook, gradient_mask=hook, flips=hook)(lambda x, y, target_label=0: (x, y))
    assert [name for name, value in vars(attack).items() if value is hook] == ["trigger", "flips", "gradient_mask"]
