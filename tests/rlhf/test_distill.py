"""Distillation in one process: against values worked out by hand, full logits on transformers, TRL, and `task: lm`."""

import json
import math
from pathlib import Path

import pytest
import tokenizers
import torch
import torch.nn.functional as F
import transformers

import image_chats
import sat
from families import FAMILIES, VOCABULARY
from runs import MODEL, Smear, figures, letters, lines, optimizer_state, weights, write_chats
from sat import AutoModel, BaseMixin, non_conflict
from sat.cli import main
from sat.errors import ConfigError
from sat.model import BertModel, LLaMAModel
from sat.rlhf.distill import OnPolicyDistillTask
from sat.rlhf.teacher import fit_vocabulary, kl_divergence
from sat.tokenization import Tokenizer
from support import Operations, byte_tokenizer, close, tiny

DATA = {"task": "distill", "model": "policy", "teacher": "teacher", "train_data": "chats.jsonl", "seq_length": 12}
DATA |= {"batch_size": 12, "train_iters": 1, "tensorboard": False}
OWN = DATA | {"on_policy": True, "train_data": "prompts.txt", "max_new_tokens": 6, "num_rollouts": 12}
#: A step moves each weight by its gradient.
SGD = {"optimizer": torch.optim.SGD, "lr": 1.0, "lr_decay_style": "constant", "warmup": 0, "clip_grad": 0}
SGD |= {"weight_decay": 0}


def save_teacher(cls=LLaMAModel, name="teacher", tokenizer=None, **settings):
    sizes = {"vocab_size": VOCABULARY, "hidden_size": 24, "num_attention_heads": 2, "num_layers": 3, "use_bias": False}
    model = tiny(cls, seed=1, **sizes | settings)
    model.tokenizer = tokenizer or byte_tokenizer()
    model.save_pretrained(name)
    return model


@pytest.fixture(autouse=True)
def _files(preference_files, tmp_path):
    write_chats(tmp_path / "chats.jsonl")
    save_teacher()


@pytest.fixture
def rounds(monkeypatch):
    """Each round's task and rollouts."""
    seen, original = [], OnPolicyDistillTask.learn_from
    monkeypatch.setattr(OnPolicyDistillTask, "learn_from", lambda *call: seen.append(call[:2]) or original(*call))
    return seen


def chats():
    with open("chats.jsonl") as file:
        return [(record["input_ids"], record["labels"]) for record in map(json.loads, file)]


def episodes(rollouts):
    responses = [tokens[mask].tolist() for tokens, mask in zip(rollouts["response"], rollouts["mask"], strict=True)]
    assert len(set(map(len, responses))) > 1
    return [(q + r, [-100] * len(q) + r) for q, r in zip(rollouts.queries, responses, strict=True)]


def at_labels(model, samples):
    """The full logits at each labelled position, with every sample read alone."""
    rows = [model(torch.tensor([ids]))[0][0, :-1][torch.tensor(labels[1:]) != -100] for ids, labels in samples]
    return torch.cat(rows)


def plain_kl(p, q, temperature=1.0):
    distributions = [torch.distributions.Categorical(logits=logits / temperature) for logits in (p, q)]
    return torch.distributions.kl_divergence(*distributions).mean()


def in_transformers(model, name):
    (AutoModel.from_pretrained(model)[0] if isinstance(model, str) else model).save_pretrained(name, "hf")
    return transformers.AutoModelForCausalLM.from_pretrained(name)


def assert_step_was(loss, student, trained):
    """`student` is the start in transformers, and `trained` is ours after one step of `SGD`."""
    assert lines_of_run()[0]["loss"] == pytest.approx(loss.item(), rel=1e-5)
    loss.backward()
    assert student.transformer.wpe.weight.grad.abs().max() > 1e-3
    expected = {name: weight - weight.grad for name, weight in student.named_parameters()}
    close(dict(in_transformers(trained, "after").named_parameters()), expected)


def lines_of_run():
    return lines(Path("run"))


def test_the_kl_has_values_worked_out_by_hand():
    student, teacher = torch.tensor([0.5, 0.25, 0.25]).log() + 3, torch.tensor([0.125, 0.125, 0.75]).log() - 1
    forward = 0.125 * math.log(1 / 4) + 0.125 * math.log(1 / 2) + 0.75 * math.log(3)
    reverse = 0.5 * math.log(4) + 0.25 * math.log(2) + 0.25 * math.log(1 / 3)
    assert kl_divergence(student, teacher, "forward").item() == pytest.approx(forward)
    assert kl_divergence(student, teacher, "reverse").item() == pytest.approx(reverse)
    assert kl_divergence(3 * student, 3 * teacher, "reverse", temperature=3).item() == pytest.approx(reverse, rel=1e-5)
    assert kl_divergence(student.bfloat16(), teacher.half(), "forward").dtype == torch.float32

    for direction in ("forward", "reverse"):  # a token that both rule out adds nothing
        ruled_out = [F.pad(logits, (0, 1), value=-torch.inf).requires_grad_() for logits in (student, teacher)]
        value = kl_divergence(*ruled_out, direction)
        value.backward()
        assert value.item() == pytest.approx({"forward": forward, "reverse": reverse}[direction])
        assert ruled_out[0].grad.isfinite().all()

    assert fit_vocabulary(torch.tensor([[3.0, 1, 2]]), 2).tolist() == [[3, 1]]
    assert fit_vocabulary(torch.tensor([[3.0, 1, 2], [5, 6, 7]]), 5).tolist() == [[3, 1, 2, 1, 1], [5, 6, 7, 5, 5]]


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"divergence": "reverse", "distill_temperature": 2.0, "lm_weight": 0.25, "packing": True},
        {"lm_weight": 0.0, "batch_size": 4, "gradient_accumulation_steps": 3},
    ],
    ids=str,
)
def test_on_data_the_loss_and_gradients_are_those_of_full_logits_in_transformers(settings):
    epoch = {"train_iters": None, "epochs": 1}
    trained = sat.train(DATA | SGD | settings | epoch | {"save": "run"})
    student, teacher = in_transformers("policy", "before"), in_transformers("teacher", "theirs")
    pair, temperature = (
        [at_labels(teacher, chats()), at_labels(student, chats())],
        settings.get("distill_temperature", 1),
    )
    kl = plain_kl(*pair[:: -1 if "divergence" in settings else 1], temperature)
    lm_loss = F.cross_entropy(pair[1], torch.tensor([x for _, labels in chats() for x in labels[1:] if x != -100]))
    share = settings.get("lm_weight", 0.5)
    assert_step_was((1 - share) * temperature**2 * kl + share * lm_loss, student, trained)
    assert [lines_of_run()[0][key] for key in ("kl", "lm_loss")] == pytest.approx([kl.item(), lm_loss.item()], rel=1e-5)


@pytest.mark.parametrize("divergence", [None, "forward"])
def test_on_its_own_samples_the_loss_and_gradients_are_trls(divergence, rounds):
    gkd = pytest.importorskip("trl.experimental.gkd")
    settings = {"divergence": divergence, "temperature": 0.7, "batch_size": 7, "gradient_accumulation_steps": 2}
    trained = sat.train(OWN | SGD | settings | {"save": "run"})
    student, teacher = in_transformers("policy", "before"), in_transformers("teacher", "theirs")
    ours, theirs = (at_labels(model, episodes(rounds[0][1])) for model in (student, teacher))
    loss = gkd.GKDTrainer.generalized_jsd_loss(ours, theirs, beta=0.0 if divergence else 1.0)
    close(loss, plain_kl(theirs, ours) if divergence else plain_kl(ours, theirs))
    assert_step_was(loss, student, trained)
    assert lines_of_run()[0]["kl"] == pytest.approx(loss.item(), rel=1e-5)


@pytest.mark.parametrize("name", [name for name in FAMILIES if FAMILIES[name].kind == "decoder"])
@pytest.mark.quick_cases(4)
def test_each_family_teaches_what_it_predicts(name, published):
    sat.train(DATA | {"teacher": str(published(name)), "packing": True, "batch_size": 4, "save": "run"})
    with torch.no_grad():
        teacher, student = (AutoModel.from_pretrained(folder)[0] for folder in (published(name), "policy"))
        expected = plain_kl(at_labels(teacher, chats()), at_labels(student, chats()))
    assert lines_of_run()[0]["kl"] == pytest.approx(expected.item(), rel=1e-4)


@pytest.mark.parametrize("kind", ["quantized", "bfloat16", "more-padding", "less-padding"])
def test_a_teacher_may_be_stored_otherwise(kind, rounds):
    size = {"more-padding": 1024, "less-padding": 257}.get(kind, VOCABULARY)
    teacher = save_teacher(name="other", vocab_size=size, hidden_size=32)
    if kind in ("quantized", "bfloat16"):
        teacher = sat.quantization.quantize(teacher, 4) if kind == "quantized" else teacher.bfloat16()
        teacher.save_pretrained("small")
        teacher = teacher if kind == "quantized" else teacher.float()
    sat.train(OWN | {"teacher": "other" if "padding" in kind else "small", "save": "run"})
    samples = episodes(rounds[0][1])
    assert max(max(ids) for ids, _ in samples) > 257
    theirs = at_labels(teacher, [([min(x, size - 1) for x in ids], labels) for ids, labels in samples])
    expected = plain_kl(at_labels(AutoModel.from_pretrained("policy")[0], samples), fit_vocabulary(theirs, VOCABULARY))
    assert lines_of_run()[0]["kl"] == pytest.approx(expected.item(), rel=1e-3)


@pytest.mark.parametrize(
    "settings", [DATA | {"train_data": "generated:48"}, OWN | {"chunk_size": 1}], ids=["data", "own"]
)
def test_no_logits_of_all_positions_are_made_or_saved(settings, monkeypatch):
    monkeypatch.setattr("sat.ops.log_probs._CPU_CHUNK", 12 * VOCABULARY)
    student, saved = AutoModel.from_pretrained("policy")[0], []
    widths = (32, 24)  # of the two heads' matrices, which are no logits

    def positions(shapes):
        found = [shape for shape in shapes if shape[-1:] == (VOCABULARY,) and shape.numel() // VOCABULARY not in widths]
        return [shape.numel() // VOCABULARY for shape in found]

    keep = torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.shape) or x, lambda x: x)
    with keep, Operations() as operations:
        sat.train(settings | {"model": None, "split": "1,1", "eval_iters": 1}, student)
    assert 1 < max(positions(shape for _, shapes, _ in operations.seen for shape in shapes)) <= 12
    assert saved and not positions(saved)


def test_only_labelled_positions_reach_the_heads(monkeypatch):
    counts, original = [], kl_divergence
    monkeypatch.setattr(
        "sat.rlhf.teacher.kl_divergence", lambda *a: counts.append(a[1][..., 0].numel()) or original(*a)
    )
    sat.train(DATA)
    labelled = sum(label != -100 for _, labels in chats() for label in labels)
    assert sum(counts) == 2 * labelled  # the backward pass repeats each chunk


@pytest.mark.parametrize("model", ["policy", MODEL | {"model_class": "MixtralModel", "balancing_loss_weight": 0.5}])
def test_with_all_weight_on_the_labels_it_trains_and_validates_as_lm_does(model, tmp_path):
    both = DATA | {"model": model, "valid_data": "chats.jsonl", "batch_size": 5, "train_iters": 3, "log_interval": 1}
    both |= {"adam_eps": 1e-4, "lr": 1e-2}
    sat.train(both | {"lm_weight": 1, "save": "run"})
    sat.train(both | {"task": "lm", "teacher": None, "save": "lm"})
    for ours, plain in zip(figures(tmp_path / "run"), figures(tmp_path / "lm"), strict=True):
        assert {key: ours[key] for key in plain} == pytest.approx(plain, rel=1e-4) and "val_perplexity" in plain
        assert (ours["loss"] > ours["lm_loss"] + 0.1) == (model != "policy")
    close(weights("run"), weights("lm"))
    trained, teacher = (AutoModel.from_pretrained(name)[0] for name in ("run", "teacher"))
    assert ours["val_kl"] == pytest.approx(
        plain_kl(at_labels(teacher, chats()), at_labels(trained, chats())).item(), 1e-4
    )


@pytest.mark.parametrize("settings", [DATA | {"lm_weight": 0}, OWN], ids=["data", "own"])
def test_the_kl_falls_and_a_stopped_run_resumes_to_the_same_bits_with_the_same_teacher(settings, tmp_path):
    settings = settings | {"valid_data": settings["train_data"], "train_iters": 6, "eval_interval": 1, "lr": 1e-2}
    trained = sat.train(settings | {"save": "run"})
    assert all(weight.requires_grad for weight in trained.parameters()) and not trained.mixins.keys() & {"rlhf"}
    assert lines_of_run()[-1]["val_kl"] < 0.8 * lines_of_run()[0]["val_kl"]
    sat.train(settings | {"save": "resumed", "exit_interval": 2})

    save_teacher(name="other", num_layers=2)
    with pytest.raises(ConfigError, match="a run of another teacher"):
        sat.train(settings | {"save": "resumed", "teacher": "other"})
    with pytest.raises(ConfigError, match="a run that had on_policy="):
        sat.train((DATA if "on_policy" in settings else OWN) | {"save": "resumed"})
    sat.train(settings | {"save": "resumed"})
    run, resumed = tmp_path / "run", tmp_path / "resumed"
    assert figures(run) == figures(resumed) and not [path for path in run.rglob("*") if "teacher" in path.name]
    close([weights(run), optimizer_state(run)], [weights(resumed), optimizer_state(resumed)], 0)


def test_an_adapter_trains_alone_and_a_teacher_with_its_backbone_holds_no_copy(rounds):
    trained = sat.train(OWN | {"teacher": "judge", "mixins": {"own": {"class": "LoraMixin", "r": 2}}, "save": "run"})
    frozen = {id(weight) for weight in trained.parameters() if not weight.requires_grad}
    assert frozen <= set(map(id, rounds[0][0].extra_models["teacher"].parameters()))
    assert len(frozen) == len(list(AutoModel.from_pretrained("policy")[0].parameters()))
    assert lines_of_run()[0]["kl"] > 1e-3


def test_a_teacher_that_reads_images_as_the_student_does_gets_them(tmp_path):
    folder, (data, _) = str(image_chats.saved("idefics3", tmp_path)), image_chats.write_chats(tmp_path / "data", 3)
    settings = DATA | {"model": folder, "train_data": str(data), "seq_length": None}
    sat.train(settings | {"teacher": folder, "save": "run", "image_processor": {"do_image_splitting": False}})
    assert abs(lines_of_run()[0]["kl"]) < 1e-6
    save_teacher(name="blind", tokenizer=AutoModel.from_pretrained(folder)[0].tokenizer, max_sequence_length=512)
    with pytest.raises(ConfigError, match="The data has images, and the teacher, blind, does not take them"):
        sat.train(settings | {"teacher": "blind"})


def with_merges(*merges):
    state = json.loads(byte_tokenizer().backend.to_str())
    state["model"]["vocab"] |= {"<|endoftext|>": 256, "ab": 257, "bc": 258}
    state["model"]["merges"] = [list(pair) for pair in merges]
    return Tokenizer(tokenizers.Tokenizer.from_str(json.dumps(state)))


def test_another_tokenizer_is_refused_by_name():
    lowercase = with_merges("ab", "bc")
    lowercase.backend.normalizer = tokenizers.normalizers.Lowercase()
    student = AutoModel.from_pretrained("policy")[0]
    student.tokenizer = with_merges("ab", "bc")
    others = {
        "'ab' has no id in the teacher's, and the id 257 in the student's": byte_tokenizer(),
        "their merges differ": with_merges("bc", "ab"),
        "they normalise or split text differently": lowercase,
    }
    for number, (difference, tokenizer) in enumerate(others.items()):
        save_teacher(name=f"other{number}", tokenizer=tokenizer)
        with pytest.raises(ConfigError, match=f"The teacher, other{number}, has another tokenizer.*{difference}"):
            sat.train(DATA | {"model": None, "teacher": f"other{number}"}, student)
    with pytest.raises(ConfigError, match="teacher, has 1003 token ids and the student has 1010"):
        sat.train(DATA | {"model": MODEL | {"vocab_size": 1010}})


class CenteredHead(BaseMixin):
    @non_conflict
    def final_forward(self, hidden_states, old_impl, **kw_args):
        return old_impl(hidden_states - hidden_states[:, :1], **kw_args)


def test_what_cannot_be_distilled_is_refused():
    save_teacher(name="short", max_sequence_length=9)
    save_teacher(BertModel, name="encoder")
    for name, mixin in {"centered": CenteredHead(), "smeared": Smear(leaks=True)}.items():
        teacher = AutoModel.from_pretrained("policy")[0]
        teacher.add_mixin(name, mixin)
        teacher.save_pretrained(name)
    for settings, message in [
        (DATA | {"teacher": None}, "needs a teacher"),
        (DATA | {"teacher": "short"}, "short, takes at most 9 tokens, but a sample may have 12"),
        (OWN | {"teacher": "short"}, "short, takes at most 9 tokens, but a sample may have 11"),
        (DATA | {"teacher": "encoder"}, "The teacher, encoder, must be a model that continues text"),
        (DATA | {"teacher": "centered"}, "centered, cannot give its logits a few positions at a time"),
        (DATA | {"teacher": "smeared", "packing": True}, "smeared, may let packed documents see each other"),
        (OWN | {"reward": "letters"}, "no setting 'reward'"),
        (OWN | {"lm_weight": 0.5}, "no setting 'lm_weight'"),
        (OWN | {"top_k": 5}, "whole vocabulary"),
    ]:
        with pytest.raises(ConfigError, match=message):
            sat.train(settings)
    with pytest.raises(ConfigError, match="task: distill takes no reward"):
        sat.train(OWN, reward=letters)


def test_a_teacher_that_looks_at_its_neighbours_gets_a_row_for_each_chat():
    teacher = AutoModel.from_pretrained("policy")[0]
    teacher.add_mixin("smear", Smear(leaks=True))
    torch.nn.init.ones_(teacher.mixins["smear"].gain)
    teacher.save_pretrained("smeared")
    sat.train(DATA | {"teacher": "smeared", "save": "run"})
    expected = plain_kl(at_labels(teacher, chats()), at_labels(AutoModel.from_pretrained("policy")[0], chats()))
    assert lines_of_run()[0]["kl"] == pytest.approx(expected.item(), rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("settings", [DATA, OWN], ids=["data", "own"])
def test_a_compiled_loss_makes_the_same_update(settings, monkeypatch):
    compile_ = torch.compile
    monkeypatch.setattr(torch, "compile", lambda function: compile_(function, backend="aot_eager"))
    close(sat.train(settings | SGD | {"compile": True}).state_dict(), sat.train(settings | SGD).state_dict())


def test_the_commands_know_both_kinds(capsys):
    for settings, shown in [(DATA, "TRAINED"), (OWN, "a prompt to sample a response to")]:
        assert main(["data", *(f"{key}={json.dumps(value)}" for key, value in settings.items())]) == 0
        assert shown in capsys.readouterr().out
    with pytest.raises(SystemExit):
        main(["train", "--help"])
    on_data, on_policy = capsys.readouterr().out.split("task=distill")[1:]
    assert "lm_weight=0.5" in on_data and "divergence=reverse" in on_policy
