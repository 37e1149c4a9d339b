"""SwissArmyTransformer's `get_tokenizer`, which remembers one tokenizer for each process."""

import json
from argparse import Namespace

import pytest

import sat
from sat.errors import ConfigError, InputError, ModelNotFoundError
from support import byte_tokenizer


@pytest.fixture(autouse=True)
def _none_remembered(monkeypatch, tmp_path):
    monkeypatch.setattr("sat.tokenization.by_name._remembered", {})
    monkeypatch.chdir(tmp_path)


def test_one_tokenizer_is_remembered_until_another_is_asked_for():
    from sat.tokenization import get_tokenizer

    assert sat.get_tokenizer is get_tokenizer
    with pytest.raises(AssertionError, match="no tokenizer yet"):
        get_tokenizer()
    byte_tokenizer().save_pretrained("bytes")
    first = get_tokenizer(Namespace(tokenizer_type="bytes"))
    assert first.encode("ab") == byte_tokenizer().encode("ab")
    assert get_tokenizer() is get_tokenizer(Namespace(tokenizer_type="fake"), tokenizer_type="bytes") is first
    own = object()
    assert get_tokenizer(outer_tokenizer=own) is get_tokenizer() is own
    assert get_tokenizer(Namespace(tokenizer_type="outer_tokenizer")) is own
    assert get_tokenizer(tokenizer_type="bytes") not in (first, own)


def test_the_default_type_has_only_a_size():
    fake = sat.get_tokenizer(sat.get_args(["--vocab-size", "90"]))
    assert len(fake) == fake.num_tokens == 90


def test_a_name_on_the_hub(gpt2_folder):
    assert sat.get_tokenizer(tokenizer_type="gpt2").encode("Hello world") == [15496, 995]


def test_what_cannot_be_loaded_is_an_error_and_leaves_the_last_one(tmp_path):
    own = sat.get_tokenizer(outer_tokenizer=object())
    (tmp_path / "coded").mkdir()
    (tmp_path / "coded/tokenization.py").write_text("open('ran', 'w')")
    settings = {"auto_map": {"AutoTokenizer": ["tokenization.Own", None]}}
    (tmp_path / "coded/tokenizer_config.json").write_text(json.dumps(settings))
    with pytest.raises(InputError, match=r"never runs.*outer_tokenizer="):
        sat.get_tokenizer(tokenizer_type="coded")
    with pytest.raises(ModelNotFoundError):
        sat.get_tokenizer(Namespace(tokenizer_type="./absent", vocab_size=9))
    for name in ("icetk-glm-130B", "cogview", "glm_ChineseSPTokenizer"):
        with pytest.raises(ConfigError, match=f"{name}.*outer_tokenizer="):
            sat.get_tokenizer(tokenizer_type=name)
    with pytest.raises(ConfigError, match="vocab_size"):
        sat.get_tokenizer(tokenizer_type="fake")
    with pytest.raises(ConfigError, match="tokenizer_type"):
        sat.get_tokenizer(Namespace())
    assert sat.get_tokenizer() is own and not (tmp_path / "ran").exists()
