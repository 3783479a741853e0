"""The rules against the outputs of public implementations."""

import functools

import jax
import numpy as np
import pytest

from fljax import aggregators, metrics, tree
from fljax.aggregators import (
    Evidence,
    geometry,
    neighbours,
    pareto,
    prediction,
    screening,
    similarity,
    spectral,
    weighting,
)
from tests import reference
from tests.aggregators.support import nest, recorded, unnest

LIKE_AN_UPDATE = ("updates", "root_update", "global_params")
FURTHER = [pytest.mark.slow, pytest.mark.further_form]


class Form:
    """One way to call a rule: with or without jit, on an array or on a nested pytree."""

    def __init__(self, jit, nested):
        self.jit, self.nested = jit, nested

    def bind(self, rule, **options):
        bound = functools.partial(rule, **options)
        bound = jax.jit(bound) if self.jit else bound

        def call(**inputs):
            if not self.nested:
                return bound(**inputs)
            result = bound(**{key: nest(value) if key in LIKE_AN_UPDATE else value for key, value in inputs.items()})
            return type(result)(unnest(result[0]), *result[1:])

        return call


@pytest.fixture(
    params=[
        pytest.param((True, True), id="jit-pytree"),
        pytest.param((True, False), id="jit-array", marks=FURTHER),
        pytest.param((False, True), id="plain-pytree", marks=FURTHER),
        pytest.param((False, False), id="plain-array", marks=FURTHER),
    ]
)
def form(request):
    return Form(*request.param)


def cases(name):
    """A file's cases. Each has shapes of its own to compile for, so all but the first are slow."""
    first, *rest = reference.cases(name)
    return [first, *(pytest.param(*case.values, id=case.id, marks=pytest.mark.slow) for case in rest)]


def files(*names):
    return [pytest.param(name, *case.values, id=case.id, marks=case.marks) for name in names for case in cases(name)]


def check_result(case, result, expected):
    case.check(result.update, expected["aggregate"])
    if "weights" in expected:
        case.check(result.weights, expected["weights"])
    if "selected" in expected:
        assert np.flatnonzero(result.weights).tolist() == expected["selected"].tolist()


@pytest.mark.parametrize(
    ("name", "case"),
    files(
        *("fedavg", "median", "trimmed_mean", "krum", "multi_krum", "bulyan", "norm_clipping"),
        *("mda", "smea", "meamed", "monna", "caf", "signguard", "flame", "rlr", "multi_metrics", "alignins"),
    ),
)
def test_stateless_rule(name, case, form):
    check_result(case, form.bind(getattr(aggregators, name), **case.params)(**case.inputs), case.expected)


@pytest.mark.parametrize("case", cases("geometric_median"))
def test_geometric_median_from_zero(case, form):
    rule = form.bind(aggregators.geometric_median, start="zero", **case.params)
    check_result(case, rule(**case.inputs), case.expected)


@pytest.mark.parametrize("case", cases("median_lower"))
def test_lower_median(case, form):
    check_result(case, form.bind(aggregators.median, lower=True)(**case.inputs), case.expected)


@pytest.mark.parametrize("case", cases("trimmed_mean"))
def test_trimmed_mean_by_f(case):
    check_result(case, aggregators.trimmed_mean(**case.inputs, f=case.params["f"]), case.expected)


@pytest.mark.parametrize("case", cases("fltrust"))
def test_fltrust(case, form):
    check_result(case, form.bind(aggregators.fltrust, fallback="uniform")(**case.inputs), case.expected)
    cosines = geometry.cosines(case.inputs["updates"], case.inputs["root_update"])
    case.check(np.maximum(cosines, 0), case.expected["trust_scores"])


@pytest.mark.parametrize("case", cases("krum"))
def test_krum_scores(case):
    x = case.inputs["updates"]
    scores = neighbours.krum_scores(geometry.squared_distances(x), np.ones(len(x), bool), len(x) - case.params["f"] - 2)
    case.check(scores, case.expected["scores"])


@pytest.mark.parametrize("case", cases("flame"))
def test_flame_clip_norm(case):
    x = case.inputs["updates"]
    case.check(jax.jit(weighting.valid_median)(tree.norms(x), np.ones(len(x), bool)), case.expected["clip_norm"])


@pytest.mark.parametrize("case", cases("dnc"))
def test_dnc(case, form, monkeypatch):
    def recorded_draw(key, d, size, draws):
        assert (d, draws, size) == (case.inputs["updates"].shape[1], *case.inputs["coordinates"].shape)
        return case.inputs["coordinates"]

    monkeypatch.setattr(spectral, "draw_coordinates", recorded_draw)
    result = form.bind(aggregators.dnc, **case.params)(updates=case.inputs["updates"], key=jax.random.key(0))
    check_result(case, result, case.expected)


@pytest.mark.parametrize(("name", "case"), files("centered_clipping", "foolsgold", "sparsefed"))
def test_stateful_rule(name, case, form):
    rule = getattr(aggregators, name)
    call, first = form.bind(rule, **case.params), case.inputs["rounds"][0]["updates"]
    state = jax.jit(rule.initial_state)(first) if form.jit else None
    for inputs, expected in zip(case.inputs["rounds"], case.expected["rounds"], strict=True):
        result = call(**inputs, state=state)
        check_result(case, result, expected)
        state = result.state
        if "alpha" in expected:
            case.check(similarity.foolsgold_alpha(state, np.ones(len(state), bool), 1.0), expected["alpha"])
        if "memory" in expected:
            case.check(state, [expected["velocity"], expected["memory"]])


@pytest.mark.parametrize("case", cases("multi_metrics"))
def test_multi_metrics_scores(case):
    x, model = case.inputs["updates"], case.inputs["global_params"]
    case.check(screening.dissimilarities(x, model, np.ones(len(x), bool)), case.expected["features"])
    case.check(recorded(aggregators.multi_metrics, x, global_params=model)[1]["score"], case.expected["scores"])


@pytest.mark.parametrize("case", cases("alignins"))
def test_alignins_sign_agreement(case):
    x = case.inputs["updates"]
    agreement = screening.sign_agreement(x, int(case.params["top_share"] * x.shape[1]))
    case.check(agreement, case.expected["sign_agreement"])


@pytest.mark.parametrize("case", cases("lasa"))
def test_lasa(case):
    options, x = dict(case.params), case.inputs["updates"]
    shapes = options.pop("layer_shapes")
    parts = np.split(x, np.cumsum([np.prod(shape) for shape in shapes])[:-1], axis=1)
    tensors = {i: part.reshape(len(x), *shape) for i, (part, shape) in enumerate(zip(parts, shapes, strict=True))}
    result, records = recorded(aggregators.lasa, tensors, **options)
    case.check(tree.ravel(result.update), case.expected["aggregate"])
    case.check(records["score"], 1 - case.expected["kept"].mean(axis=0))


@pytest.mark.parametrize("case", cases("fldetector_prediction"))
@pytest.mark.parametrize("unused_pairs", [0, 2])
def test_fldetector_prediction(case, unused_pairs):
    x, change = case.inputs["updates"], case.inputs["last_change"]
    s, y = (np.pad(case.inputs[name], [(unused_pairs, 0), (0, 0)]) for name in ("model_changes", "aggregate_changes"))
    case.check(prediction.hessian_product(s, y, change), case.expected["hessian_product"])
    given = dict(global_params=change, key=jax.random.key(0), window=len(s))
    state = aggregators.fldetector.initial_state(x, **given)._replace(
        rounds=np.int32(1),
        model_changes=s,
        aggregate_changes=y,
        expected=case.inputs["previous_updates"],
        seen=np.ones(len(x), np.int32),
    )
    case.check(recorded(aggregators.fldetector, x, state=state, **given)[1]["score"], case.expected["scores"])


def pareto_rounds(case):
    for inputs, expected in zip(case.inputs["rounds"], case.expected["rounds"], strict=True):
        evidence = Evidence(inputs["anchor_probs"], case.inputs["anchor_labels"], inputs["local_accuracy"])
        yield {key: inputs[key] for key in ("updates", "root_update", "client_ids")}, evidence, expected


@pytest.mark.parametrize("case", cases("fedpareto"))
@pytest.mark.parametrize(("name", "source"), [("fedpareto", "reported_evidence"), ("fedpareto_verified", "evidence")])
def test_fedpareto(name, source, case, form):
    call = form.bind(getattr(aggregators, name), **case.params)
    state = np.full(case.params["num_clients"], 0.5, np.float32) if form.jit else None
    for inputs, evidence, expected in pareto_rounds(case):
        result = call(**inputs, **{source: evidence}, state=state)
        check_result(case, result, expected)
        case.check(result.state, expected["reliability"])
        case.check(jax.jit(metrics.weight_entropy)(result.weights), expected["weight_entropy"])
        state = result.state


@pytest.mark.parametrize("case", cases("fedpareto"))
def test_fedpareto_steps(case):
    settings = pareto.Settings(**{key: case.params[key] for key in pareto.Settings._fields})

    @jax.jit
    def steps(inputs, evidence, reliability):
        valid = np.ones(len(inputs["updates"]), bool)
        cosines = geometry.cosines(inputs["updates"], inputs["root_update"])
        table = pareto.objectives(evidence, cosines, reliability[inputs["client_ids"]], valid, case.params["ece_bins"])
        return table, pareto.pareto_ranks(table, valid), pareto.scores(table, valid, settings)

    reliability = np.full(case.params["num_clients"], 0.5, np.float32)
    for inputs, evidence, expected in pareto_rounds(case):
        table, ranks, scores = steps(inputs, evidence, reliability)
        case.check(table, expected["objectives"])
        assert ranks.tolist() == expected["pareto_ranks"].tolist()
        case.check(scores, expected["scores"])
        reliability = expected["reliability"]


def test_fedpareto_defaults_are_the_study_settings():
    study = cases("fedpareto")[0].values[0].params
    for rule in (aggregators.fedpareto, aggregators.fedpareto_verified):
        assert {**rule.parse_options({}), "num_clients": 20} == study


@pytest.mark.parametrize(("name", "case"), files("nnm", "arc", "static_clipping"))
def test_pre_aggregator(name, case, form):
    case.check(form.bind(getattr(aggregators, name), **case.params)(**case.inputs).updates, case.expected["updates"])


@pytest.mark.parametrize("case", cases("bucketing"))
def test_bucketing(case, form):
    """The rows are laid out so that the key's own shuffle puts them in the recorded order."""
    key, recorded = jax.random.key(3), case.inputs["updates"][case.inputs["permutation"]]
    updates = recorded[np.argsort(np.asarray(jax.random.permutation(key, len(recorded))))]
    mixed = form.bind(aggregators.bucketing, **case.params)(updates=updates, key=key)
    case.check(mixed.updates, case.expected["updates"])
    case.check(np.asarray(mixed.mixing) @ updates, case.expected["updates"])
