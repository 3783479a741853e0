"""A tokenizer such as a pretrained encoder brings."""

import json


def framed_tokenizer(folder):
    """Its file, in the format that hubs serve. It has a padding and a truncation of its own."""
    vocab = {token: n for n, token in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "a", "good", "bad", "film"])}
    padding = dict(strategy={"Fixed": 9}, direction="Right", pad_id=0, pad_type_id=0, pad_token="[PAD]")
    spec = {
        "version": "1.0",
        "truncation": dict(max_length=3, strategy="LongestFirst", stride=0, direction="Right"),
        "padding": padding | {"pad_to_multiple_of": None},
        "added_tokens": [],
        "normalizer": {"type": "Lowercase"},
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "post_processor": {"type": "BertProcessing", "cls": ["[CLS]", 2], "sep": ["[SEP]", 3]},
        "decoder": None,
        "model": {"type": "WordLevel", "vocab": vocab, "unk_token": "[UNK]"},
    }
    (folder / "tokenizer.json").write_text(json.dumps(spec))
    return folder / "tokenizer.json"
