"""Users' own modules on text, with frozen weights, and with a frozen body."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

import fljax
from fljax.errors import InputError
from fljax.models import Frozen, FrozenBody, Model, as_model, build_network
from tests.models.support import noise

TOKENS = np.array([[3, 1, 4, -1], [2, 300, -1, -1]])
TEXT = {"input_shape": (4,), "kind": "text", "vocab_size": 301}


class NnxWords(nnx.Module):
    def __init__(self, vocab_size, num_classes, next_token, rngs, shift: float = 0.0):
        self.table = Frozen(noise(vocab_size, 5) + shift)
        self.out, self.next_token = nnx.Linear(5, num_classes, rngs=rngs), next_token

    def __call__(self, tokens):
        states = self.table[tokens] * (tokens >= 0)[..., None]
        return self.out(states if self.next_token else states.sum(axis=1))


class LinenWords(linen.Module):
    vocab_size: int
    num_classes: int
    next_token: bool
    shift: float = 0.0

    @linen.compact
    def __call__(self, tokens):
        table = self.variable("frozen_weights", "table", jnp.add, noise(self.vocab_size, 5), self.shift)
        states = table.value[tokens] * (tokens >= 0)[..., None]
        return linen.Dense(self.num_classes, name="out")(states if self.next_token else states.sum(axis=1))


@pytest.mark.parametrize("module", [NnxWords, LinenWords])
@pytest.mark.parametrize(("next_token", "precision"), [(True, "float32"), (False, "bfloat16")])
def test_frozen_weights_are_an_argument_and_no_part_of_the_state(module, next_token, precision):
    built = build_network(as_model(module), {}, num_classes=3, next_token=next_token, precision=precision, **TEXT)
    (params, buffers), frozen = built.init(1), built.frozen()
    assert list(params) == ["out"] and buffers == {}
    chex.assert_trees_all_equal(frozen, {"head": {"table": noise(301, 5)}})

    def forward(frozen):
        return built.apply(params, buffers, TOKENS, train=True, frozen=frozen)[0]

    states = 2 * noise(301, 5)[TOKENS] * (TOKENS >= 0)[..., None]
    expected = (states if next_token else states.sum(axis=1)) @ np.asarray(params["out"]["kernel"])
    doubled = jax.jit(forward)(jax.tree.map(lambda leaf: 2 * leaf, frozen))
    np.testing.assert_allclose(doubled, expected, atol=1e-5 if precision == "float32" else 0.1)
    with pytest.raises(InputError, match=r"Pass frozen=network\.frozen\(\)"):
        forward(None)


def test_the_digest_follows_the_frozen_weights():
    digests = [build_network(as_model(NnxWords), {"shift": s}, num_classes=3, **TEXT).weights_digest for s in (0, 0, 1)]
    assert digests[0] == digests[1] != digests[2]


def test_a_frozen_body_runs_in_inference_and_apart_from_the_head():
    def probe(num_classes, rngs):
        body = nnx.Sequential(nnx.Linear(6, 4, rngs=rngs), nnx.BatchNorm(4, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))
        return FrozenBody(body, linen.Dense(num_classes))

    built, rows = build_network(as_model(probe), {}, input_shape=(6,), num_classes=2, kind="tables"), noise(3, 6)
    frozen, (params, buffers) = built.frozen(), built.init(1)
    assert built.embeds and built.feature_shape == (4,) and set(params) == {"kernel", "bias"} and buffers == {}
    features = built.embed(frozen, rows)
    np.testing.assert_allclose(features, rows @ frozen["body"]["params"]["layers"]["0"]["kernel"], atol=1e-4)
    np.testing.assert_allclose(built.apply(params, {}, features, train=True)[0], features @ params["kernel"], atol=1e-6)


def test_a_next_token_model_must_answer_at_each_position():
    def pooled(vocab_size, num_classes, rngs):
        return NnxWords(vocab_size, num_classes, False, rngs)

    with pytest.raises(InputError, match=r"\(batch, length, num_classes\) = \(3, 4, 301\), but returns shape \(3, 301"):
        build_network(as_model(pooled), {}, num_classes=301, next_token=True, **TEXT)


def test_a_next_token_model_that_sees_the_future_is_told_of():
    class Peeking(NnxWords):
        def __call__(self, tokens):
            return super().__call__(tokens) + 0.1 * super().__call__(jnp.roll(tokens, -1, axis=1))

    with pytest.warns(UserWarning, match="depend on later tokens"):
        build_network(as_model(Peeking), {}, num_classes=301, next_token=True, **TEXT)
    assert build_network(as_model(NnxWords), {}, num_classes=301, next_token=True, **TEXT).notes == ()


def test_a_model_declares_its_kinds():
    with pytest.raises(InputError, match="is for tables, not for text classification"):
        build_network(Model(NnxWords, kinds="tables"), {}, num_classes=3, **TEXT)
    with pytest.raises(InputError, match="Did you mean 'tables'"):
        fljax.model(kinds=["table"])(NnxWords)


def test_an_option_named_like_a_new_input_stays_an_option():
    def old(num_classes, rngs, vocab_size: int = 7, kind: str = "wide"):
        assert kind == "wide"
        return NnxWords(vocab_size, num_classes, False, rngs)

    assert build_network(as_model(old), {}, num_classes=3, **TEXT).frozen_shapes["head"]["table"].shape == (7, 5)
