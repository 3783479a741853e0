"""Studies that would run, and whose numbers would not mean what they seem to."""

import warnings

import flax.linen as linen
import numpy as np
import pytest

import fljax
from fljax.attacks.base import DataAttack
from fljax.study.checks import check_study
from fljax.study.study import load_study
from tests import tiny


def with_corner(shade, share=1.0):
    arrays = tiny.arrays()
    for images in (arrays["x_train"], arrays["x_test"]):
        images[: int(share * len(images)), -5:, -5:] = shade
    return fljax.Dataset(**arrays)


def notes(**changes):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        check_study(load_study(tiny.study(**changes)), load=True)
    return " ".join(str(warning.message) for warning in caught)


def test_a_trigger_that_changes_no_pixel_is_refused():
    with pytest.raises(fljax.InputError, match=r"trigger leaves 100% .* unchanged"):
        notes(dataset=with_corner(255), attack="badnets")
    assert notes(dataset=with_corner(255), attack={"name": "badnets", "patch_value": 0}) == ""


@pytest.mark.parametrize(("shade", "share", "said"), [(253, 1, "100%"), (255, 0.5, "50%"), (255, 0.15, "15%")])
def test_a_trigger_that_is_faint_or_often_lost_is_refused_unless_it_was_chosen(shade, share, said):
    with pytest.raises(fljax.InputError, match=f"trigger leaves {said}.*`patch_value`"):
        notes(dataset=with_corner(shade, share), attack="badnets")
    chosen = {"name": "badnets", "patch_value": 0.995}
    assert f"trigger leaves {said}" in notes(dataset=with_corner(shade, share), attack=chosen)


def test_the_default_trigger_of_a_narrow_table_is_refused_where_rows_hold_it(tmp_path):
    rows = (f"{n % 2 + n / 1000},{'ab'[n // 2 % 2]},{n % 2}\n" for n in range(400))
    (tmp_path / "narrow.csv").write_text("dose,ward,ill\n" + "".join(rows))
    dataset = {"name": str(tmp_path / "narrow.csv"), "label": "ill"}
    with pytest.raises(fljax.InputError, match=r"trigger leaves .* Set `columns`"):
        notes(dataset=dataset, attack="feature_trigger")
    assert "trigger leaves" not in notes(dataset=dataset, attack={"name": "feature_trigger", "columns": 2})


def shifted(by):
    return lambda images, labels: (images, labels + by)


def late(images, labels, *, round):
    return images, labels + 4 * (round == 3)


def by_state(images, labels, *, state):
    return images, 9 - labels + state


@pytest.mark.parametrize(
    ("function", "settings", "label"),
    [
        (shifted(1), {}, 4),
        (shifted(-1), {}, -1),
        (shifted(1), {"host": True}, 4),
        (late, {}, 7),
        (by_state, {"init": lambda: 0}, 9),
    ],
)
def test_a_data_attack_s_labels_must_be_classes(function, settings, label):
    with pytest.raises(fljax.InputError, match=f"gives the label {label}, but the labels of tiny run from 0 to 3"):
        notes(attack=DataAttack(function, **settings))


def test_a_users_trigger_is_tried_too():
    @fljax.data_attack(trigger=lambda images: images.at[:, -2:, -2:].set(0), version=1)
    def black_corner(images, labels, *, target_label: int = 0):
        return images, labels

    assert "trigger leaves 100%" in notes(dataset=with_corner(0), attack=black_corner)


def test_clients_with_next_to_no_data_get_a_note():
    clients = {"total": 30}
    assert "of 30 clients train on one or two examples" in notes(partition={"alpha": 0.001}, clients=clients)
    assert notes(partition="iid", clients=clients) == ""


def test_a_cell_trained_in_the_wrong_mode_is_not_reused():
    class Net(linen.Module):
        @linen.compact
        def __call__(self, x, is_train=False):
            return linen.Dense(4)(linen.BatchNorm(use_running_average=not is_train)(x.reshape(len(x), -1)))

    found, usual = (load_study(tiny.study(model=model, version=1)).cells[0] for model in (Net, tiny.Normed))
    assert found.hashed["model"]["modes"] == ["is_train=True"]
    assert usual.hashed["model"] == usual.identity["model"]


def test_the_advice_on_memory_names_what_shrinks_it(tmp_path, fljax_cli):
    np.savez(tmp_path / "many.npz", x_train=np.zeros((9000, 28, 28), np.uint8), y_train=np.arange(9000) % 10)
    crowd = "clients.total=1000", "partition=iid", "execution.memory_gb=0.5"
    planned = fljax_cli("plan", tiny.study_file(tmp_path, dataset="many.npz"), *crowd, "clients.algorithm=scaffold")
    assert "a model-sized vector for every client: lower clients.total" in planned.stdout


def test_a_rule_that_wants_more_anchor_examples_than_there_are_is_refused():
    with pytest.raises(fljax.InputError, match="zeno needs 41 anchor examples"):
        notes(aggregator={"name": "zeno", "batch_size": 41})
