"""Bad input gets one message and exit status 2, and nothing is written."""

import pytest

from fljax.errors import InputError
from fljax.study import yaml_file
from tests import tiny

REFUSED = [
    ({"roundz": 3}, "unknown key 'roundz'. Did you mean 'rounds'?"),
    ({"lr": 0.1}, "Did you mean 'clients.lr' or 'attackers.lr' or 'server.lr'?"),
    ({"matrx": {}}, "Did you mean 'matrix'?"),
    ({"clients": {"epoch": 2}}, "unknown key 'clients.epoch'. Did you mean 'epochs'?"),
    ({"execution": {"lane": 2}}, "Did you mean 'lanes'?"),
    ({"execution": {"devices": 99}}, "execution.devices"),
    ({"execution": {"devices": 2, "lanes": 3}}, "do not divide"),
    ({"dataset": {"name": "tiny.npz", "augmnt": True}}, "Did you mean 'augment'?"),
    ({"dataset": "minst"}, "Did you mean 'mnist'?"),
    ({"dataset": "absent.npz"}, "absent.npz does not exist"),
    ({"dataset": {"name": "tiny.npz", "train_size": 999}}, "has only 440"),
    ({"model": "mpl"}, "unknown model 'mpl'"),
    ({"aggregator": "krun"}, "Did you mean 'krum'?"),
    ({"aggregator": {"name": "krum", "pre": ["nmm"]}}, "Did you mean 'nnm'?"),
    ({"aggregator": {"name": "fedpareto", "objective_weights": {"acuracy": 1}}}, "Did you mean 'accuracy'?"),
    ({"aggregator": {"name": "fedpareto", "pre": ["nnm"]}}, "mixes clients' rows"),
    ({"aggregator": {"name": "krum", "pre": ["bucketing"]}}, "n = 3"),
    ({"aggregator": {"name": "attention", "encoder": "absent"}}, "does not exist"),
    ({"aggregator": {"name": "attention", "encoder": "tiny.npz"}}, "not an attention encoder"),
    ({"aggregator": ["krum", "fedavg"]}, "list them under `matrix: aggregator:`"),
    ({"aggregator": "krum", "server": {"f": 2}}, "n >= 2f + 3, but n = 5, f = 2. The largest legal f is 1."),
    ({"aggregator": {"name": "median", "f": 3}}, "The largest legal f is 2."),
    ({"aggregator": "fltrust", "server": {"root_size": 0}}, "server.root_size"),
    ({"attack": {"name": "sign_flip", "scal": 3}}, "Did you mean 'scale'?"),
    ({"attack": {"name": "gaussian", "std": -1}}, "std: should be greater than"),
    ({"attack": {"name": "badnets", "target_label": 4}}, "run from 0 to 3"),
    ({"attack": {"name": "badnets", "trigger_size": 9}}, "trigger"),
    ({"attack": {"name": "badnets", "then": "dba"}}, "not an attack on updates"),
    ({"attack": {"name": "label_flip", "mode": "directed"}}, "target_label"),
    ({"attack": "gaussian", "attackers": {"fraction": 0}}, "no attacker among the 8 clients"),
    ({"attack": "gaussian", "attackers": {"fraction": 0.15}}, "no attacker among a round's 5 clients"),
    ({"attack": "gaussian", "attackers": {"start": 9}}, "would start in round 9 of 3"),
    ({"attackers": {"start": 3, "stop": 2}}, "before start"),
    ({"attackers": {"fraction": 25}}, "attackers.fraction: should be less than 1, not 25"),
    ({"rounds": 0}, "rounds: should be greater than or equal to 1"),
    ({"rounds": True}, "rounds: should be a valid integer"),
    ({"clients": {"lr": float("nan")}}, "clients.lr: should be a finite number"),
    ({"clients": {"per_round": 9}}, "per_round is 9, but total is 8"),
    ({"clients": {"total": 300}}, "too few for 300 clients"),
    ({"eval": 5}, "eval: must hold settings"),
    ({"server": {"anchor_size": 500}}, "leave the clients none"),
    ({"partition": {"name": "dirichlet", "alpha": 0}}, "alpha: should be greater than 0"),
    ({"partition": "natural"}, "needs client ids"),
    ({"plugins": ["absent.py"]}, "cannot read the plugin"),
    ({"matrix": {"sede": [1]}}, "matrix: unknown key 'sede'. Did you mean 'seed'?"),
    ({"matrix": {"seed": []}}, "seed has no values"),
    (
        {"attack": "sign_flip", "matrix": {"attack.scal": [1]}},
        "no attack of this study has that option. Did you mean 'scale'?",
    ),
    ({"matrix": {"seed": list(range(400)), "rounds": list(range(400))}}, "more than the limit"),
    ({"matrix": {"aggregator": [{"name": "krum", "label": "a"}, {"name": "median", "label": "a"}]}}, "both called 'a'"),
    ({"exclude": [{"aggregator": "krum"}]}, "matches no cell"),
    ({"exclude": [{"aggregator": "fedavg"}]}, "leaves no cell"),
]


@pytest.mark.parametrize(("changes", "message"), REFUSED, ids=[message[:30] for _, message in REFUSED])
def test_refused_before_training(tmp_path, fljax_cli, changes, message):
    path = tiny.study_file(tmp_path, **changes)
    for command in (["plan", path], ["run", path, "--out", tmp_path / "out"]):
        refusal = fljax_cli(*command)
        assert refusal.returncode == 2
        assert message in refusal.stderr
        assert len(refusal.stderr.splitlines()) == 1
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "quikstart"], "Did you mean 'quickstart'?"),
        (["run", "quickstart", "rounds"], "is not KEY=VALUE"),
        (["run", "quickstart", "client.lr=1"], "Did you mean 'clients.lr'"),
        (["run", "quickstart", "seed=[1"], "seed=[1: line 1"),
        (["run", "quickstart", "--shard", "3/2"], "--shard takes I/N"),
        (["status", "nowhere"], "does not exist"),
        (["export", "."], "holds no fljax results"),
    ],
)
def test_bad_arguments(fljax_cli, arguments, message):
    refusal = fljax_cli(*arguments)
    assert refusal.returncode == 2
    assert message in refusal.stderr


def test_a_broken_plugin_is_named_with_its_line(tmp_path, fljax_cli):
    (tmp_path / "broken.py").write_text("import fljax\n1 / 0\n")
    refusal = fljax_cli("plan", tiny.study_file(tmp_path, plugins=["broken.py"]))
    assert refusal.returncode == 2
    assert "broken.py, line 2: ZeroDivisionError" in refusal.stderr


def test_a_damaged_dataset_is_named(tmp_path, fljax_cli):
    path = tiny.study_file(tmp_path)
    (tmp_path / "tiny.npz").write_bytes((tmp_path / "tiny.npz").read_bytes()[:999])
    refusal = fljax_cli("run", path, "--out", tmp_path / "out")
    assert refusal.returncode == 2
    assert "tiny.npz" in refusal.stderr


TEXT = "# é\nclients:\n  lr: 5e-4\n  total: 010\nmatrix:\n  attack: [none, no]\n"


@pytest.mark.parametrize(
    "content",
    [
        TEXT.encode(),
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.replace("\n", "\r\n").encode(),
        TEXT.replace("  ", "\t").encode(),
        TEXT.replace(": ", ":\t").replace("\n", "\t\n").encode(),
        TEXT.replace(" ", "\N{NO-BREAK SPACE}").encode(),
        ("---\n" + TEXT + "\n\n").encode(),
    ],
)
def test_files_as_editors_save_them(tmp_path, content):
    (tmp_path / "s.yaml").write_bytes(content)
    assert yaml_file.read(tmp_path / "s.yaml") == {
        "clients": {"lr": 5e-4, "total": 10},
        "matrix": {"attack": ["none", "no"]},
    }


def test_labels_stay_text_and_a_list_may_follow_its_colon():
    labels = ["2024-01-31", "10_20", "0x1F", "1:30", "=", "off"]
    assert yaml_file.parse(f"%YAML 1.1\n---\n[{', '.join(labels)}, 010, .5e3]") == [*labels, 10, 500.0]
    assert yaml_file.parse("{seed:[1,2], clients:{lr: 1}}") == {"seed": [1, 2], "clients": {"lr": 1}}


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 60))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"seed: 1\nrounds: 2\nseed: 3\n", "line 3: 'seed' is also set on line 1"),
        (b"a:\n  b: 1\n\tc: 2\n", "line 3: this line is indented with a tab"),
        (b"a: " + b"[" * 100_000, "nested more than 32 deep"),
        (BOMB.encode(), "aliases expanded"),
        (b"a: &a [*a]", "refers to the value that contains it"),
        (b"#" * 1_000_001, "larger than"),
        (b"a: 1\nb: \xe9\n", "line 2: this is not UTF-8"),
        (b"a: !!python/object/apply:os.getcwd []", "line 1"),
        (b"\x00\x01", "not YAML text"),
        (b"", "must hold settings"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_files_that_cannot_be_read(tmp_path, content, message):
    (tmp_path / "s.yaml").write_bytes(content)
    with pytest.raises(InputError, match=message):
        yaml_file.read(tmp_path / "s.yaml")
