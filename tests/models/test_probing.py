import chex
import jax
import pytest
from flax import linen, nnx

from fljax.errors import InputError
from fljax.models import MODELS, build_network, network
from tests.data.support import noted
from tests.models.test_user_modules import IMAGES, LinenNet, NnxNet, build, flat


def body(x, norm, drop):
    x = linen.BatchNorm(use_running_average=norm if norm is None else not norm)(linen.Dense(8)(flat(x)))
    return linen.Dense(3)(linen.Dropout(0.5, deterministic=not drop)(x))


def module(call, **fields):
    annotations = dict.fromkeys(fields, bool | None)
    return type("Net", (linen.Module,), {"__annotations__": annotations, **fields, "__call__": linen.compact(call)})()


def behaviour(built):
    state = built.init(0)
    return jax.jit(lambda: [built.apply(*state, IMAGES, train=t, key=jax.random.key(1)) for t in (True, False)])()


@pytest.fixture(scope="module")
def usual():
    return behaviour(build(module(lambda self, x, train: body(x, train, train))))


@pytest.mark.parametrize(
    ("source", "corrections"),
    [
        (module(lambda self, x, is_train=False: body(x, is_train, is_train)), ("is_train=True",)),
        (module(lambda self, x, *, zzz: body(x, not zzz, not zzz)), ("zzz=False",)),
        (module(lambda self, x, hot=None, labels=3: body(x, hot, hot)), ("hot=True",)),
        (
            module(lambda self, x: body(x, not self.inference, not self.inference), inference=False),
            ("inference=False",),
        ),
        (
            module(lambda self, x, train, use_running_average=True: body(x, not use_running_average, train)),
            ("use_running_average=False",),
        ),
        (module(lambda self, x, b=True: body(x, self.a, b), a=False, unused=True), ("a=True", "b=True")),
        (module(lambda self, x: body(x, self.on, self.on and self.drop), drop=True, on=True), ("on=True",)),
        (module(lambda self, x, train, mc=False: body(x, train and not self.frozen, train or mc), frozen=False), ()),
    ],
)
def test_a_mode_under_any_name_acts_as_the_usual_one(source, corrections, usual):
    built, notes = noted(build, source)
    chex.assert_trees_all_equal(behaviour(built), usual)
    assert built.corrections == corrections and "no flag" not in notes


class Told(NnxNet):
    def told(self, x, off):
        return self.out(self.dropout(self.norm(self.hidden(flat(x)), use_running_average=off), deterministic=off))


class Argument(Told):
    def __call__(self, x, eval_mode=True):
        return self.told(x, eval_mode)


class Attribute(Told):
    def __init__(self, num_classes, rngs):
        super().__init__(num_classes, rngs)
        self.training = False

    def __call__(self, x):
        return self.told(x, not self.training)


class Deferring(Told):
    def __call__(self, x, off=None):
        return self.told(x, off)


def test_nnx_modes():
    built = [build(cls) for cls in (Deferring, Argument, Attribute)]
    assert [(one.corrections, one.notes) for one in built] == [
        ((), ()),
        (("eval_mode=False",), ()),
        (("training=True",), ()),
    ]
    chex.assert_trees_all_equal(*map(behaviour, built))


def optional_norm(self, x):
    x = linen.Dense(3)(flat(x))
    return linen.BatchNorm(use_running_average=False)(x) if self.norm else x


@pytest.mark.parametrize(
    ("source", "note"),
    [
        (module(lambda self, x, train: body(x, False, train)), "never updates its running statistics"),
        (module(lambda self, x, train: body(x, True, train)), "each batch's statistics in evaluation"),
        (module(optional_norm, norm=True), "each batch's statistics in evaluation"),
        (module(lambda self, x, train: body(x, train, False)), "dropout stays off"),
        (module(lambda self, x, train: body(x, train, self.use_dropout), use_dropout=True), "stays on in evaluation"),
        (module(lambda self, x, is_train=False: linen.Dense(3)(flat(-x if is_train else x))), "looks like a mode"),
    ],
)
def test_what_cannot_be_driven_is_said(source, note):
    built, notes = noted(build, source)
    assert note in notes and len(built.notes) == 1 and built.corrections == ()


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (linen.Sequential([flat, linen.Dense(3), linen.softmax]), "final softmax"),
        (linen.Sequential([flat, linen.Dense(3), linen.log_softmax, jax.numpy.exp]), "final softmax"),
        (lambda rngs: nnx.Sequential(flat, nnx.Linear(4, 3, rngs=rngs), nnx.sigmoid), "final sigmoid"),
    ],
)
def test_probabilities_in_place_of_logits_are_refused(source, cause):
    with pytest.raises(InputError, match=cause):
        build(source)


def test_a_required_argument_that_switches_nothing():
    assert build(module(lambda self, x, is_train: linen.Dense(3)(flat(x)))).corrections == ("is_train=True",)
    with pytest.raises(InputError, match="needs a value for `scale`"):
        build(module(lambda self, x, scale: scale * linen.Dense(3)(flat(x))))


@pytest.mark.parametrize(
    "source",
    [
        NnxNet,
        LinenNet,
        LinenNet(3, activation=linen.sigmoid),
        linen.Sequential([flat, linen.Dense(3), linen.log_softmax]),
    ],
)
def test_a_sound_model_gets_no_note(source):
    built = build(source)
    assert built.notes == built.corrections == ()


def test_built_in_models_are_not_probed(monkeypatch):
    monkeypatch.delattr(network, "ModeProbe")
    assert build_network(MODELS.find("mlp"), {}, input_shape=(3, 7, 1), num_classes=2).corrections == ()
