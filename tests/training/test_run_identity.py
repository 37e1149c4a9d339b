"""A run resumes only as the model that it started with, and a refusal leaves the caller's model as it was."""

import copy
import shutil
from pathlib import Path

import pytest
import torch

import sat
from families import CASES
from runs import BASE, as_version_1, letters, weights, write_photos, write_preferences
from sat.errors import ConfigError, TrainingError
from sat.model import BertModel, GPT2Model, LLaMAModel
from sat.model.mixins import LoraMixin, PrefixTuningMixin, QuantizeMixin, RecomputeMixin
from sat.training.fingerprint import fingerprint_of
from sat.training.tasks.language import LanguageTask
from support import byte_tokenizer, close, ids, randomize, same_weights, tiny, tiny_args, tree

RUN = BASE | {"model": None, "train_iters": 2, "save": "run"}
HALF = RUN | {"exit_interval": 1}
LORA = {"lora": {"class": "LoraMixin", "r": 2}}
PPO = {"task": "ppo", "model": "policy", "train_data": "prompts.txt", "reward": "judge", "max_new_tokens": 2}
PPO |= {"num_rollouts": 2, "train_iters": 2, "samples": 0, "tensorboard": False, "save": "run"}


class Twin(GPT2Model):
    pass


class Tuned(GPT2Model):
    """As SAT's scripts write it: no checkpoint knows the alpha."""

    def __init__(self, args):
        super().__init__(args)
        self.add_mixin("lora", LoraMixin(r=2, lora_alpha=args.alpha))


class Fading(sat.BaseMixin):
    def __init__(self):
        super().__init__()
        self.strength = 1.0

    @sat.non_conflict
    def mlp_forward(self, hidden_states, old_impl, **kw_args):
        self.strength *= 0.9
        self.last_length = hidden_states.size(1)
        return old_impl(hidden_states, **kw_args) * self.strength


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sat.training.logging.Metrics.plot", lambda *_: None)


def load(name, **options):
    return sat.AutoModel.from_pretrained(name, **options)[0]


def with_lora(model, **arguments):
    model.add_mixin("lora", LoraMixin(r=2, **arguments))
    return model.train_only("lora")


def with_tokenizer(model):
    model.tokenizer = byte_tokenizer()
    return model


def with_prefix(model):
    model.add_mixin("prefix", PrefixTuningMixin(2, 8, 4, 2))
    return model.train_only("prefix")


def quantized(model):
    model.add_mixin("int8", QuantizeMixin(8))
    return model


def nudged(model):
    model.transformer.word_embeddings.weight.data[50, 3] += 1e-5
    return model


def state_of(model):
    trains = [parameter.requires_grad for parameter in model.parameters()]
    return copy.deepcopy(model.state_dict()), (
        list(model.mixins),
        trains,
        model.tokenizer,
        model.config,
        model.training,
    )


def assert_refused(config, model, message, **more):
    """Nothing may change but the log."""

    def files():
        return {name: content for name, content in tree(Path("run")).items() if not name.startswith("logs")}

    before, record = model and state_of(model), files()
    with pytest.raises(ConfigError, match=message):
        sat.train(config, model, **more)
    assert files() == record
    if model is not None:
        close(state_of(model)[0], before[0], 0)
        assert state_of(model)[1] == before[1]


OTHERS = {
    "alpha": (lambda: with_lora(tiny(), lora_alpha=64), "lora_alpha.* 1, not 64"),
    "class": (lambda: with_lora(tiny(Twin)), "'GPT2Model', not 'Twin'"),
    "setting": (lambda: with_lora(tiny(num_attention_heads=2)), "num_attention_heads.* 4, not 2"),
    "mixin": (lambda: with_prefix(with_lora(tiny())).train_only("lora"), "prefix"),
    "frozen": (lambda: with_lora(tiny()).train_only("lora", "transformer.final_layernorm"), "final_layernorm"),
    "tokenizer": (lambda: with_tokenizer(with_lora(tiny())), "another tokenizer"),
    "base": (lambda: with_lora(tiny(seed=1)), "other weights"),
    "new base": (lambda: with_lora(GPT2Model(tiny_args())), "other weights"),
}


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("other", OTHERS)
@pytest.mark.quick_cases(3)
def test_another_model_is_refused_and_left_as_it_was(other, version):
    sat.train(HALF, with_lora(tiny()))
    if version == 1:
        as_version_1(Path("run"))
    assert_refused(RUN, OTHERS[other][0](), OTHERS[other][1])
    sat.train(RUN, with_lora(tiny()))
    assert_refused(RUN, OTHERS[other][0](), OTHERS[other][1])


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (tiny, lambda: tiny(seed=1)),
        (tiny, lambda: nudged(tiny())),
        (lambda: GPT2Model(tiny_args()), tiny),
        (lambda: with_lora(tiny()), lambda: randomize(with_lora(tiny()), trainable_only=True)),
        (lambda: randomize(with_lora(tiny()), 1, True), lambda: randomize(with_lora(tiny()), 2, True)),
        (lambda: with_prefix(tiny()), lambda: sat.train(RUN | {"save": None}, with_prefix(tiny()))),
        (lambda: with_lora(quantized(tiny())), lambda: with_lora(quantized(tiny(seed=1)))),
    ],
)
def test_other_values_of_what_trains_are_refused(first, second):
    sat.train(HALF, first())
    assert_refused(RUN, second(), "other weights")


def test_two_checkpoints_that_were_never_trained_are_two_models():
    for name in ("a", "b"):
        GPT2Model(tiny_args()).save_pretrained(name)
    sat.train(HALF, load("a"))
    assert_refused(RUN, load("b"), "other weights")


def test_the_arguments_of_a_constructors_own_mixin_count():
    sat.train(HALF, tiny(Tuned, alpha=1))
    assert_refused(RUN, tiny(Tuned, alpha=64), "lora_alpha")


@pytest.mark.parametrize("again", ["script", "object", "loaded"])
def test_an_attribute_that_was_set_by_hand_counts_and_one_that_training_moves_resumes(again):
    def script(before=1.0, after=None):
        model, mixin = tiny(), Fading()
        mixin.strength = before
        model.add_mixin("fade", mixin)
        mixin.strength = after or before
        return model

    model = sat.train(HALF, script())
    assert_refused(RUN, script(before=8.0), "strength")
    assert_refused(RUN, script(after=8.0), "strength")
    edited = load("run")
    edited.get_mixin("fade").strength = 8.0
    assert_refused(RUN, edited, "another model")
    model = {"script": script(), "object": model, "loaded": load("run")}[again]
    same_weights(sat.train(RUN, model), sat.train(RUN | {"save": None}, script()))


@pytest.mark.parametrize(("change", "seed"), [({}, 1), ({"train_data": "generated:101"}, 0)])
def test_a_refusal_takes_back_the_configs_mixins_freezing_and_precision(change, seed):
    sat.train(HALF | {"mixins": LORA}, tiny().bfloat16())
    model = tiny(seed=seed).bfloat16()
    logits = model(ids())[0]
    assert_refused(RUN | {"mixins": LORA} | change, model, "other weights|other training data")
    close(model(ids())[0], logits, 0)
    sat.train(RUN | {"mixins": LORA, "save": "another"}, model)


@pytest.mark.parametrize(
    "script",
    [
        lambda: GPT2Model(tiny_args()),
        lambda: with_lora(LLaMAModel(tiny_args())),
        lambda: with_lora(tiny(), use_dora=True),
        lambda: with_lora(quantized(load("base"))),
        lambda: with_prefix(load("base")),
    ],
)
@pytest.mark.quick_cases(1)
def test_a_script_resumes_whatever_its_new_weights_happen_to_be(script):
    tiny().save_pretrained("base")
    first = script()
    whole = sat.train(RUN | {"save": None}, copy.deepcopy(first))
    sat.train(HALF, first)
    torch.manual_seed(5)
    same_weights(sat.train(RUN, script()), whole)


@pytest.mark.parametrize("again", ["object", "last step", "first step", "half precision", "recomputing", "config"])
@pytest.mark.quick_cases(1)
def test_the_runs_own_model_resumes_it(again):
    settings = RUN | {"train_iters": 3, "mixins": LORA, "save_interval": 1}
    whole = sat.train(settings | {"save": None}, tiny())
    model = sat.train(settings | {"exit_interval": 2}, tiny())
    if again == "config":
        model, settings = None, settings | {"model": "run"}
    elif again == "recomputing":
        model.add_mixin("recompute", RecomputeMixin())
    elif again != "object":
        options = {"first step": {"specific_iteration": 1}, "half precision": {"dtype": "bfloat16"}}
        model = load("run", **options.get(again, {}))
    same_weights(sat.train(settings, model), whole)


def test_a_model_that_failed_past_its_last_checkpoint_resumes_unless_it_has_changed_since(monkeypatch):
    settings, model, loss, calls = RUN | {"train_iters": 4, "save_interval": 2}, tiny(), LanguageTask.loss, [0] * 3
    with monkeypatch.context() as patch, pytest.raises(IndexError):
        patch.setattr(LanguageTask, "loss", lambda *call: calls.pop() or loss(*call))
        sat.train(settings, model)
    same_weights(sat.train(settings, model), sat.train(settings | {"save": None}, tiny()))
    assert_refused(settings, sat.train(settings | {"save": None}, model), "other weights")


@pytest.mark.parametrize("version", [1, 2])
def test_a_configs_folder_may_be_deleted_but_not_hold_another_model(version):
    tiny().save_pretrained("base")
    settings = RUN | {"model": "base", "mixins": LORA, "train_only": "lora"}
    whole = sat.train(settings | {"save": None})
    sat.train(settings | {"exit_interval": 1})
    if version == 1:
        as_version_1(Path("run"))
    for other, message in ((tiny(seed=1), "other weights"), (tiny(layernorm_epsilon=0.1), "layernorm_epsilon")):
        other.save_pretrained("base", overwrite=True)
        assert_refused(settings, None, message)
    shutil.rmtree("base")
    assert_refused(settings | {"train_only": "*"}, None, "had train_only=")
    same_weights(sat.train(settings), whole)


def test_other_words_for_the_same_model_resume():
    with_tokenizer(tiny()).save_pretrained("base")
    settings = RUN | {"model": "base", "mixins": LORA, "train_only": "lora", "train_iters": 3}
    whole = sat.train(settings | {"save": None})
    sat.train(settings | {"exit_interval": 1})
    Path("base").rename("moved")
    lora = {"lora": LORA["lora"] | {"lora_alpha": 1}}
    sat.train(settings | {"model": "moved", "mixins": lora, "train_only": None, "exit_interval": 2})
    same_weights(sat.train(settings | {"mixins": None, "train_only": None}, with_lora(load("moved"))), whole)


def test_a_tokenizers_folder_may_be_deleted_too():
    with_tokenizer(tiny()).save_pretrained("base")
    settings = RUN | {"model": "base", "tokenizer": "base"}
    sat.train(settings | {"exit_interval": 1})
    shutil.rmtree("base")
    assert len(sat.train(settings).tokenizer) == 257


def test_the_config_alone_does_not_resume_a_passed_model_that_it_does_not_describe():
    sat.train(BASE | {"save": "run", "exit_interval": 1}, tiny())
    assert_refused(BASE | {"save": "run"}, None, "another model")


@pytest.mark.filterwarnings("ignore:The task head is new")
def test_a_new_head_on_a_loaded_encoder_may_be_random():
    with_tokenizer(tiny(BertModel, vocab_size=257)).save_pretrained("base")
    Path("pets.csv").write_text("text,label\nx,cat\ny,dog\n")
    settings = RUN | {"task": "classify", "train_data": "pets.csv"}
    for stop in (1, None):
        torch.manual_seed(stop or 0)
        sat.train(settings | {"exit_interval": stop}, load("base", task_head="sequence_classification", num_labels=2))
    same_weights(sat.train(settings, load("run")), load("run"))


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.quick_cases(1)
def test_a_probe_at_another_size_resumes_though_it_changes_a_frozen_norm(version):
    sizes = {"num_layers": 1, "hidden_size": 16, "num_attention_heads": 2, "image_size": 16, "patch_size": 4}
    images = RUN | {"task": "classify", "train_data": write_photos(Path("photos")), "seq_length": None}
    sat.train(images | {"model": {"model_class": "ViTModel", **sizes}, "save": "vit"})
    images |= {"model": {"name": "vit", "image_size": 24}, "probe": True, "train_iters": 3}
    whole = sat.train(images | {"save": None})
    sat.train(images | {"exit_interval": 1})
    if version == 1:
        as_version_1(Path("run"))
    sat.train(images | {"exit_interval": 2})
    close(sat.train(images, load("run")).state_dict(), whole.state_dict())


@pytest.mark.parametrize(
    ("settings", "role"),
    [
        (PPO | {"reward": "other"}, "reward"),
        (PPO | {"critic_model": "other"}, "critic"),
        (PPO | {"reference_model": "other"}, "reference"),
        (
            HALF | {"task": "dpo", "model": "policy", "train_data": "pairs.jsonl", "reference_model": "other"},
            "reference",
        ),
    ],
)
@pytest.mark.quick_cases(1)
def test_a_role_may_move_but_not_become_another_model(settings, role):
    write_preferences(Path())
    shutil.copytree("judge", "other")
    sat.train(settings | {"exit_interval": 1})
    randomize(load("judge"), 7, trainable_only=True).save_pretrained("other", overwrite=True)
    assert_refused(settings, None, f"another {role}")
    sat.train({key: "judge" if value == "other" else value for key, value in settings.items()})
    assert Path("run/latest").read_text() == "2"


@pytest.mark.slow
def test_another_reward_is_refused():
    write_preferences(Path())
    sat.train(PPO | {"exit_interval": 1}, reward=load("judge"))
    for reward in (letters, randomize(load("judge"), 7, trainable_only=True)):
        assert_refused(PPO, load("policy"), "another reward", reward=reward)
    assert_refused(PPO | {"reward_text": "response"}, None, "reward_text")
    sat.train(PPO)
    shutil.rmtree("run")
    sat.train(PPO | {"exit_interval": 1}, reward=lambda _, texts: [text.count("!") for text in texts])
    assert_refused(PPO, None, "another reward", reward=lambda _, texts: [text.count("?") for text in texts])
    assert_refused(PPO | {"reward": "letters"}, None, "another reward")
    sat.train(PPO, reward=lambda _, texts: [text.count("!") for text in texts])


def test_a_reward_that_failed_may_be_replaced_once():
    write_preferences(Path())
    scores = [[0, 1]]
    with pytest.raises(TrainingError, match="IndexError"):
        sat.train(PPO | {"save_interval": 1}, reward=lambda *_: scores.pop())
    before = weights("run")
    assert any(not torch.equal(before[name], value) for name, value in sat.train(PPO).state_dict().items())
    assert_refused(PPO | {"reward": "letters"}, None, "another reward")


@pytest.mark.parametrize("name", CASES)
@pytest.mark.quick_cases(4)
def test_in_every_family_a_loaded_model_is_not_new_and_a_built_one_is(name, published):
    loaded = load(published(name))
    assert not set(fingerprint_of(loaded).initial) & dict(loaded.named_parameters()).keys()
    first, second = (fingerprint_of(type(loaded)(loaded.config)) for _ in range(2))
    assert first.hashes != second.hashes and not first.changed_weights(second)
    copied = type(loaded)(loaded.config)
    copied.load_state_dict(loaded.state_dict())
    assert first.changed_weights(fingerprint_of(copied))
    loaded.save_pretrained("saved")
    assert not fingerprint_of(loaded).changed_facts(fingerprint_of(load("saved")))
