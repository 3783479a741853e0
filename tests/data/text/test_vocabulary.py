"""Learned tokenizers, which are the same under every version of the library. The notebooks' tests try Colab's."""

import hashlib
import json

import pytest

from fljax.data.text import Vocabulary


@pytest.mark.parametrize("characters", [False, True])
@pytest.mark.parametrize(
    "text", ["ΟΔΟΣ ΣΟΦΟΣ, οδός Σ", "İSTANBUL STRAẞE ǅ", "a\x1cb \x1f c\x85d\u1680e\u2028f\u3000g\xa0h", "𝚺𝚶𝚺 ﬁn l’été"]
)
def test_every_token_of_the_training_text_is_known(text, characters):
    vocabulary = Vocabulary.learn([text], 100, characters=characters)
    [ids] = vocabulary.tokenize([text])
    assert set(ids) == set(range(1, vocabulary.size))


@pytest.mark.parametrize(("characters", "digest"), [(False, "9bc6e54511a6e174"), (True, "3cf74da9c9b050cc")])
def test_the_stored_text_is_what_tokenizers_1_0_writes(characters, digest):
    """It counts in the names of cells."""
    spec = Vocabulary.learn(["Don't stop, café", "stop!"], 20, characters=characters).spec
    assert hashlib.sha256(spec.encode()).hexdigest()[:16] == digest


def test_a_file_s_padding_and_truncation_are_not_applied(tmp_path):
    spec = json.loads(Vocabulary.learn(["a b c"], 9).spec)
    spec["truncation"] = {"direction": "Right", "max_length": 2, "strategy": "LongestFirst", "stride": 0}
    spec["padding"] = {"strategy": {"Fixed": 2}, "direction": "Right", "pad_id": 0, "pad_type_id": 0, "pad_token": "-"}
    spec |= {"version": "1.0", "pre_tokenizer": {"type": "Whitespace"}}
    (tmp_path / "tokenizer.json").write_text(json.dumps({key: part for key, part in spec.items() if part}))
    assert list(Vocabulary.read(tmp_path / "tokenizer.json").tokenize(["a b c", "c"])) == [[1, 2, 3], [3]]
