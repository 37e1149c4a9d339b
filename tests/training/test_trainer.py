"""The trainer in one process, compared with plain training loops, and the files that a run leaves."""

import copy
import json
import math
import os
import signal
import subprocess
import sys
import threading
import time

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

import sat
from runs import BASE, DROPOUT, MODEL, Poison, figures, lines, optimizer_state, weights, write_ragged
from sat.data_utils import Stream, collate, language_samples
from sat.errors import CheckpointError, ConfigError, DataError, DestinationExistsError, TrainingError
from sat.model import BertModel, MixtralModel
from sat.mpu.groups import SINGLE_RANK
from sat.training import Task, TrainConfig
from sat.training.interrupts import shield_worker
from sat.training.optim import LossScale, Schedule, make_optimizer
from support import byte_tokenizer, close, edit_json, ids, same_weights, tiny, tiny_hf

GIVEN = {key: value for key, value in BASE.items() if key != "model"}


def batches(size, steps, source="generated:100", vocab_size=97, **options):
    stream = Stream([language_samples(source, seq_length=12, vocab_size=vocab_size, **options)], seed=1234)
    return [collate([stream[at] for at in range(step * size, (step + 1) * size)], 0) for step in range(steps)]


def exactly(a, b):
    assert figures(a) == figures(b)
    torch.testing.assert_close([weights(a), optimizer_state(a)], [weights(b), optimizer_state(b)], atol=0, rtol=0)


def test_a_run_follows_a_plain_transformers_loop(tmp_path):
    theirs = tiny_hf(resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)
    theirs.save_pretrained(tmp_path / "start")
    settings = {"gradient_accumulation_steps": 3, "lr_decay_style": "constant", "train_iters": 6}
    model = sat.train(BASE | settings | {"model": tmp_path / "start", "save": tmp_path / "run"})
    groups = [
        {"params": [p for p in theirs.parameters() if p.dim() == dim], "weight_decay": decay}
        for dim, decay in ((2, 0.1), (1, 0))
    ]
    optimizer = torch.optim.AdamW(groups, 1e-2, eps=1e-4)
    for batch, line in zip(batches(6, 6), lines(tmp_path / "run"), strict=True):
        loss = theirs(**batch).loss
        optimizer.zero_grad()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(theirs.parameters(), 0.5)
        optimizer.step()
        assert (line["loss"], line["grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=1e-5) and norm > 0.5
    close(model(ids())[0], theirs(ids()).logits, 1e-4)
    assert not model.training


def test_accumulation_weighs_each_token_alike_and_survives_a_batch_without_labels():
    class Fixed(sat.training.task.task_class("lm")):
        name = "fixed"

        def dataset(self, source, share, model):
            rows = [ids(1, length, seed=length)[0].numpy() for length in (11, 41, 5)]
            return [{"input_ids": row, "labels": row if len(row) > 5 else row * 0 - 100} for row in rows]

    settings = GIVEN | {"task": "fixed", "seq_length": 48, "train_iters": 1}
    models = [
        sat.train(settings | {"batch_size": size, "gradient_accumulation_steps": 3 // size}, tiny()) for size in (3, 1)
    ]
    close(models[0].state_dict(), models[1].state_dict(), 1e-5)
    unlabelled = tiny()
    sat.train(settings | {"batch_size": 1, "shuffle": False, "train_iters": 3}, unlabelled)
    assert all(parameter.isfinite().all() for parameter in unlabelled.parameters())


def test_validation_gives_the_loss_and_accuracy_of_all_tokens(tmp_path):
    data = write_ragged(tmp_path / "ragged.jsonl")
    settings = {"valid_data": data, "test_data": data, "packing": False, "eval_batch_size": 5, "save": tmp_path / "run"}
    model = sat.train(BASE | settings | {"model": DROPOUT, "train_data": data, "train_iters": 30, "eval_interval": 20})
    documents = [
        torch.tensor(json.loads(line)["input_ids"]) for line in (tmp_path / "ragged.jsonl").read_text().splitlines()
    ]
    logits, targets = (
        torch.cat([model(row[None])[0][0, :-1] for row in documents]),
        torch.cat([row[1:] for row in documents]),
    )
    loss, accuracy = F.cross_entropy(logits, targets).item(), (logits.argmax(-1) == targets).float().mean().item()
    last = lines(tmp_path / "run")[-1]
    assert [line["step"] for line in lines(tmp_path / "run") if "val_loss" in line] == [20, 30] and accuracy > 0
    found = [last[key] for key in ("val_loss", "test_loss", "val_perplexity", "val_accuracy")]
    assert found == pytest.approx([loss, loss, math.exp(loss), accuracy], rel=1e-5)


@pytest.mark.parametrize(
    "settings",
    [
        {"lr_decay_style": "cosine", "num_workers": 2, "split": "9,1"},
        {"optimizer": "lamb", "first_moment_dtype": "float16", "log_interval": 3},
        {"fp16": True, "initial_loss_scale": 2.0**19, "loss_scale_window": 2},
        {"bf16": True, "mixins": {"lora": {"class": "LoraMixin", "lora_dropout": 0.2}}, "train_only": "lora"},
    ],
    ids=str,
)
@pytest.mark.quick_cases(1)
def test_a_stopped_run_resumes_bit_for_bit(settings, tmp_path):
    config = BASE | {"model": DROPOUT, "train_iters": 10, "train_data": "generated:14"} | settings
    sat.train(config | {"save": tmp_path / "whole", "num_workers": 0})
    for stop in (5, None, None):
        sat.train(config | {"save": tmp_path / "resumed", "exit_interval": stop})
    exactly(tmp_path / "resumed", tmp_path / "whole")


def test_a_model_that_is_passed_in_resumes_too(tmp_path):
    whole = sat.train(GIVEN | {"save": tmp_path / "whole"}, tiny(hidden_dropout=0.1))
    sat.train(GIVEN | {"save": tmp_path / "run", "exit_interval": 2}, tiny(hidden_dropout=0.1))
    same_weights(sat.train(GIVEN | {"save": tmp_path / "run"}, tiny(hidden_dropout=0.1)), whole)
    with pytest.raises(ConfigError, match="another model"):
        sat.train(GIVEN | {"save": tmp_path / "run"}, tiny(num_layers=3))


def test_each_sample_comes_once_in_each_epoch_and_the_last_step_may_be_short():
    seen = []

    class Counting(Task):
        name = "counting"

        def dataset(self, source, share, model):
            return list(range(11))

        def collate(self, samples, count):
            return samples[:count]

        def weight(self, batch):
            return len(batch)

        def loss(self, model, batch):
            seen.extend(batch)
            return model.loss(ids()) * len(batch), {}

    sat.train(GIVEN | {"task": "counting", "train_iters": None, "epochs": 2, "gradient_accumulation_steps": 4}, tiny())
    assert sorted(seen[:11]) == sorted(seen[11:]) == list(range(11)) and seen[:11] != seen[11:]


def test_the_folder_keeps_the_last_checkpoints_a_plot_logs_and_tensorboards_figures(tmp_path):
    from PIL import Image
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    (tmp_path / "notes.txt").write_text("mine")
    config = BASE | {"save": tmp_path, "save_interval": 2, "keep_last": 2, "train_iters": 7, "tensorboard": True}
    sat.train(config | {"exit_interval": 5})
    (tmp_path / "latest").write_text("4")  # step 5 is logged again
    sat.train(config)
    assert sorted(path.name for path in tmp_path.iterdir() if path.name.isdigit()) == ["6", "7"]
    assert (tmp_path / "notes.txt").read_text() == "mine" and "Resuming from step 4" in (
        tmp_path / "logs/rank_0.log"
    ).read_text()
    board = EventAccumulator(str(tmp_path / "tensorboard"))
    board.Reload()
    expected = [(line["step"], pytest.approx(line["loss"])) for line in lines(tmp_path)]
    assert [(event.step, event.value) for event in board.Scalars("loss")] == expected and len(expected) == 7
    assert len(Image.open(tmp_path / "loss.png").getcolors(1 << 20)) > 20


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seed": 1}, "seed=1234, not 1"),
        ({"model": MODEL | {"num_layers": 2}}, "num_layers was 4, not 2"),
        ({"train_data": "generated:101"}, "other training data"),
        ({"seq_length": 10}, "other training data"),
        ({"freeze_layers": 1}, "would now be frozen"),
    ],
)
def test_another_run_is_not_taken_for_this_one(change, message, tmp_path):
    sat.train(BASE | {"save": tmp_path, "exit_interval": 1})
    before = (tmp_path / "metrics.jsonl").read_bytes()
    with pytest.raises(ConfigError, match=message):
        sat.train(BASE | {"save": tmp_path} | change)
    assert (tmp_path / "metrics.jsonl").read_bytes() == before


def test_a_folder_that_holds_a_model_or_a_live_run_is_left_alone(tmp_path):
    from sat.training.run_folder import claimed

    tiny().save_pretrained(tmp_path / "model")
    with pytest.raises(DestinationExistsError, match="is no run"):
        sat.train(BASE | {"save": tmp_path / "model"})
    with claimed(tmp_path / "run"), pytest.raises(DestinationExistsError, match="Another run"):
        sat.train(BASE | {"save": tmp_path / "run"})


def test_a_checkpoint_that_cannot_be_resumed_says_why(tmp_path):
    sat.train(BASE | {"save": tmp_path, "exit_interval": 1})
    (tmp_path / "1/mp_rank_00_optimizer_states.safetensors").unlink()
    with pytest.raises(CheckpointError, match="lacks mp_rank_00_optimizer_states"):
        sat.train(BASE | {"save": tmp_path})
    edit_json(tmp_path / "1/trainer.json", version=3)
    (tmp_path / "1/checksums.json").unlink()
    with pytest.raises(CheckpointError, match="Upgrade sat"):
        sat.train(BASE | {"save": tmp_path})


@pytest.mark.parametrize(
    ("settings", "trains"),
    [
        ({"freeze_layers": 1, "freeze": ["*embeddings", "gpt2-final"]}, ("transformer.layers.1.", "transformer.final")),
        ({"train_only": "transformer.layers.*.mlp", "freeze_layers": [-1]}, ("transformer.layers.0.mlp.",)),
    ],
)
def test_only_what_is_not_frozen_changes(settings, trains):
    before, after = tiny().state_dict(), sat.train(GIVEN | settings, tiny()).state_dict()
    assert [key for key in after if not torch.equal(after[key], before[key])] == [
        key for key in after if key.startswith(trains)
    ]


def test_a_half_precision_base_stays_so_under_an_fp32_lora(tmp_path):
    tiny().bfloat16().save_pretrained(tmp_path / "base")
    lora = {"mixins": {"lora": {"class": "LoraMixin"}}, "train_only": "lora", "bf16": True, "save": tmp_path / "run"}
    sat.train(BASE | lora | {"model": {"name": tmp_path / "base", "dtype": "auto"}})
    assert all(
        t.dtype == (torch.float32 if "matrix" in key else torch.bfloat16)
        for key, t in weights(tmp_path / "run").items()
    )


@pytest.mark.parametrize("fault", ["gradient", "loss"])
def test_a_step_that_is_not_finite_reaches_nothing(fault, tmp_path):
    class Spoilt(sat.training.task.task_class("lm")):
        name = "spoilt"

        def loss(self, model, batch):
            return super().loss(model, batch)[0] + math.inf, {}

    model = tiny()
    model.add_mixin("poison", Poison(batches(2, 1)[0]["input_ids"][0, 0].item() if fault == "gradient" else -1))
    before = copy.deepcopy(model)
    config = GIVEN | {"task": "lm" if fault == "gradient" else "spoilt", "save": tmp_path, "train_iters": 1}
    same_weights(sat.train(config, model), before)
    assert lines(tmp_path)[0]["skipped"] == 1 and not any(t.any() for t in optimizer_state(tmp_path)[0].values())
    if fault == "loss":
        with pytest.raises(TrainingError, match="3 steps in a row, up to step 4"):
            sat.train(config | {"train_iters": 9, "max_skipped_steps": 2}, model)


def test_the_dynamic_scale_falls_on_an_overflow_and_rises_after_its_window():
    config = TrainConfig(fp16=True, initial_loss_scale=64, loss_scale_factor=4, loss_scale_window=2)
    scale, values = LossScale.start(config), []
    for overflowed in (True, False, True, False, False, False, True, True, True):
        scale.update(config, overflowed)
        values.append(scale.value)
    assert values == [16, 16, 4, 4, 16, 16, 4, 1, 1]


def test_a_fixed_scale_changes_no_result_beyond_rounding(tmp_path):
    sat.train(BASE | {"save": tmp_path / "plain"})
    sat.train(BASE | {"save": tmp_path / "half", "fp16": True, "loss_scale": 128})
    for half, plain in zip(lines(tmp_path / "half"), lines(tmp_path / "plain"), strict=True):
        assert (half["loss_scale"], half["overflows"]) == (128, 0) and half["grad_norm"] != plain["grad_norm"]
        assert half["grad_norm"] == pytest.approx(plain["grad_norm"], rel=1e-2)


@pytest.mark.parametrize(
    ("settings", "rates"),
    [
        ({"lr_decay_style": "constant", "warmup_steps": 4}, [2, 4, 6, 8, 8, 8]),
        ({"lr_decay_style": "linear", "warmup": 1 / 3, "min_lr": 0}, [4, 8, 6, 4, 2, 0]),
        ({"lr_decay_style": "cosine", "warmup_epochs": 1.5, "lr_decay_ratio": 0.5}, [8 / 3, 16 / 3, 8, 7, 5, 4]),
        ({"lr_decay_style": "exponential", "lr_decay_iters": 4, "min_lr": 1}, [8, 4, 2, 1, 1, 1]),
    ],
)
def test_schedules(settings, rates):
    schedule = Schedule(TrainConfig(lr=8, **settings), 6, 2)
    assert [schedule.learning_rate(step) for step in range(1, 7)] == pytest.approx(rates)


@pytest.mark.parametrize("kind", ["lamb", "adamw", "adam"])
@pytest.mark.parametrize("corrects", [True, False])
def test_the_optimizers_do_their_arithmetic(kind, corrects):
    parameter, gradients = torch.nn.Parameter(torch.randn(5, 3)), torch.randn(4, 5, 3)
    config = TrainConfig(
        optimizer=kind, bias_correction=corrects, lr=0.1, weight_decay=0.3, adam_eps=1e-3, adam_beta2=0.9
    )
    optimizer, (w, m, v) = (
        make_optimizer({"weight": parameter}, config, (), SINGLE_RANK),
        (parameter.detach().double(), 0, 0),
    )
    for step, gradient in enumerate(gradients, 1):
        parameter.grad = gradient.clone()
        optimizer.step()
        g = gradient + 0.3 * w * (kind == "adam")
        m, v, fix = 0.9 * m + 0.1 * g, 0.9 * v + 0.1 * g * g, 1 - 0.9**step * corrects
        update = m / fix / ((v / fix).sqrt() + 1e-3) + 0.3 * w * (kind != "adam")
        w = w - 0.1 * update * (w.norm() / update.norm() if kind == "lamb" else 1)
    close(parameter.detach(), w.float())


def test_a_half_precision_first_moment_is_stored_so_and_trains_alike(tmp_path):
    model = sat.train(BASE | {"first_moment_dtype": "bfloat16", "save": tmp_path})
    types = {
        key.rpartition("/")[2]: t.dtype
        for key, t in load_file(tmp_path / "4/mp_rank_00_optimizer_states.safetensors").items()
    }
    assert types == {"step": torch.float32, "exp_avg": torch.bfloat16, "exp_avg_sq": torch.float32}
    close(model.state_dict(), sat.train(BASE).state_dict(), 1e-3)


def test_a_routers_balancing_loss_is_trained(tmp_path):
    model, (batch,) = tiny(MixtralModel, num_experts=3, balancing_loss_weight=0.5), batches(2, 1)
    expected = model.loss(**batch).item()
    assert expected > -model.log_probs(**batch).mean() + 0.9
    sat.train(GIVEN | {"save": tmp_path, "train_iters": 1}, model)
    assert lines(tmp_path)[0]["loss"] == pytest.approx(expected)


@pytest.mark.parametrize("family", ["encoder", "decoder"])
@pytest.mark.filterwarnings("ignore:The task head is new")
@pytest.mark.quick_cases(1)
def test_classify_adds_a_head_and_trains_it_beside_the_lora(family, tmp_path):
    base = tiny(BertModel, vocab_size=257) if family == "encoder" else tiny(vocab_size=257)
    base.tokenizer = byte_tokenizer()
    base.save_pretrained(tmp_path / "base")
    rows = [f"{'xyz'[i % 3] * (2 + i % 5)},{('cat', 'dog', 'eel')[i % 3]}\n" for i in range(60)]
    (tmp_path / "pets.csv").write_text("text,label\n" + "".join(rows))
    config = GIVEN | {
        "task": "classify",
        "model": tmp_path / "base",
        "train_data": tmp_path / "pets.csv",
        "split": "4,1",
    }
    config |= {
        "mixins": {"lora": {"class": "LoraMixin"}},
        "train_only": "lora",
        "batch_size": 8,
        "train_iters": 40,
        "lr": 0.03,
    }
    for stop in (20, None):
        sat.train(config | {"save": tmp_path / "run", "exit_interval": stop})
    assert lines(tmp_path / "run")[-1]["val_accuracy"] == 1
    model = sat.AutoModel.from_pretrained(tmp_path / "run")[0]
    output = model(**model.tokenizer(["zzz", "xx"]))
    assert (output[0] if family == "encoder" else output.heads["score"]).argmax(-1).tolist() == [2, 0]
    assert family == "decoder" or model.config.label_names == ("cat", "dog", "eel")


def test_a_bad_id_in_a_worker_arrives_as_one_plain_message(tmp_path):
    import numpy as np

    np.save(tmp_path / "tokens.npy", np.arange(90, 120))
    with pytest.raises(DataError, match=r"tokens\.npy") as caught:
        sat.train(GIVEN | {"train_data": tmp_path / "tokens.npy", "num_workers": 1}, tiny())
    assert "Traceback" not in str(caught.value)


class Numbers(Task):
    """Ten samples, whatever the source. The loss is that of one fixed batch."""

    def dataset(self, source, share, model):
        return list(range(10))

    def collate(self, samples, count):
        return samples[:count]

    def weight(self, batch):
        return len(batch)

    def loss(self, model, batch):
        return model.loss(ids()) * len(batch), {}


def test_a_config_object_trains_as_its_dict_does():
    clipped = {key: value for key, value in BASE.items() if key != "clip_grad"}
    clipped |= {"deepspeed_config": {"gradient_clipping": 0.5}}
    same_weights(sat.train(TrainConfig(**clipped)), sat.train(BASE))


def test_gradients_from_before_the_run_do_not_count():
    used = tiny()
    used.loss(ids()).backward()
    same_weights(sat.train(GIVEN, used), sat.train(GIVEN, tiny()))


def test_a_buffer_that_is_replaced_is_saved_as_it_stands(tmp_path):
    def counting():
        model = tiny()
        model.register_buffer("calls", torch.zeros(()))
        model.transformer.layers[0].register_forward_hook(lambda *_: setattr(model, "calls", model.calls + 1))
        return model

    sat.train(GIVEN | {"save": tmp_path, "exit_interval": 3}, counting())
    assert sat.train(GIVEN | {"save": tmp_path}, counting()).calls == 4


@pytest.mark.parametrize(("place", "saved"), [("collate", "2"), ("evaluate", "4")])
def test_an_error_between_steps_does_not_cost_the_weights(place, saved, tmp_path):
    class Failing(Numbers):
        name = "failing"

        def collate(self, samples, count):
            if place == "collate" and 4 in samples:
                raise DataError("bad")
            return samples

        def evaluate(self, model, batch):
            raise DataError("bad")

    with pytest.raises(DataError, match="bad"):
        sat.train(BASE | {"task": "failing", "shuffle": False, "test_data": "x", "save": tmp_path})
    assert (tmp_path / "latest").read_text() == saved


@pytest.mark.parametrize("failed", [2, 4])
def test_a_validation_that_failed_is_repeated_on_resuming_and_only_once(failed, tmp_path, monkeypatch):
    monkeypatch.setattr("sat.training.logging.Metrics.plot", lambda *_: None)
    broken, validated = [], []

    class Flaky(Numbers):
        name = "flaky"

        def reached(self, step):
            self.step = step

        def summarise(self, results):
            if self.step in broken:
                raise DataError("bad")
            validated.append(self.step)
            return super().summarise(results)

    config = GIVEN | {"task": "flaky", "valid_data": "x", "eval_interval": 2, "eval_iters": 1, "log_interval": 3}
    sat.train(config | {"save": tmp_path / "whole"}, tiny())
    broken.append(failed)
    with pytest.raises(DataError, match="bad"):
        sat.train(config | {"save": tmp_path / "run"}, tiny())
    broken.clear()
    for _ in range(2):
        sat.train(config | {"save": tmp_path / "run"}, tiny())
    assert validated == [2, 4, 2, 4]
    exactly(tmp_path / "run", tmp_path / "whole")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_workers_batches_are_pinned_for_a_gpu():
    pinned = []

    class Noting(sat.training.task.task_class("lm")):
        name = "noting"

        def tokens(self, batch):
            pinned.append(batch["input_ids"].is_pinned())
            return 0

    close(sat.train(BASE | {"task": "noting", "num_workers": 1}).state_dict(), sat.train(BASE).state_dict(), 1e-4)
    assert pinned == [True] * 4


def test_ctrl_c_in_the_last_step_saves_and_still_stops_the_program(tmp_path):
    class Interrupted(Numbers):
        name = "interrupted"

        def loss(self, model, batch):
            signal.raise_signal(signal.SIGINT)
            return super().loss(model, batch)

    model = tiny()
    with pytest.raises(KeyboardInterrupt):
        sat.train(GIVEN | {"task": "interrupted", "train_iters": 1, "save": tmp_path}, model)
    assert (tmp_path / "latest").read_text() == "1" and not model.training


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells who sent a signal")
def test_a_worker_outlives_a_sigterm_that_is_not_from_its_parent(monkeypatch):
    def after_a_librarys_thread(worker):
        threading.Thread(target=time.sleep, args=(60,), daemon=True).start()
        shield_worker(worker)

    monkeypatch.setattr("sat.training.batches.shield_worker", after_a_librarys_thread)

    class Signalled(Numbers):
        name = "signalled"

        def collate(self, samples, count):
            assert torch.utils.data.get_worker_info() is not None
            subprocess.run(["sh", "-c", f"kill -TERM {os.getpid()}"], check=True)
            return samples

    sat.train(BASE | {"task": "signalled", "num_workers": 1})


def test_a_finished_run_that_is_loaded_is_written_to_its_new_folder(tmp_path):
    sat.train(BASE | {"save": tmp_path / "a"})
    sat.train(BASE | {"save": tmp_path / "b", "load": tmp_path / "a"})
    close(weights(tmp_path / "b"), weights(tmp_path / "a"), 0)
    with pytest.raises(CheckpointError, match="one step of a run"):
        sat.train(BASE | {"load": tmp_path / "a/4"})


def test_a_model_exported_into_a_runs_folder_is_left_alone(tmp_path):
    sat.train(BASE | {"save": tmp_path, "exit_interval": 1})
    tiny_hf().save_pretrained(tmp_path)
    with pytest.raises(DestinationExistsError, match="Hugging Face"):
        sat.train(BASE | {"save": tmp_path})


def test_a_classifiers_head_trains_whatever_is_frozen_and_must_fit_the_classes(tmp_path):
    model = tiny(vocab_size=257)
    model.tokenizer = byte_tokenizer()
    (tmp_path / "pets.csv").write_text("text,label\nx,cat\ny,dog\n")
    config = GIVEN | {"task": "classify", "train_data": tmp_path / "pets.csv", "freeze": "*", "train_iters": 1}
    sat.train(config | {"label_names": ["cat", "dog", "eel"]}, model)
    assert all(p.requires_grad == name.startswith("mixins.score") for name, p in model.named_parameters())
    with pytest.raises(ConfigError, match="has 3 classes"):
        sat.train(config | {"label_names": ["cat", "dog"]}, model)
