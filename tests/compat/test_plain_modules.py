"""`training_main` and `save_checkpoint` on a module that is no BaseModel, and flags as such scripts combine them."""

import argparse
import copy
import json
from pathlib import Path

import pytest
import torch
from torch import nn

from runs import figures, lines
from sat import AutoModel, arguments, get_args, training_main
from sat.checkpoint import checksums
from sat.compat.wrapped import Wrapped
from sat.errors import ConfigError, SatError
from sat.model import GPT2Model
from sat.training import load_checkpoint, save_checkpoint
from sat_style_training import create_dataset, forward_step
from support import close, same_weights, tiny

FLAGS = "--num-layers 1 --hidden-size 16 --num-attention-heads 2 --vocab-size 20 --train-data 40 --split 1 "
FLAGS += "--num-workers 0 --log-interval 1 --lr 1e-2"


def parsed(more=""):
    args = get_args(f"{FLAGS} {more}".split())
    args.sample_length = 6
    return args


class Engine(nn.Module):
    """As CogVideo's: no forward, a transformer deep inside and a frozen part. Its names are those of BaseModel too."""

    def __init__(self, args):
        super().__init__()
        self.transformer = nn.ModuleDict({"network": GPT2Model(args)})
        self.module, self.mixins = nn.BatchNorm1d(20), nn.Linear(20, 20)
        self.scale = nn.Parameter(torch.ones(()))
        self.register_buffer("steps", torch.zeros((), dtype=torch.long))
        self.config = "its own"

    def disable_untrainable_params(self):
        self.mixins.requires_grad_(False)

    def shared_step(self, tokens):
        self.steps += self.training
        logits = self.transformer["network"](tokens[:, :-1])[0].flatten(0, 1)
        return nn.functional.cross_entropy(self.mixins(self.module(logits)) * self.scale, tokens[:, 1:].flatten())


def engine_step(data_iterator, model, args, timers):
    assert model.config == "its own" and isinstance(model.module, Engine)
    return model.shared_step(next(data_iterator)["tokens"]), {}


def loaded(folder):
    engine = Engine(parsed("--seed 5"))
    load_checkpoint(engine, argparse.Namespace(load=str(folder)))
    return engine


def test_a_plain_module_trains_as_the_model_inside_it_does():
    class Holder(nn.Module):
        def __init__(self, model):
            super().__init__()
            self.model = model

        def forward(self, *inputs):
            return self.model(*inputs)

    alone = GPT2Model(parsed())
    holder = Holder(copy.deepcopy(alone))
    training_main(parsed("--train-iters 3"), alone, forward_step, create_dataset)
    result = training_main(parsed("--train-iters 3"), holder, forward_step, create_dataset)
    assert result.module is holder and not holder.training
    close(holder.model.state_dict(), alone.state_dict(), 0)
    assert training_main(parsed("--train-iters 1"), result, forward_step, create_dataset).module is holder


def test_it_saves_under_its_own_keys_and_resumes_exactly(tmp_path):
    def run(more):
        args = parsed(f"--train-iters 4 --save {tmp_path} {more}")
        return training_main(args, Engine, engine_step, create_dataset).module, Path(args.save)

    (trained, whole), (_, half) = run(""), run("--exit-interval 2")
    assert run(f"--load {half}")[1] == half and figures(half) == figures(whole)
    for folder in (whole, half):
        close(loaded(folder).state_dict(), trained.state_dict(), 0)
    start = Engine(parsed())
    assert trained.steps == 4 and trained.scale != 1 and torch.equal(trained.mixins.weight, start.mixins.weight)
    assert json.loads((whole / "model_config.json").read_text())["module_class"] == "Engine"
    with pytest.raises(SatError):  # only the script can build it
        AutoModel.from_pretrained(whole)


def test_it_does_not_resume_with_another_model_inside(tmp_path):
    args = parsed(f"--train-iters 2 --save {tmp_path} --exit-interval 1")
    training_main(args, Engine, engine_step, create_dataset)
    other = parsed(f"--train-iters 2 --save {tmp_path} --load {args.save} --num-attention-heads 4")
    with pytest.raises(ConfigError, match=r"num_attention_heads in transformer\.network was 2, not 4"):
        training_main(other, Engine, engine_step, create_dataset)


def test_a_module_with_no_transformer_at_all():
    def step(data_iterator, model, args, timers):
        return (model(next(data_iterator)["tokens"].float()) - 1).square().mean(), {}

    linear = nn.Linear(6, 1)
    before = linear.weight.clone()
    training_main(parsed("--train-iters 2"), linear, step, create_dataset)
    assert not torch.equal(linear.weight, before)
    with pytest.raises(ConfigError, match="not a dict"):
        training_main(parsed(), lambda args: {}, step, create_dataset)


def test_save_checkpoint_takes_a_plain_module(tmp_path):
    args = parsed(f"--save {tmp_path}")
    engine, random_state = Engine(args), torch.get_rng_state()
    save_checkpoint(7, engine, None, None, args)
    assert torch.equal(random_state, torch.get_rng_state())
    stored = torch.load(tmp_path / "7/mp_rank_00_model_states.pt", weights_only=True)["module"]
    close(dict(sorted(stored.items())), dict(sorted(engine.state_dict().items())), 0)
    close(loaded(tmp_path).state_dict(), engine.state_dict(), 0)


def test_save_checkpoint_keeps_the_optimizer_and_the_scheduler(tmp_path):
    def begin():
        model = GPT2Model(parsed("--hidden-dropout 0 --attention-dropout 0"))
        optimizer = torch.optim.AdamW(model.parameters(), 0.1)
        return model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 2)

    def step(model, optimizer, scheduler):
        optimizer.zero_grad()
        model.loss(torch.arange(8)[None]).backward()
        optimizer.step()
        scheduler.step()

    first, second, args = begin(), begin(), parsed(f"--save {tmp_path} --load {tmp_path}")
    step(*first)
    save_checkpoint(1, *first, args)
    load_checkpoint(second[0], args)
    state = torch.load(tmp_path / "1/optimizer_rank_00.pt", weights_only=True)
    second[1].load_state_dict(state["optimizer"])
    second[2].load_state_dict(state["lr_scheduler"])
    for parts in (first, second, first, second):
        step(*parts)
    close(second[0].state_dict(), first[0].state_dict(), 0)
    assert not checksums.faults(tmp_path / "1")
    with pytest.raises(ConfigError, match="optimizer has no state_dict"):
        save_checkpoint(2, first[0], object(), None, args)
    assert not (tmp_path / "2").exists()


class TestFlags:
    def defaults(self, add):
        return vars(add(argparse.ArgumentParser()).parse_args([]))

    def test_a_script_may_add_what_the_groups_leave_out(self):
        parser = argparse.ArgumentParser()
        for add in (arguments.add_training_args, arguments.add_evaluation_args, arguments.add_data_args):
            add(parser)
        for flag in ("--device", "--deepspeed", "--deepspeed_config", "--tokenizer-type", "--model-parallel-size"):
            parser.add_argument(flag)
        parser.add_argument("--local-rank", dest="own")
        flags = "--epochs 2 --train-data a b --train-data-weights 3 1 --valid-data --test-data"
        args = parser.parse_args(flags.split())
        assert repr((args.epochs, args.train_data_weights, args.valid_data, args.test_data)) == "(2, [3, 1], [], [])"
        assert (args.local_rank, args.checkpoint_activations) == (None, False)

    def test_each_group_has_sats_flags_and_defaults(self):
        assert not [name for name in self.defaults(arguments.add_model_config_args) if "checkpoint" in name]
        assert self.defaults(arguments.add_tokenization_args) == {"tokenizer_type": "fake"}
        expected = {
            arguments.add_training_args: {"checkpoint_num_layers": 1, "checkpoint_skip_layers": 0, "profiling": -1}
            | {"summary_dir": "", "wandb_project_name": "default_project"},
            arguments.add_data_args: {"iterable_dataset": False, "iterable_dataset_eval": "", "block_size": 10000}
            | {"batch_from_same_dataset": False},
            arguments.add_text_generate_args: {"with_id": False, "device": -1},
        }
        for add, flags in expected.items():
            assert {name: self.defaults(add)[name] for name in flags} == flags

    def test_get_args_has_them_all(self):
        args = parsed("--iterable-dataset --checkpoint-activations --local-rank 0 --deepspeed --with-id --device -1")
        assert args.iterable_dataset is args.iterable_dataset_eval is GPT2Model(args).config.checkpoint_activations
        assert args.iterable_dataset is True and args.tokenizer_type == "fake"
        args = parsed("--iterable-dataset custom --iterable-dataset-eval False")
        assert (args.iterable_dataset, args.iterable_dataset_eval) == ("custom", False)

    @pytest.mark.parametrize("flags", ["--iterable-dataset custom", "--batch-from-same-dataset --train-data 8 9"])
    def test_a_flag_that_would_change_the_batches_is_not_ignored(self, flags):
        with pytest.raises(ConfigError, match=flags.split()[0]):
            training_main(parsed(flags), GPT2Model, forward_step, create_dataset)

    def test_resume_dataloader_passes_over_what_a_checkpoints_iterations_have_seen(self, tmp_path):
        def batches(more):
            seen = []

            def step(data_iterator, model, args, timers):
                seen.append(next(data_iterator)["tokens"].tolist())
                return model.loss(torch.tensor(seen[-1])), {}

            args = parsed(f"--train-iters 6 {more}")
            training_main(args, GPT2Model, step, create_dataset)
            return seen, args.save

        args = parsed(f"--save {tmp_path}/old")
        save_checkpoint(2, GPT2Model(args), None, None, args)
        first, run = batches(f"--load {tmp_path}/old --resume-dataloader --save {tmp_path}/new --exit-interval 4")
        rest, _ = batches(f"--load {run} --save {tmp_path}/new")
        assert first + rest == batches("")[0][2:] and lines(Path(run))[-1]["step"] == 6


def test_save_checkpoint_finds_the_model_inside_every_wrapper(tmp_path):
    model = tiny()
    wrapped = torch.compile(Wrapped(nn.DataParallel(model)), backend="eager")
    save_checkpoint(1, wrapped, None, None, argparse.Namespace(save=str(tmp_path)))
    same_weights(AutoModel.from_pretrained(tmp_path)[0], model)
