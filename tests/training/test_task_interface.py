"""A task written on the documented names alone: extra models, several updates in a step, and its own metrics."""

import ast
import copy
import json
import re

import pytest
import torch
import torch.nn.functional as F

import sat
from runs import lines
from sat.errors import ConfigError
from sat.training import Task, TaskInputError
from support import ROOT, close, differ, ids, same_weights, tiny

ROWS = ids(8)
RUN = {"train_data": "rows", "shuffle": False, "batch_size": 2, "train_iters": 4, "tensorboard": False}
RUN |= {"lr": 1e-2, "lr_decay_style": "constant", "weight_decay": 0, "clip_grad": 0, "adam_eps": 1e-4}


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sat.training.logging.Metrics.plot", lambda *_: None)


class Rows(Task):
    def dataset(self, source, share, model):
        return ROWS

    def collate(self, samples, count):
        return {"ids": torch.stack(samples)[:count]}

    def weight(self, batch):
        return len(batch["ids"])

    def loss(self, model, batch):
        return model.loss(batch["ids"]) * len(batch["ids"]), {}


def test_a_teacher_a_second_student_and_two_updates_a_step_follow_a_plain_loop():
    teacher, first, second = tiny(), tiny(num_layers=1), tiny(num_layers=3)
    made = []

    class TwoStudents(Rows):
        name = "two-students"

        def add_models(self, model):
            made.append(copy.deepcopy(second))
            self.add_model("teacher", copy.deepcopy(teacher).requires_grad_(False), saved=False)
            self.add_model("second", made[-1])

        def prepare_batch(self, batch):
            own = self.extra_models["teacher"]
            return batch | {"target": self.run.infer(lambda _, tokens: own(tokens)[0], batch["ids"])}

        def updates(self, batches):
            return list(super().updates(batches)) * 2

        def loss(self, model, batch):
            students = (model, self.extra_models["second"])
            errors = [F.mse_loss(student(batch["ids"])[0], batch["target"]) for student in students]
            return sum(errors) * len(batch["ids"]), {}

    settings = RUN | {"task": "two-students", "save": "run"}
    sat.train(settings | {"exit_interval": 3}, copy.deepcopy(first))
    resumed = sat.train(settings, copy.deepcopy(first))

    optimizer = torch.optim.Adam([*first.parameters(), *second.parameters()], 1e-2, eps=1e-4)
    for rows in ROWS.split(2):
        for _ in range(2):
            optimizer.zero_grad()
            sum(F.mse_loss(student(rows)[0], teacher(rows)[0].detach()) for student in (first, second)).backward()
            optimizer.step()
    close([resumed.state_dict(), made[-1].state_dict()], [first.state_dict(), second.state_dict()], 1e-4)


def test_a_weight_that_is_a_tensor_logs_and_resumes_as_a_number_does(tmp_path):
    class Number(Rows):
        name = "weight-as-number"

    class Tensor(Rows):
        name = "weight-as-tensor"

        def weight(self, batch):
            return torch.tensor(len(batch["ids"]))

    start, losses = tiny(), []
    for task in (Number, Tensor):
        settings = RUN | {"task": task.name, "save": task.name, "valid_data": "rows"}
        sat.train(settings | {"exit_interval": 3}, copy.deepcopy(start))
        sat.train(settings, copy.deepcopy(start))
        last = json.loads((tmp_path / task.name / "metrics.jsonl").read_text().splitlines()[-1])
        losses.append((last["loss"], last["val_loss"]))
    assert losses[0] == pytest.approx(losses[1])


def test_a_resumed_run_refuses_another_teacher_unless_that_one_failed():
    start, teacher = tiny(), tiny().requires_grad_(False)
    state = {"fails": False}

    class Taught(Rows):
        name = "taught"

        def add_models(self, model):
            self.add_model("teacher", teacher, saved=False)

        def prepare_batch(self, batch):
            if state["fails"]:
                raise TaskInputError("The teacher is broken.", "teacher")
            return batch

    def train(**changes):
        return sat.train(RUN | {"task": "taught", "save": "run"} | changes, copy.deepcopy(start))

    train(exit_interval=1)
    norm = teacher.transformer.final_layernorm.weight
    original = norm.clone()
    norm += 1
    with pytest.raises(ConfigError, match="another teacher: it had other weights"):
        train()
    norm.copy_(original)
    state["fails"] = True
    with pytest.raises(TaskInputError):
        train()
    norm += 1
    state["fails"] = False
    same_weights(train(), train(save=None))


@pytest.mark.parametrize(
    ("name", "saved", "message"), [("teacher", False, "must not train"), ("transformer", True, "cannot be called")]
)
def test_an_extra_model_that_a_checkpoint_would_lose_is_refused(name, saved, message):
    class Careless(Rows):
        def add_models(self, model):
            self.add_model(name, tiny(), saved=saved)

    type("Named", (Careless,), {"name": "careless"})
    with pytest.raises(ConfigError, match=message):
        sat.train(RUN | {"task": "careless"}, tiny())


def test_each_metric_is_reduced_as_it_says_in_training_across_a_resume_and_in_validation(tmp_path):
    class Measured(Rows):
        name = "measured"
        reductions = {"most": "max", "least": "min", "total": "sum"}  # noqa: RUF012

        def loss(self, model, batch):
            first = batch["ids"][:, 0].float()
            metrics = {"mean": first.mean(), "most": first.max(), "least": first.min(), "total": first.sum()}
            return super().loss(model, batch)[0], metrics | {"ratio": (first.square().sum(), first.sum())}

    settings = RUN | {"task": "measured", "batch_size": 3, "train_iters": None, "valid_data": "rows", "save": "run"}
    model = tiny()
    for stop in (1, None):
        sat.train(settings | {"eval_interval": 9, "exit_interval": stop}, model)
    first = ROWS[:, 0].double()
    expected = {"mean": first.mean(), "most": first.max(), "least": first.min(), "total": first.sum()}
    expected["ratio"] = first.square().sum() / first.sum()
    [line] = lines(tmp_path / "run")
    for prefix in ("", "val_"):
        assert {key: line[prefix + key] for key in expected} == pytest.approx(
            {k: float(v) for k, v in expected.items()}
        )


def test_a_task_may_validate_in_its_own_way_and_keeps_off_the_users_files(tmp_path):
    class Own(Rows):
        name, output_files = "own", ("notes.txt",)

        def validate(self, part):
            return {"length": len(part)}

    model = tiny()
    assert differ(sat.train(RUN | {"task": "own", "save": "run"}, copy.deepcopy(model))(ROWS)[0], model(ROWS)[0])
    assert (lines(tmp_path / "run")[-1]["val_length"], lines(tmp_path / "run")[-1]["test_length"]) == (5, 4)
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(FileExistsError, match=r"holds notes\.txt"):
        sat.train(RUN | {"task": "own", "save": tmp_path}, model)


def test_rlhf_takes_only_documented_names_from_the_trainer():
    page = (ROOT / "docs/training.md").read_text("utf-8")
    for path in (ROOT / "sat/rlhf").glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("sat.training"):
                assert node.module == "sat.training", path
                for name in (alias.name for alias in node.names):
                    assert name in sat.training.__all__ and re.search(rf"\b{name}\b", page), (path, name)


@pytest.mark.parametrize("spoilt", [False, True])
def test_metrics_do_not_depend_on_the_micro_batch_even_if_one_is_the_summed_loss(tmp_path, spoilt):
    class Summing(Rows):
        name = "summing"
        reductions = {"rows": "sum"}  # noqa: RUF012

        def weight(self, batch):  # the first row has no label
            return int((batch["ids"] != ROWS[0]).any(1).sum())

        def loss(self, model, batch):
            rows = batch["ids"]
            total = -(model.log_probs(rows).mean(1) * (rows != ROWS[0]).any(1)).sum()
            if spoilt and model.training and (rows == ROWS[5]).all(1).any():
                total = total * torch.inf
            return total, {"loss": total, "again": total.detach(), "number": total.item(), "rows": len(rows)}

    start, found = tiny(), []
    for size in (1, 4):
        settings = {"task": "summing", "valid_data": "rows", "train_iters": 2, "eval_interval": 2, "save": f"by{size}"}
        sat.train(RUN | settings | {"batch_size": size, "gradient_accumulation_steps": 4 // size}, copy.deepcopy(start))
        [line] = lines(tmp_path / f"by{size}")
        found.append({key: value for key, value in line.items() if "second" not in key and value is not None})
        for prefix in ("", "val_"):
            assert [line[prefix + "again"], line[prefix + "number"]] == pytest.approx([line[prefix + "loss"]] * 2)
        assert (line["rows"], line["val_rows"]) == (4 if spoilt else 8, 8)
    assert found[0] == pytest.approx(found[1], rel=1e-4)
    if spoilt:
        assert found[0]["loss"] == pytest.approx(start.loss(ROWS[1:4]).item())
