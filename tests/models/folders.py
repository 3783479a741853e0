"""Tiny pretrained models with random weights, in the files and under the names that their makers use."""

import json
import math
import string

import numpy as np
from safetensors.numpy import save_file

from fljax.models.pretrained.configs import RESNETS

WIDTH, POSITIONS = 16, 64
WORDS = ["the", "film", "was", "good", "great", "bad", "awful", "and", "very", "not"]
CHARACTERS = [*string.ascii_lowercase, *string.digits, *".,!?'"]
BERT_TOKENS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *WORDS, *CHARACTERS, *(f"##{c}" for c in CHARACTERS)]
GPT2_TOKENS = [*map(chr, range(33, 127)), "Ġ", "Ċ", "th", "the", "<|endoftext|>"]
"""Printable ASCII, with a space and a new line as byte-level BPE spells them."""


class Tensors(dict):
    def __init__(self, seed):
        self.random = np.random.default_rng(seed)

    def draw(self, name, *shape, deviation=1.0, mean=0.0):
        self[name] = (mean + deviation * self.random.standard_normal(shape)).astype(np.float32)

    def dense(self, name, inputs, outputs, transposed=False):
        self.draw(f"{name}.weight", *((inputs, outputs) if transposed else (outputs, inputs)), deviation=inputs**-0.5)
        self.draw(f"{name}.bias", outputs, deviation=0.1)

    def norm(self, name, width):
        self.draw(f"{name}.weight", width, deviation=0.1, mean=1)
        self.draw(f"{name}.bias", width, deviation=0.1)

    def conv_norm(self, conv, norm, inputs, outputs, size):
        self.draw(f"{conv}.weight", outputs, inputs, size, size, deviation=1 / math.sqrt(inputs * size**2))
        self.norm(norm, outputs)
        self.draw(f"{norm}.running_mean", outputs, deviation=0.1)
        self.draw(f"{norm}.running_var", outputs, deviation=0.1, mean=1)


def write(folder, tensors, files):
    folder.mkdir(parents=True, exist_ok=True)
    save_file(dict(tensors), folder / "model.safetensors")
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content))
    return folder


def resnet_folder(folder, seed=0, **config):
    """ResNet-18's layers at widths of 8 to 16, for images of 32×32. `config` replaces keys of config.json."""
    images = {"input_size": [3, 32, 32], "mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
    config = {"architecture": "resnet18", "pretrained_cfg": images, **config}
    depths, bottleneck = RESNETS.get(config["architecture"], RESNETS["resnet18"])
    tensors, inputs = Tensors(seed), 8
    tensors.conv_norm("conv1", "bn1", 3, inputs, 7)
    for stage, (depth, width) in enumerate(zip(depths, (8, 8, 12, WIDTH), strict=True), 1):
        for index in range(depth):
            name = f"layer{stage}.{index}"
            if stage > 1 and index == 0:
                tensors.conv_norm(f"{name}.downsample.0", f"{name}.downsample.1", inputs, width, 1)
            for number, size in enumerate((1, 3, 1) if bottleneck else (3, 3), 1):
                tensors.conv_norm(f"{name}.conv{number}", f"{name}.bn{number}", inputs, width, size)
                inputs = width
    return write(folder, tensors, {"config.json": config})


def tokenizer(tokens, special, **parts):
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    added = [{"id": tokens.index(token), "content": token, **flags} for token in special]
    parts["model"]["vocab"] = {token: index for index, token in enumerate(tokens)}
    return {"version": "1.0", "truncation": None, "padding": None, "added_tokens": added, **parts}


def bert_folder(folder, seed=0, **config):
    """A sentence encoder of two layers, whose WordPiece tokenizer knows `WORDS` and spells any other."""
    tensors = Tensors(seed)
    for table, rows in (("word", len(BERT_TOKENS)), ("position", POSITIONS), ("token_type", 2)):
        tensors.draw(f"embeddings.{table}_embeddings.weight", rows, WIDTH, deviation=1 if table == "word" else 0.2)
    tensors.norm("embeddings.LayerNorm", WIDTH)
    for name in ("encoder.layer.0", "encoder.layer.1"):
        for part in ("self.query", "self.key", "self.value", "output.dense"):
            tensors.dense(f"{name}.attention.{part}", WIDTH, WIDTH)
        tensors.dense(f"{name}.intermediate.dense", WIDTH, 2 * WIDTH)
        tensors.dense(f"{name}.output.dense", 2 * WIDTH, WIDTH)
        tensors.norm(f"{name}.attention.output.LayerNorm", WIDTH)
        tensors.norm(f"{name}.output.LayerNorm", WIDTH)
    sizes = {"hidden_size": WIDTH, "intermediate_size": 2 * WIDTH, "num_hidden_layers": 2, "num_attention_heads": 2}
    sizes |= {"vocab_size": len(BERT_TOKENS), "max_position_embeddings": POSITIONS}
    cleaning = {"clean_text": True, "handle_chinese_chars": True, "strip_accents": None, "lowercase": True}
    pieces = {"unk_token": "[UNK]", "continuing_subword_prefix": "##", "max_input_chars_per_word": 100}
    files = {
        "config.json": {"model_type": "bert", **sizes, **config},
        "sentence_bert_config.json": {"max_seq_length": 32},
        "1_Pooling/config.json": {"pooling_mode_cls_token": False, "pooling_mode_mean_tokens": True},
        "tokenizer.json": tokenizer(
            BERT_TOKENS,
            BERT_TOKENS[:4],
            normalizer={"type": "BertNormalizer", **cleaning},
            pre_tokenizer={"type": "BertPreTokenizer"},
            post_processor={"type": "BertProcessing", "sep": ["[SEP]", 3], "cls": ["[CLS]", 2]},
            decoder={"type": "WordPiece", "prefix": "##", "cleanup": True},
            model={"type": "WordPiece", **pieces},
        ),
    }
    return write(folder, tensors, files)


def gpt2_folder(folder, seed=0, **config):
    """A GPT-2 of two layers, whose tokenizer takes English text nearly a character at a time."""
    tensors = Tensors(seed)
    tensors.draw("transformer.wte.weight", len(GPT2_TOKENS), WIDTH, deviation=0.3)
    tensors.draw("transformer.wpe.weight", POSITIONS, WIDTH, deviation=0.1)
    tensors.norm("transformer.ln_f", WIDTH)
    for name in ("transformer.h.0", "transformer.h.1"):
        layers = {"attn.c_attn": (1, 3), "attn.c_proj": (1, 1), "mlp.c_fc": (1, 4), "mlp.c_proj": (4, 1)}
        for part, (inputs, outputs) in layers.items():
            tensors.dense(f"{name}.{part}", inputs * WIDTH, outputs * WIDTH, transposed=True)
        tensors.norm(f"{name}.ln_1", WIDTH)
        tensors.norm(f"{name}.ln_2", WIDTH)
    sizes = {"vocab_size": len(GPT2_TOKENS), "n_embd": WIDTH, "n_layer": 2, "n_head": 2, "n_positions": POSITIONS}
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    files = {
        "config.json": {"model_type": "gpt2", **sizes, **config},
        "tokenizer.json": tokenizer(
            GPT2_TOKENS,
            GPT2_TOKENS[-1:],
            normalizer=None,
            pre_tokenizer=byte_level,
            post_processor=byte_level,
            decoder=byte_level,
            model={"type": "BPE", "merges": ["t h", "th e"]},
        ),
    }
    return write(folder, tensors, files)
