"""A run stores the weights that do not train once, and a checkpoint remembers which they were."""

import shutil

import pytest
import torch

import sat
from runs import BASE, weights
from sat import AutoModel, BaseMixin, non_conflict
from sat.checkpoint.folders import verify
from sat.errors import CheckpointError
from sat.model import convert_checkpoint
from sat.model.mixins import LoraMixin
from support import close, tiny

LORA = BASE | {"mixins": {"lora": {"class": "LoraMixin", "r": 1}}, "train_only": "lora", "save_interval": 1}


def weights_size(folder):
    return sum(path.stat().st_size for path in folder.rglob("*.safetensors"))


def trainable(model):
    return {name for name, parameter in model.named_parameters() if parameter.requires_grad}


@pytest.mark.parametrize("more", [{}, {"int8": {"class": "QuantizeMixin"}}], ids=["floats", "quantised"])
@pytest.mark.quick_cases(1)
def test_five_steps_hold_the_base_once_and_each_opens(tmp_path, more):
    config, run = LORA | {"train_iters": 5, "mixins": LORA["mixins"] | more}, tmp_path / "run"
    config["model"] = config["model"] | {"vocab_size": 20003}
    for step in range(1, 6):  # each start resumes, and so has only the files to tell it what is stored
        model = sat.train(config | {"save": run, "exit_interval": 1})
        model.save_pretrained(tmp_path / str(step))
    assert weights_size(run) < 1.25 * weights_size(tmp_path / "5")
    moved = run.rename(tmp_path / "moved")
    for step in "12345":
        close(weights(moved / step), weights(tmp_path / step), 0)
        assert verify(moved, step) == moved / step
    convert_checkpoint(moved / "2", tmp_path / "alone", model_parallel_size=2)
    shutil.rmtree(moved / "frozen")
    close(weights(tmp_path / "alone"), weights(tmp_path / "2"), 0)
    with pytest.raises(CheckpointError, match="Copy the run's folder frozen too"):
        AutoModel.from_pretrained(moved)


class MovingAverage(BaseMixin):
    def __init__(self):
        super().__init__()
        self.average = torch.nn.Parameter(torch.zeros(32), requires_grad=False)

    @non_conflict
    def mlp_forward(self, hidden_states, old_impl, **kw_args):
        if self.training:
            self.average.data.lerp_(hidden_states.detach().mean((0, 1)), 0.1)
        return old_impl(hidden_states + self.average.clone(), **kw_args)


def test_a_frozen_weight_that_changes_is_stored_again_and_old_files_go(tmp_path):
    config = LORA | {"mixins": LORA["mixins"] | {"mean": {"class": "MovingAverage"}}, "train_iters": 5}
    model = sat.train(config | {"save": tmp_path, "keep_last": 2})
    close(weights(tmp_path), model.state_dict(), 0)
    assert not torch.equal(weights(tmp_path / "4")["mixins.mean.average"], model.get_mixin("mean").average)
    assert len(list((tmp_path / "frozen").iterdir())) == 3  # those of the two steps, and of the one just pruned


def test_a_damaged_frozen_file_is_named_and_a_live_run_mends_it(tmp_path):
    class Harmful(sat.training.tasks.language.LanguageTask):
        name = "harmful"

        def reached(self, step):
            if step == 2:
                (path,) = (tmp_path / "frozen").iterdir()
                path.write_bytes(path.read_bytes()[:-1] + b"x")
                with pytest.raises(CheckpointError, match=f"{path.name} is damaged"):
                    AutoModel.from_pretrained(tmp_path)

    model = sat.train(LORA | {"task": "harmful", "save": tmp_path})
    close(weights(tmp_path), model.state_dict(), 0)
    assert verify(tmp_path, 1) == tmp_path / "1"


@pytest.mark.parametrize("format", ["safetensors", "pt"])
@pytest.mark.filterwarnings("ignore:.*SwissArmyTransformer")
def test_a_checkpoint_remembers_what_was_frozen_until_the_adapter_is_gone(tmp_path, format):
    model, everything = tiny(tie_word_embeddings=True), trainable(tiny(tie_word_embeddings=True))
    model.add_mixin("lora", LoraMixin())
    model.train_only("lora").save_pretrained(tmp_path / "tuned")
    convert_checkpoint(tmp_path / "tuned", tmp_path / "split", model_parallel_size=2, format=format)
    loaded = AutoModel.from_pretrained(tmp_path / "split")[0]
    assert trainable(loaded) == trainable(model) != set()
    loaded.get_mixin("lora").merge_lora()
    loaded.save_pretrained(tmp_path / "merged")
    assert trainable(AutoModel.from_pretrained(tmp_path / "merged")[0]) == everything
    assert trainable(AutoModel.from_pretrained(tmp_path / "tuned", mixins={"lora": None})[0]) == everything
