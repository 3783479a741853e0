"""The pretrained transformers against the library Transformers, on tiny models with random weights."""

import json

import numpy as np
import pytest
from flax import nnx

import fljax
from fljax.models import MODELS, build_network
from fljax.models.pretrained import pretrained

pytestmark = pytest.mark.torch
torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 4}
TEXT = {**SIZES, "vocab_size": 30, "max_position_embeddings": 20, "bos_token_id": 0, "eos_token_id": 2}
FAMILIES = {
    "distilbert": ("MaskedLM", {"vocab_size": 30, "dim": 16, "hidden_dim": 24, "n_layers": 2, "n_heads": 4}),
    "roberta": ("MaskedLM", TEXT),
    "llama": ("CausalLM", {**TEXT, "num_key_value_heads": 2, "head_dim": 6, "rope_theta": 50.0}),
    "qwen2": ("CausalLM", {**TEXT, "num_key_value_heads": 1, "tie_word_embeddings": True}),
    "vit": ("ImageClassification", {**SIZES, "image_size": 16, "patch_size": 4}),
}
TOKENS = np.array([[5, 9, 3, 22, 7, 4], [8, 29, 6, -1, -1, -1]], np.int32)


def saved(family, folder, dtype=torch.float32):
    head, settings = FAMILIES[family]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **settings)
    model = getattr(transformers, f"AutoModelFor{head}").from_config(config).eval()
    for weight in model.parameters():
        weight.data += 0.2 * torch.randn_like(weight)
    model.to(dtype).save_pretrained(folder)
    (folder / "tokenizer.json").write_text("{}")
    (folder / "preprocessor_config.json").write_text("{}")
    return model.float().requires_grad_(False)


def ours(source, shape, classes=2, kind="text", next_token=False, train="all"):
    return pretrained.fn(shape, classes, kind, None, next_token, nnx.Rngs(0), str(source), train)


@pytest.mark.parametrize("family", ["distilbert", "roberta", "llama"])
def test_a_texts_features_are_the_mean_of_the_originals_states(family, tmp_path):
    model, real = saved(family, tmp_path), torch.tensor(TOKENS >= 0)
    states = model.base_model(torch.tensor(TOKENS).long().clamp(min=1), attention_mask=real).last_hidden_state
    expected = (states * real[..., None]).sum(1) / real.sum(1, keepdim=True)
    for train in "all", "lora":
        np.testing.assert_allclose(ours(tmp_path, (6,), train=train).body(TOKENS), expected, atol=1e-4)


@pytest.mark.parametrize("family", ["llama", "qwen2"])
def test_a_language_model_in_bfloat16_gives_the_originals_logits(family, tmp_path):
    saved(family, tmp_path, torch.bfloat16)
    original = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    expected = original(torch.tensor(TOKENS[:1]).long()).logits.detach()
    np.testing.assert_allclose(ours(tmp_path, (6,), 30, next_token=True)(TOKENS[:1]), expected, atol=1e-4)
    body, head = ours(tmp_path, (6,), 30, next_token=True, train="head")
    np.testing.assert_allclose(head(body(TOKENS[:1])), expected, atol=1e-4)


def test_a_vits_features_are_the_originals_class_token(tmp_path):
    model, images = saved("vit", tmp_path), np.random.default_rng(0).standard_normal((2, 16, 16, 3), np.float32)
    expected = model.base_model(torch.tensor(images).permute(0, 3, 1, 2)).last_hidden_state[:, 0]
    np.testing.assert_allclose(ours(tmp_path, (16, 16, 3), kind="images").body(images), expected, atol=1e-4)


@pytest.mark.parametrize("train", ["head", "lora", "all"])
def test_a_vit_trains_at_another_size(train, tmp_path):
    saved("vit", tmp_path / "vit")
    model = {"name": "pretrained", "source": tmp_path / "vit", "train": train, "image_size": 20}
    data = {"name": "fashion_mnist_small", "train_size": 1000, "test_size": 100}
    study = {
        "dataset": data,
        "model": model,
        "rounds": 3,
        "eval": {"every": 1},
        "clients": {"total": 4, "per_round": 4},
    }
    losses = fljax.run(study, tmp_path / "out", partition="iid").rounds["loss"]
    assert losses.iloc[-1] < losses.iloc[0]


def test_a_scaled_rotation_is_refused(tmp_path):
    saved("llama", tmp_path)
    config = json.loads((tmp_path / "config.json").read_text()) | {"rope_parameters": {"rope_type": "llama3"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(fljax.InputError, match=r"`rope_parameters\.rope_type` is 'llama3'"):
        build_network(
            MODELS.find("pretrained"),
            {"source": str(tmp_path)},
            input_shape=(6,),
            num_classes=2,
            kind="text",
            vocab_size=30,
        )
