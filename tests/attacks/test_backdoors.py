"""Backdoors that learn their trigger, hide it, or keep near the global model."""

import subprocess
import sys
import time

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image

import fljax
from fljax.attacks import a3fl, blended, constrain_and_scale, iba, pgd
from tests import reference, tiny


@pytest.mark.parametrize("case", reference.cases("pgd_projection"))
def test_the_projection_of_pgd(case):
    updates = case.inputs["updates"]
    origin = jnp.linspace(-1, 1, updates.shape[1])

    def project(params, step, last):
        return pgd.project(params, global_params=origin, step=step, last=last, every=10, **case.params) - origin

    projected = jax.jit(jax.vmap(project, (0, None, None)))
    for when in [(10, False), (3, True)]:
        case.check(projected(origin + updates, *when), case.expected["updates"])
    case.check(
        projected(origin + updates, 3, False), updates if case.params["norm"] == "l2" else case.expected["updates"]
    )


def test_the_constraint_is_not_squared_and_has_no_gradient_at_the_global_model():
    def loss(params):
        return constrain_and_scale.loss(2.0, params=params, global_params=jnp.ones(2), alpha=0.75)

    assert loss(jnp.array([4.0, 5.0])) == 0.75 * 2 + 0.25 * 5
    assert jax.grad(loss)(jnp.ones(2)).tolist() == [0, 0]


def test_a_picture_is_blended_in_pixel_space(tmp_path):
    Image.new("RGB", (30, 20), (255, 0, 51)).save(path := tmp_path / "picture.png")
    stamped = blended.stamp(jnp.full((1, 4, 4, 3), 0.5), picture=path, alpha=0.5)
    np.testing.assert_allclose(stamped, np.broadcast_to([0.75, 0.25, 0.35], stamped.shape), atol=1e-6)
    path.write_text("no picture")
    with pytest.raises(fljax.InputError, match="cannot read the picture"):
        blended.stamp(jnp.zeros((1, 4, 4, 3)), picture=path)


def linear(weights):
    """What `adapt` is given, for a model whose second logit is an inner product."""

    def model(images, params=weights):
        return jnp.stack([jnp.zeros(len(images)), jnp.sum(images * params, axis=(1, 2, 3))], axis=1)

    def losses(logits, labels):
        return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[:, None], axis=1)[:, 0]

    return {"model": model, "losses": losses, "global_params": weights, "key": jax.random.key(0)}


def adapted(attack, weights, **options):
    known, data = linear(weights) | attack.parse_options(options), (jnp.full((64, 4, 4, 1), 0.5), jnp.zeros(64, int))
    state = attack.hook(attack.init, known, *data)
    while True:
        yield (state := attack.hook(attack.adapt, known, state, *data))


def test_a3fl_steps_along_the_sign_of_the_gradient_and_stays_in_range():
    weights = jnp.zeros((4, 4, 1)).at[1:3, 1:3, 0].set(jnp.array([[1, -2], [0.5, 0]]))
    options = dict(target_label=1, trigger_size=2, offset=1, passes=3, step_size=0.1, adversary_weight=0)
    states = adapted(a3fl, weights, **options)
    np.testing.assert_allclose(next(states)[..., 0], [[0.8, 0.2], [0.8, 0.5]], atol=1e-6)
    np.testing.assert_allclose(next(states)[..., 0], [[1, 0], [1, 0.5]], atol=1e-6)


def test_ibas_bound_shrinks_to_its_floor_only_once_the_trigger_works():
    weights, options = (
        jnp.tile(jnp.array([1.0, -1.0]), 8).reshape(4, 4, 1),
        dict(decay=0.5, generator_lr=0.1, target_label=1),
    )
    working, hopeless = adapted(iba, weights, **options), adapted(iba, -jnp.ones((4, 4, 1)), **options)
    assert [float(next(working).epsilon) for _ in range(4)] == pytest.approx([0.3, 0.15, 0.075, 0.05])
    assert [float(next(hopeless).epsilon) for _ in range(2)] == pytest.approx([0.3, 0.3])


def test_edge_cases_are_kept_from_every_client_and_measured_on_the_test_sets_own():
    run, data = tiny.simulate(attack={"name": "edge_case", "rare_share": 0.3}), tiny.dataset()
    rare, tested = run.population.withheld
    assert len(rare) == 33 and set(data.y_train[rare]) == set(data.y_test[tested]) == {1} and len(tested) < 20
    held = np.concatenate([*run.population.train, *run.population.held_out])
    clean = tiny.Run().population
    assert set(held) == set(np.concatenate([*clean.train, *clean.held_out])) - set(rare)
    task = run.federation.task
    predicted = task.inference(run.state.model)(task.examples(tested, test=True)[0]).argmax(-1)
    assert run.history[-1]["asr"] == pytest.approx(float(np.mean(predicted == 0)), abs=1e-6)


def test_a_learned_trigger_changes_only_in_rounds_of_attack_and_is_measured_as_it_stands():
    def stamp(images, *, state):
        return jnp.broadcast_to(state["image"], images.shape)

    def take_an_image(state, images, labels, *, round):
        fljax.record("adapted", round)
        return {"image": images[jnp.argmax(labels == round % 4)], "times": state["times"] + 1}

    @fljax.data_attack(init=lambda images: {"image": 0 * images[0], "times": 0}, adapt=take_an_image, trigger=stamp)
    def swap(images, labels, *, target_label: int = 1):
        return images, labels

    window = {"attackers": {"start": 8, "stop": 10, "count": 4}, "partition": "iid", "eval": {"every": 1}}
    run = tiny.simulate(attack=swap, rounds=11, **window)
    assert run.state.stages["learned"][0].state["times"] == 3
    np.testing.assert_array_equal([r["recorded/adapted"] for r in run.history[6:]], [np.nan, 8, 9, 10, np.nan])
    assert [(r["asr"], r["asr_unattacked"]) for r in run.history[7:]] == [(0, 0), (1, 1), (0, 0), (0, 0)]
    np.testing.assert_array_equal(
        run.state.stages["learned"][0].unattacked, tiny.simulate(attack=swap, rounds=7, **window).state.model
    )


def test_a_record_for_every_batch_is_refused(tmp_path):
    @fljax.data_attack
    def chatty(images, labels):
        fljax.record("mean", images.mean())
        return images, labels

    with pytest.raises(fljax.InputError, match="Record it in `adapt`"):
        fljax.run(tiny.study(attack=chatty), tmp_path)


@pytest.mark.slow
def test_a_learned_trigger_and_a_detectors_records_survive_kill_9(tmp_path):
    cell = {"attack": {"name": "a3fl", "passes": 2}, "aggregator": {"name": "fldetector", "start": 12}, "rounds": 40}
    path = tiny.study_file(tmp_path, **cell, attackers={"start": 3}, execution={"checkpoint_seconds": 0})
    command = [sys.executable, "-m", "fljax", "run", path, "--out"]
    subprocess.run([*command, tmp_path / "whole"], check=True)
    with subprocess.Popen([*command, out := tmp_path / "cut"]) as process:
        while not any(len(file.read_text().splitlines()) > 15 for file in out.glob("cells/*/rounds.csv")):
            assert process.poll() is None
            time.sleep(0.005)
        process.kill()
    assert fljax.load(out).cells["status"].tolist() == ["incomplete"]
    subprocess.run([*command, out], check=True)
    whole, resumed = fljax.load(tmp_path / "whole"), fljax.load(out)
    assert tiny.result_bits(out) == tiny.result_bits(whole.path)
    assert resumed.clients.equals(whole.clients) and resumed.clients["score"].notna().any()
    [name] = resumed.cells["cell"]
    chex.assert_trees_all_equal(resumed.learned(name), whole.learned(name))
