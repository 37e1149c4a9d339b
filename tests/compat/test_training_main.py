"""Scripts written for SwissArmyTransformer's `training_main`."""

import json
from pathlib import Path

import pytest
import torch

from runs import figures, lines, weights
from sat import AutoModel, get_args
from sat.checkpoint import checksums
from sat.errors import ConfigError, TrainingError
from sat.model import GPT2Model
from sat.model.mixins import LoraMixin
from sat.mpu.groups import own_device_index
from sat.training import save_checkpoint
from sat.training.deepspeed_training import training_main
from sat_style_training import create_dataset, forward_step, main
from support import close, tiny

FLAGS = (
    "--num-layers 1 --hidden-size 16 --num-attention-heads 2 --vocab-size 20 --train-data 40 --split 1 --num-workers 0"
)


def parsed(more):
    args = get_args(f"{FLAGS} --log-interval 1 {more}".split())
    args.sample_length = 6
    return args


def test_the_example_learns_and_its_folder_opens(tmp_path):
    model, args = main(["--save", str(tmp_path), "--experiment-name", "count"])
    (folder,) = tmp_path.iterdir()
    assert folder.name.startswith("count-") and args.save == str(folder) and args.iteration == 150
    assert lines(folder)[-1]["val_accuracy"] > 0.95
    for counter in (model, model.module, AutoModel.from_pretrained(folder)[0]):
        assert counter.generate(torch.tensor([4, 7]), max_new_tokens=3).tolist() == [4, 7, 10, 13, 16]


def test_get_args_has_sats_defaults_and_none_of_our_further_names():
    args = get_args([])
    assert (args.mode, args.batch_size, args.warmup, args.split, args.save_interval, args.top_k) == (
        "pretrain",
        4,
        0.01,
        "1000,1,1",
        5000,
        0,
    )
    assert (args.rank, args.world_size, args.local_rank, args.deepspeed, args.train_data) == (0, 1, 0, False, None)
    assert not {"task", "model", "optimizer", "mixins"} & set(vars(args))


@pytest.mark.parametrize(
    ("variables", "current", "count", "index"),
    [
        ({"RANK": "6", "LOCAL_RANK": "2"}, 0, 4, 2),
        ({"RANK": "6", "LOCAL_RANK": "2"}, 3, 4, 3),  # the program has called set_device
        ({"RANK": "6", "LOCAL_RANK": "2"}, 0, 1, 0),  # the launcher shows each rank one device
        ({"RANK": "5"}, 0, 4, 1),
    ],
)
def test_each_rank_takes_its_own_device(variables, current, count, index, monkeypatch):
    # An earlier ZeRO run in this process leaves both behind.
    monkeypatch.delenv("LOCAL_RANK", raising=False)
    monkeypatch.setattr("torch.distributed.is_initialized", lambda: False)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert own_device_index(current, count) == index


@pytest.mark.parametrize("iterable", [False, True])
def test_pretraining_resumes_from_load_in_its_own_folder(iterable, tmp_path):
    class Rows(torch.utils.data.IterableDataset):
        def __init__(self, path, args):
            self.rows = create_dataset(path, args)[:12]

        def __iter__(self):
            return (self.rows[index] for index in torch.randperm(12))

    def run(more):
        args = parsed(f"--train-iters 6 --gradient-accumulation-steps 2 {more}")
        training_main(args, GPT2Model, forward_step, Rows if iterable else create_dataset)
        return Path(args.save)

    whole, half = run(f"--save {tmp_path}"), run(f"--save {tmp_path} --exit-interval 3")
    assert whole != half == run(f"--save {tmp_path} --load {half}")
    assert figures(half) == figures(whole)
    close(weights(half), weights(whole), 0)


def test_fine_tuning_calls_the_scripts_functions_in_sats_order(tmp_path):
    calls = []

    class Tuned(GPT2Model):
        def __init__(self, args):
            super().__init__(args)
            calls.append("model")

        def disable_untrainable_params(self):
            calls.append("disable")
            self.train_only("lora")

    def add_lora(args, model):
        calls.append("init")
        model.add_mixin("lora", LoraMixin(1, 2), reinit=True)

    def step(data_iterator, model, args, timers):
        calls.append(args.iteration)
        return forward_step(data_iterator, model, args, timers)[0], {
            "odd": torch.tensor(7.0 if args.iteration % 2 else -100)
        }

    args = parsed(f"--mode finetune --load {tmp_path}/base --save {tmp_path}/base --train-iters 2")
    base = tiny(num_layers=1, hidden_size=16, num_attention_heads=2, vocab_size=20, max_sequence_length=512)
    save_checkpoint(70, base, None, None, args)
    args.save = str(tmp_path / "tuned")
    model = training_main(
        args, Tuned, step, lambda *given: calls.append("data") or create_dataset(*given), init_function=add_lora
    )
    assert calls == ["data", "model", "init", "disable", 0, 1] and [
        line.get("odd") for line in lines(Path(args.save))
    ] == [None, 7]
    assert torch.equal(model.transformer.word_embeddings.weight, base.transformer.word_embeddings.weight)


def test_a_deepspeed_json_beats_the_flags(tmp_path):
    (tmp_path / "ds.json").write_text(
        json.dumps({"train_micro_batch_size_per_gpu": 3, "optimizer": {"type": "Adam", "params": {"lr": 0.5}}})
    )
    args = parsed(f"--deepspeed --deepspeed_config {tmp_path}/ds.json --batch-size 9 --train-iters 1 --save {tmp_path}")
    training_main(args, GPT2Model, forward_step, create_dataset)
    assert args.batch_size == 3 and [(line["samples"], line["lr"]) for line in lines(Path(args.save))] == [(3, 0.5)]


def test_a_step_that_takes_two_batches_is_told_what_to_do():
    with pytest.raises(TrainingError, match="gradient_accumulation_steps"):
        training_main(parsed(""), GPT2Model, lambda data, *_: [next(data), next(data)], create_dataset)


def test_a_run_resumes_with_the_mixins_that_init_function_adds(tmp_path):
    def add_lora(args, model):
        model.add_mixin("lora", LoraMixin(1, 2), reinit=True)
        model.train_only("lora")

    def run(more):
        args = parsed(f"--train-iters 4 --save {tmp_path} {more}")
        training_main(args, GPT2Model, forward_step, create_dataset, init_function=add_lora)
        return args

    whole, half = run(""), run("--exit-interval 2")
    assert half.iteration == 2 and run(f"--load {half.save}").iteration == 4
    close(weights(half.save), weights(whole.save), 0)


def test_resuming_verifies_each_step_once_and_goes_back_past_a_damaged_one(tmp_path, monkeypatch):
    flags, verified, faults = f"--train-iters 2 --save-interval 1 --save {tmp_path}", [], checksums.faults
    training_main(args := parsed(flags), GPT2Model, forward_step, create_dataset)
    whole = {name: tensor.clone() for name, tensor in weights(args.save).items()}
    Path(args.save, "2/mp_rank_00_model_states.safetensors").write_bytes(b"damaged")
    monkeypatch.setattr(checksums, "faults", lambda place: verified.append(place.name) or faults(place))
    training_main(parsed(f"{flags} --load {args.save}"), GPT2Model, forward_step, create_dataset)
    assert verified == ["2", "1"]
    close(weights(args.save), whole, 0)


def test_a_checkpoint_past_the_last_iteration_is_not_taken_for_a_finished_run(tmp_path):
    args = parsed(f"--save {tmp_path}")
    save_checkpoint(70, GPT2Model(args), None, None, args)
    with pytest.raises(ConfigError, match="--mode finetune"):
        training_main(parsed(f"--load {tmp_path} --train-iters 5"), GPT2Model, forward_step, create_dataset)


def test_a_whole_evaluation_keeps_the_order_of_the_data():
    seen = []
    args = parsed("--train-iters 1 --test-data 9")
    training_main(
        args,
        GPT2Model,
        forward_step,
        create_dataset,
        lambda metrics: seen.append(metrics["tokens"]) or {},
        forward_step_eval=lambda data, *_: (0, next(data)),
    )
    assert torch.equal(seen[0], torch.stack([row["tokens"] for row in create_dataset("9", args)]))


def test_the_model_may_be_an_earlier_result():
    first = training_main(parsed("--train-iters 1"), GPT2Model, forward_step, create_dataset)
    assert training_main(parsed("--train-iters 1"), first, forward_step, create_dataset).module is first.module
