"""Studies that would run, and whose numbers would not mean what they seem to."""

import warnings

import flax.linen as linen
import numpy as np
import pytest

import fljax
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


@pytest.mark.parametrize(("shade", "share", "said"), [(253, 1, "100%"), (255, 0.5, "50%")])
def test_a_trigger_that_is_faint_or_often_lost_gets_a_note(shade, share, said):
    assert f"trigger leaves {said}" in notes(dataset=with_corner(shade, share), attack="badnets")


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
