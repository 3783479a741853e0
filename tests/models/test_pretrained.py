import json
import shutil
from types import SimpleNamespace

import chex
import huggingface_hub.errors
import jax
import ml_dtypes
import numpy as np
import pytest
from flax.traverse_util import flatten_dict
from safetensors.numpy import load_file, save_file

from fljax.data.text import Vocabulary
from fljax.errors import InputError
from fljax.models import MODELS, Preprocessing, build_network, preprocessing
from fljax.models.pretrained.source import open_source
from tests.models.folders import WIDTH, bert_folder, gpt2_folder, resnet_folder
from tests.models.support import noise

PRETRAINED, SLOW = MODELS.find("pretrained"), pytest.mark.slow
IMAGES, TOKENS = noise(2, 16, 16, 3), np.array([[2, 5, 6, 8, 3], [2, 9, 3, -1, -1]])
TASKS = {
    "resnet": (resnet_folder, IMAGES, {"num_classes": 3}),
    "bert": (bert_folder, TOKENS, {"num_classes": 3, "kind": "text", "vocab_size": 50}),
    "gpt2": (gpt2_folder, TOKENS, {"num_classes": 3, "kind": "text", "vocab_size": 50}),
    "language": (gpt2_folder, TOKENS, {"num_classes": 50, "kind": "text", "vocab_size": 50, "next_token": True}),
}


def network(task, source, inputs=None, data=(), **options):
    shape = (TASKS[task][1] if inputs is None else inputs).shape[1:]
    return build_network(
        PRETRAINED, {"source": str(source), **options}, input_shape=shape, **TASKS[task][2] | dict(data)
    )


def features(built, inputs):
    return np.asarray(jax.jit(built.embed)(built.frozen(), inputs))


def logits(built, inputs, params=None):
    first, buffers = built.init(0)

    def forward(params, frozen):
        return built.apply(params, buffers, built.embed(frozen, inputs), train=False, frozen=frozen)[0]

    return np.asarray(jax.jit(forward)(params or first, built.frozen()))


def size(tree):
    return sum(leaf.size for leaf in jax.tree.leaves(tree))


@pytest.mark.parametrize("task", ["bert", "language", *(pytest.param(task, marks=SLOW) for task in ("resnet", "gpt2"))])
def test_every_way_of_training_starts_from_the_same_function(task, tmp_path):
    make, inputs, _ = TASKS[task]
    whole, head, lora = (network(task, make(tmp_path), train=train) for train in ("all", "head", "lora"))
    assert [built.embeds for built in (whole, head, lora)] == [False, True, False]
    assert whole.frozen() == {} and not head.convolves
    assert whole.weights_digest == head.weights_digest == lora.weights_digest
    chex.assert_trees_all_equal_shapes_and_dtypes(lora.frozen(), lora.frozen_shapes)
    expected = logits(whole, inputs)
    np.testing.assert_allclose(logits(head, inputs), expected, atol=1e-5)
    np.testing.assert_allclose(logits(lora, inputs), expected, atol=1e-5)


def test_lora_equals_the_model_with_its_changes_added(tmp_path):
    lora, whole = (network("language", gpt2_folder(tmp_path), train=t, rank=2, alpha=6) for t in ("lora", "all"))
    assert size(lora.shapes[0]) == 2 * 2 * (WIDTH + 3 * WIDTH)
    changes, merged = jax.tree.map(lambda leaf: 0.1 * noise(*leaf.shape), lora.shapes[0]), whole.init(0)[0]
    for index, block in changes["body"]["blocks"].items():
        factors = block["attention"]["project"]["lora"]
        merged["body"]["blocks"][index]["attention"]["project"]["kernel"] += 3 * factors["down"] @ factors["up"]
    np.testing.assert_allclose(logits(lora, TOKENS, changes), logits(whole, TOKENS, merged), atol=1e-4)
    assert np.abs(logits(lora, TOKENS, changes) - logits(lora, TOKENS)).max() > 0.01


@pytest.mark.parametrize(
    ("task", "train", "precision"),
    [
        ("bert", "lora", "bfloat16"),
        ("language", "all", "float32"),
        pytest.param("resnet", "lora", "float32", marks=SLOW),
        pytest.param("resnet", "all", "bfloat16", marks=SLOW),
    ],
)
def test_gradients_reach_what_is_trained(task, train, precision, tmp_path):
    make, inputs, _ = TASKS[task]
    built = network(task, make(tmp_path), data={"precision": precision}, train=train)
    params, buffers = built.init(0)

    def loss(params, frozen):
        outputs, statistics = built.apply(params, buffers, inputs, train=True, frozen=frozen)
        return jax.nn.log_softmax(outputs)[..., 0].sum(), statistics

    gradients, statistics = jax.jit(jax.grad(loss, has_aux=True))(params, built.frozen())
    chex.assert_tree_all_finite(gradients)
    assert [path for path, leaf in flatten_dict(gradients).items() if leaf.any() == (path[-1] == "down")] == []
    assert all(jax.tree.leaves(jax.tree.map(lambda old, new: (old != new).any(), buffers, statistics)))


def test_padding_changes_no_features_and_the_pooling_is_the_model_s(tmp_path):
    short = TOKENS[1:, :3]
    mean = features(network("bert", bert_folder(tmp_path), short), short)
    np.testing.assert_allclose(features(network("bert", tmp_path), TOKENS)[1:], mean, atol=1e-5)
    first = {"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}
    (tmp_path / "1_Pooling/config.json").write_text(json.dumps(first, indent=1))
    assert np.abs(features(network("bert", tmp_path, short), short) - mean).max() > 0.1


def test_preprocessing_is_the_model_s(tmp_path):
    def wanted(make):
        return preprocessing(PRETRAINED, {"source": make(tmp_path / make.__name__)})

    assert wanted(resnet_folder) == Preprocessing("images", mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225))
    assert wanted(bert_folder) == Preprocessing("text", tmp_path / "bert_folder/tokenizer.json", 32)
    assert wanted(gpt2_folder).max_length == 64
    assert preprocessing(MODELS.find("mlp"), {}) is None


def test_image_size_sets_the_work(tmp_path):
    own, same, larger = (network("resnet", resnet_folder(tmp_path), image_size=side) for side in (None, 32, 64))
    assert own.embedding_bytes(1) == same.embedding_bytes(1) < larger.embedding_bytes(1) / 3


def test_the_digest_follows_the_content_and_not_the_place(tmp_path):
    first = network("bert", bert_folder(tmp_path / "a")).weights_digest
    assert network("bert", shutil.copytree(tmp_path / "a", tmp_path / "b")).weights_digest == first
    changed = [network("bert", bert_folder(tmp_path / "a", **given)) for given in ({"seed": 1}, {"hidden_act": "relu"})]
    assert len({first, *(built.weights_digest for built in changed)}) == 3


def test_older_names_and_half_precision_load(tmp_path):
    expected = features(network("bert", bert_folder(tmp_path / "new")), TOKENS)
    file = bert_folder(tmp_path / "old") / "model.safetensors"
    renamed = {
        f"bert.{name}".replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): tensor
        for name, tensor in load_file(file).items()
    }
    save_file({name: tensor.astype(ml_dtypes.bfloat16) for name, tensor in renamed.items()}, file)
    np.testing.assert_allclose(features(network("bert", file.parent), TOKENS), expected, atol=0.05)


@pytest.mark.parametrize(
    ("task", "config", "message"),
    [
        ("bert", {"model_type": "t5"}, "architecture of .* is 't5'. fljax has resnet18"),
        ("resnet", {"architecture": "resnet18d"}, "is 'resnet18d'"),
        ("resnet", {"model_args": {"output_stride": 8}}, "`model_args.output_stride` is 8"),
        ("resnet", {"model_args": {"act_layer": "silu"}}, "`model_args.act_layer` is 'silu'"),
        ("resnet", {"model_args": {"new": 1}}, "`model_args.new` is 1. That setting is unknown"),
        ("bert", {"position_embedding_type": "relative_key"}, "`position_embedding_type` is 'relative_key'"),
        ("bert", {"num_hidden_layers": 3}, "calls for encoder.layer.2.* has none"),
        ("bert", {"num_attention_heads": 3}, "no multiple of its heads"),
        ("gpt2", {"n_embd": 32}, "calls for h.0.attn.c_attn.weight of shape 32×96, but .* has 16×48"),
        ("gpt2", {"n_positions": 4}, "at most 4 tokens of a text, not 5"),
        ("gpt2", {"vocab_size": 20}, "knows 20 tokens, not 50"),
    ],
)
def test_a_config_that_cannot_be_honoured_is_refused(task, config, message, tmp_path):
    with pytest.raises(InputError, match=message):
        network(task, TASKS[task][0](tmp_path, **config))


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("config.json", None, "has no config.json"),
        ("tokenizer.json", None, "has no tokenizer.json"),
        ("model.safetensors", None, "has no model.safetensors"),
        ("model.safetensors", "version https://git-lfs", "cannot read .*model.safetensors"),
        ("config.json", "{", "config.json: not usable. Invalid JSON"),
        ("1_Pooling/config.json", '{"pooling_mode_max_tokens": true}', "`pooling_mode_max_tokens` is True"),
        ("modules.json", '[{"path": "2_Dense", "type": "sentence_transformers.models.Dense"}]', "has a Dense module"),
        ("modules.json", '[{"path": "pool", "type": "models.Pooling"}]', "has no pool/config.json"),
    ],
)
def test_a_missing_or_damaged_file_is_named(file, content, message, tmp_path):
    path = bert_folder(tmp_path) / file
    path.write_text(content) if content else path.unlink()
    with pytest.raises(InputError, match=message):
        network("bert", tmp_path)


def test_a_source_of_another_kind_is_refused_with_one_that_fits(tmp_path):
    with pytest.raises(InputError, match=r"text classification, not for next-token prediction.*distilgpt2"):
        network("language", bert_folder(tmp_path))
    with pytest.raises(InputError, match="image_size is for images"):
        network("bert", tmp_path, image_size=64)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("", "needs a source"),
        (__file__, "is a file. Give the folder"),
        ("./no/such/folder", "neither a folder nor a hub name"),
        ("someone/uncached", "FLJAX_OFFLINE forbids downloads.*in a folder"),
    ],
)
def test_a_source_that_is_not_there_says_what_to_do(source, message):
    with pytest.raises(InputError, match=message):
        network("bert", source)


def test_what_timm_records_of_its_constructor_is_read(tmp_path):
    plain = {"in_chans": 3, "num_classes": 10, "global_pool": "avg", "drop_rate": 0.2}
    old, new, shallow = (
        network("resnet", resnet_folder(tmp_path / str(n), **config), train="all").shapes
        for n, config in enumerate([{}, {"model_args": plain}, {"model_args": {"layers": [1, 1, 1, 1]}}])
    )
    assert new == old and size(shallow) < size(old)


def with_files(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content))
    return folder


@pytest.mark.parametrize(
    ("sentences", "tokenizer", "expected"),
    [
        ({}, 16, 16),
        ({}, int(1e30), 64),
        ({"max_seq_length": 24}, 16, 24),
        ({"processing_kwargs": {"text": {"max_length": 8}}}, 16, 8),
    ],
)
def test_the_length_limit_is_found_wherever_it_was_saved(sentences, tokenizer, expected, tmp_path):
    before = network("bert", with_files(bert_folder(tmp_path), {"sentence_bert_config.json": sentences})).weights_digest
    with_files(tmp_path, {"tokenizer_config.json": {"model_max_length": tokenizer}})
    assert preprocessing(PRETRAINED, {"source": tmp_path}).max_length == expected
    assert network("bert", tmp_path).weights_digest == before


def test_do_lower_case_lowers_for_a_tokenizer_that_does_not(tmp_path):
    with_files(bert_folder(tmp_path), {"sentence_bert_config.json": {"do_lower_case": True}})
    file = tmp_path / "tokenizer.json"
    assert preprocessing(PRETRAINED, {"source": tmp_path}).tokenizer == file
    file.write_text(file.read_text().replace('"lowercase": true', '"lowercase": false'))
    cased, lowering = map(Vocabulary.read, (file, preprocessing(PRETRAINED, {"source": tmp_path}).tokenizer))
    assert list(lowering.tokenize(["GOOD Film"])) == [cased.ids("good film")] != list(cased.tokenize(["GOOD Film"]))


def test_the_modules_say_where_the_pooling_is(tmp_path):
    modules = [
        {"path": path, "type": f"st.{kind}"}
        for path, kind in (("", "Transformer"), ("p", "Pooling"), ("n", "Normalize"))
    ]
    with_files(bert_folder(tmp_path), {"modules.json": modules, "p/config.json": {"pooling_mode": "cls"}})
    assert open_source(str(tmp_path)).pooling.first_token
    with_files(tmp_path, {"config_sentence_transformers.json": {"default_prompt_name": "query"}})
    with pytest.raises(InputError, match="`default_prompt_name` is 'query'"):
        open_source(str(tmp_path))


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Serves the folders in `tmp_path`. It fails for the files in `down`, and offline has only what it has served."""
    state = SimpleNamespace(asked=[], down=set())

    def download(repository, file, revision, local_files_only):
        path = tmp_path / repository / file
        if repository == "someone/far":
            raise ConnectionError("no route")
        if file in state.down or (local_files_only and not (path.exists() and (file, revision) in state.asked)):
            raise huggingface_hub.errors.LocalEntryNotFoundError("not in the cache")
        state.asked.append((file, revision))
        if not path.exists() and repository.startswith("mirrored/"):
            answer = OSError("Not Found")
            answer.response = SimpleNamespace(status_code=404)
            raise huggingface_hub.errors.LocalEntryNotFoundError("not in the cache") from answer
        if not path.exists():
            raise huggingface_hub.errors.EntryNotFoundError(file)
        return path

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setenv("FLJAX_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("FLJAX_OFFLINE")
    return state


def test_a_hub_name_is_fetched_file_by_file(tmp_path, hub):
    local = network("bert", bert_folder(tmp_path / "someone/bert"))
    assert network("bert", "someone/bert@v2").weights_digest == local.weights_digest
    assert hub.asked[-1] == ("model.safetensors", "v2")
    bert_folder(tmp_path / "someone/t5", model_type="t5")
    with pytest.raises(InputError, match="is 't5'"):
        network("bert", "someone/t5")
    assert hub.asked[-1] == ("config.json", None)
    with pytest.raises(InputError, match=r"cannot be reached \(no route\).*in a folder"):
        network("bert", "someone/far")


@pytest.mark.parametrize("file", ["1_Pooling/config.json", "sentence_bert_config.json", "modules.json"])
def test_a_file_out_of_reach_is_not_taken_for_missing(file, tmp_path, hub, monkeypatch):
    bert_folder(tmp_path / "someone/flaky")
    hub.down.add(file)
    with pytest.raises(InputError, match=f"cannot be reached.*{file}"):
        open_source("someone/flaky")
    hub.down.clear()
    monkeypatch.setenv("FLJAX_OFFLINE", "1")
    with pytest.raises(InputError, match=f"forbids downloads.*{file}"):
        open_source("someone/flaky")


@pytest.mark.parametrize("name", ["someone/gpt2", "mirrored/gpt2"])
def test_a_file_that_the_hub_once_lacked_is_not_needed_offline(name, tmp_path, hub, monkeypatch):
    gpt2_folder(tmp_path / name)
    online = open_source(name).digest
    monkeypatch.setenv("FLJAX_OFFLINE", "1")
    assert open_source(name).digest == online


# The expected values come from timm 1.0.32 and Transformers 5.27.1, under PyTorch 2.14.1. The texts are "A wonderful
# film, though far too long for its story." and "Dull."
@pytest.mark.slow
@pytest.mark.parametrize(
    ("depth", "channels", "expected"),
    [
        (18, [203, 102, 312], [[2.55988, 1.90634, 1.40315], [2.81925, 1.89991, 1.42566]]),
        (50, [1757, 1344, 125], [[1.89347, 1.66154, 1.53564], [1.95702, 1.90647, 1.61618]]),
    ],
)
def test_resnets_agree_with_timm(depth, channels, expected, published):
    images = noise(2, 224, 224, 3)
    built = network("resnet", published(f"timm/resnet{depth}.a1_in1k"), images)
    np.testing.assert_allclose(features(built, images)[:, channels], expected, atol=1e-3)


@pytest.mark.slow
def test_minilm_agrees_with_transformers(published):
    first = [101, 1037, 6919, 2143, 1010, 2295, 2521, 2205, 2146, 2005, 2049, 2466, 1012, 102]
    tokens = np.array([first, [101, 10634, 1012, 102] + [-1] * 10])
    built = network("bert", published("sentence-transformers/all-MiniLM-L6-v2"), tokens)
    expected = [[-0.17547, 0.15372, 0.02227, 0.03069], [-0.09283, -0.34186, 0.40198, 0.75614]]
    np.testing.assert_allclose(features(built, tokens)[:, :4], expected, atol=1e-3)


@pytest.mark.slow
def test_distilgpt2_agrees_with_transformers(published):
    tokens = np.array([[32, 7932, 2646, 11, 996, 1290, 1165, 890, 329, 663, 1621, 13], [35, 724, 13] + [-1] * 9])
    data = {"num_classes": 50257, "vocab_size": 50257}
    built = network("language", published("distilbert/distilgpt2"), tokens, data, train="lora")
    expected = [[-74.64336, -74.27448, -75.83204], [-53.61597, -52.42012, -55.47795]]
    np.testing.assert_allclose(logits(built, tokens)[[0, 1], [-1, 1], :3], expected, atol=1e-3)
    assert size(built.shapes[0]) == 147_456 and size(built.frozen_shapes) == 81_912_576
