"""Reading configs in the forms that people write, and refusing wrong ones before any work."""

import json
import re
import subprocess
import sys

import pytest

import sat
from runs import BASE, MODEL
from sat.cli import main
from sat.errors import ConfigError, SatError, SatWarning
from sat.model import MixtralModel, T5Model
from sat.training import TrainConfig
from sat.training.config_files import read_config
from sat.training.engines.stages import layer_spans
from sat.training.task import BUILT_IN_TASKS
from support import ROOT, python, tiny

TEXT = "model: gpt2\nlr: 1e-4\ntrain-iters: 1e4\nsave: 2024-05-01\nsplit: 98,2\ntrain_data: [a.txt, 'b*.txt']\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_yaml_reads_as_it_is_meant(encoding, tmp_path):
    (tmp_path / "run.yaml").write_bytes(TEXT.replace("\n", "\r\n\r\n").encode(encoding))
    config = read_config(
        tmp_path / "run.yaml", ["model.hidden_dropout=0", "--weight-decay=5E-2", "mixins.lora.r=4", "bf16=true"]
    )
    assert (config.lr, config.train_iters, config.save, config.weight_decay, config.bf16) == (
        1e-4,
        10000,
        "2024-05-01",
        0.05,
        True,
    )
    assert (config.split, config.train_data) == ((0.98, 0.02, 0), ("a.txt", "b*.txt"))
    assert (config.model, config.mixins) == ({"name": "gpt2", "hidden_dropout": 0}, {"lora": {"r": 4}})


def test_numbers_are_decimal_and_json_is_read_as_json(tmp_path):
    (tmp_path / "run.yaml").write_text("seed: 010\ntrain_iters: 10_000\nsave: 12:30\n")
    config = read_config(tmp_path / "run.yaml")
    assert (config.seed, config.train_iters, config.save) == (10, 10_000, "12:30")
    (tmp_path / "run.json").write_text(json.dumps({"save": "runs \U0001f600", "lr": 1e-5}, indent="\t"))
    config = read_config(tmp_path / "run.json")
    assert (config.save, config.lr) == ("runs \U0001f600", 1e-5)


@pytest.mark.parametrize("text", ["runs #2", "*.txt", "%a", "[v2] runs", "a: b", "007", "1e3", "no", r"C:\new", "&b"])
def test_a_path_on_the_command_line_is_taken_as_typed(text):
    config = read_config({"load": "old"}, [f"save={text}", f"train_data={text}", "load=null"])
    assert (config.save, config.train_data, config.load) == (text, (text,), None)


def test_the_help_lists_every_setting_of_every_task_without_importing_torch():
    result = python("-c", "import sys; sys.modules['torch'] = None; from sat.cli import main; main(['train', '-h'])")
    assert result.returncode == 0, result.stderr
    common, *sections = result.stdout.partition("settings of every task")[2].split("\ntask=")
    assert {section.split()[0] for section in sections} == BUILT_IN_TASKS.keys()
    for section in sections:
        task, *choices = section.partition(" adds")[0].split()  # such as "distill on_policy=true"
        # A default, typed back as it is shown, must read as that default.
        shown = dict(re.findall(r"(?m)^  (\w+)=(\S+) +\S", common + section)) | {"task": task}
        shown |= dict(choice.split("=") for choice in choices)
        cls = type(read_config({"task": task}, choices))
        assert list(shown.keys() ^ cls.field_names()) == []
        assert read_config({}, [f"{key}={text}" for key, text in shown.items()]) == cls(task=task)


def test_an_override_changes_only_what_it_says(capsys):
    assert read_config({"epochs": 3, "lr": 1e-5}, ["train_iters=null", "base_lr=null"]) == read_config(
        {"epochs": 3, "lr": 1e-5}
    )
    config = read_config({}, ["model.name=007", "model.revision=0123456", "model.num_layers=02"])
    assert config.model == {"name": "007", "revision": "0123456", "num_layers": 2}
    with pytest.raises(ConfigError, match="'save=' has no value"):
        read_config({"save": "runs"}, ["save="])
    main(["train", "model=null", "save=null"])
    assert "nothing of this run will be kept" in capsys.readouterr().out


@pytest.mark.parametrize("path", sorted((ROOT / "examples/configs").glob("*.yaml")), ids=lambda path: path.name)
@pytest.mark.quick_cases(1)
def test_the_example_configs_train(path, tmp_path, monkeypatch):
    import image_chats
    from runs import lines, write_photos
    from sat.model import BertModel
    from support import byte_tokenizer, python

    monkeypatch.chdir(ROOT)
    base = (
        tiny(BertModel, task_head="sequence_classification", vocab_size=257, max_sequence_length=128)
        if "sst2" in path.name
        else tiny(vocab_size=257, max_sequence_length=256)
    )
    base.tokenizer = byte_tokenizer()
    if "chat" in path.name:
        base.tokenizer.chat_template = "{% for m in messages %}{{ m.content }}<|endoftext|>{% endfor %}"
    base.save_pretrained(tmp_path / "base")
    small = [f"tokenizer={tmp_path}/base"] if "shakespeare" in path.name else [f"model.name={tmp_path}/base"]
    if "photo" in path.name:
        chats = tmp_path / "data/chats.jsonl"
        assert python("examples/caption_photos.py", write_photos(tmp_path / "photos"), chats).returncode == 0
        small = [f"model.name={image_chats.saved('idefics3', tmp_path)}", f"train_data={chats}", f"valid_data={chats}"]
    if "distill" in path.name:
        small = [f"tokenizer={tmp_path}/base", f"teacher={tmp_path}/base"]
    if "70b" in path.name:
        sizes = {"num_layers": 1, "hidden_size": 256, "inner_hidden_size": 32, "vocab_size": 300}
        small = [*(f"model.{name}={size}" for name, size in sizes.items()), "seq_length=16"]
    if "ppo" in path.name:
        small += ["reward=letters", "num_rollouts=4"]
    if "mae" in path.name:
        sizes = "num_layers: 1, hidden_size: 16, num_attention_heads: 2, image_size: 16, patch_size: 4"
        kind = "ViTModel" if "probe" in path.name else "MAE, dec_num_layers: 1, dec_hidden_size: 64"
        small = [f"model={{model_class: {kind}, {sizes}}}", "train_data=generated-images:8", "batch_size=4"]
        small += ["gradient_accumulation_steps=1", "num_workers=0"]
    assert not main(
        ["train", str(path), *small, "exit_interval=2", "log_interval=1", "tensorboard=false", f"save={tmp_path}/run"]
    )
    assert lines(tmp_path / "run")[-1]["grad_norm"] > 0


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("lr: 1\nlr: 2\n", "line 2, column 1: 'lr' is set twice"),
        ("train_data: *.txt\n", "line 1.*single quotes"),
        ("model:\n\tname: gpt2\n", "line 2.*Indent with spaces"),
        ("lr:1e-4\n", "a space after each colon"),
        ("", "run.yaml is empty"),
        ("```yaml\nlr: 1\n```\n", "line 1.*```yaml"),
        ("task:\u00a0lm\nlr: 1\n", r"task:\\xa0lm.*a plain space"),
        ('save: "runs\\new"\n', "save is .* with a control character"),
        ("train_data: [\u201ca.txt\u201d]\n", "train_data is .* in curly quotes"),
        ("lr: 1:30.5\n", "lr must be float, but it is '1:30.5'"),
        ("lr: 0,001\n", "lr must be float, but it is '0,001'"),
        ("lr: !!python/object/apply:os.getcwd []\n", "line 1"),
        (
            "a: &a [1,1,1,1,1,1,1,1,1]\n"
            + "".join(f"{b}: &{b} [{','.join([f'*{a}'] * 9)}]\n" for a, b in zip("abcdefgh", "bcdefghi", strict=True)),
            "aliases",
        ),
    ],
)
def test_a_bad_file_gets_one_plain_message(text, message, tmp_path, capsys):
    (tmp_path / "run.yaml").write_text(text, encoding="utf-8")
    assert main(["train", str(tmp_path / "run.yaml")]) == 1
    error = capsys.readouterr().err
    assert re.search(message, error) and error.count("\n") == 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"batchsize": 2}, "Did you mean 'batch_size'"),
        ({"task": "clasify"}, "Did you mean 'classify'"),
        ({"lr_decay_style": "cosin"}, "Did you mean 'cosine'"),
        ({"model": MODEL | {"num_layer": 2}}, "Did you mean 'num_layers'"),
        ({"model": {"model_class": "GPT2"}}, "Did you mean 'GPT2Model'"),
        ({"model": {"name": "gpt2", "revision": 123456}}, "revision is 123456, but must be text"),
        ({"save": ""}, "save is empty"),
        ({"model": None}, "model must be"),
        ({"mixins": {"lora": {"class": "LoraMixin", "lora_alfa": 4}}}, "Did you mean 'lora_alpha'"),
        ({"mixins": {"lora": "LoraMixin"}}, "mixins must be like"),
        ({"epochs": 2}, "train_iters and epochs"),
        ({"fp16": True, "bf16": True}, "Choose one"),
        ({"optimizer": "lamb", "zero_stage": 1}, "LAMB"),
        ({"pipeline_parallel_size": 2, "zero_stage": 2}, "Use zero_stage 1"),
        ({"pipeline_parallel_size": 3, "layers_per_stage": [2, 2]}, "each of the 3 stages"),
        ({"offload_optimizer": True}, "needs zero_stage"),
        ({"zero_init": True, "zero_stage": 2}, "needs zero_stage 3"),
        ({"model_parallel_size": 2}, "torchrun --nproc-per-node 2"),
        ({"split": "9,1", "valid_data": "x"}, "Drop one"),
        ({"train_data_weights": [1, 2]}, "each of the 1 train_data"),
        ({"deepspeed_config": {"scheduler": {"type": "WarmupLR"}}}, "sets scheduler"),
        ({"deepspeed_config": {"gradient_clipping": 3}}, "clip_grad=0.5, but deepspeed_config gives 3"),
        ({"deepspeed_config": {"zero_optimization": {"offload_optimizer": {"device": "nvme"}}}}, "to 'nvme'"),
        ({"deepspeed_config": {"fp16": {"enabled": "true"}}}, "deepspeed_config: fp16.enabled is 'true'"),
        ({"deepspeed_config": {"optimizer": {"params": {"betas": "0.8, 0.9"}}}}, "betas is '0.8, 0.9'"),
        ({"deepspeed_config": {"fp16": {"initial_scale_power": "10"}}}, "initial_scale_power is '10'"),
        ({"deepspeed_config": {"train_batch_size": 5}}, "train_batch_size 5"),
        ({"deepspeed_config": {"optimizer": {"type": "OneBitAdam"}}}, "optimizer must be one of"),
    ],
)
def test_a_config_that_cannot_be_right_is_refused_before_any_work(change, message, tmp_path):
    with pytest.raises(SatError, match=message):
        sat.train(BASE | {"model": "no-such-model", "save": tmp_path / "run"} | change)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seq_length": 17}, "at most 16 tokens"),
        ({"mixins": {"lora": {"class": "LoraMixin", "layer_range": 2}}}, "take lists"),
        ({"freeze": "*"}, "Every parameter is frozen"),
        ({"train_only": "lroa", "mixins": {"lora": {"class": "LoraMixin"}}}, "Did you mean 'lora'"),
        ({"model": MODEL | {"model_class": "BertModel"}}, "BertModel is none"),
        ({"train_data": "nowhere/*.txt"}, "nowhere"),
        ({"train_data": None}, "train_data is not set"),
    ],
)
def test_a_config_that_does_not_fit_its_model_or_data_is_refused(change, message):
    with pytest.raises(SatError, match=message):
        sat.train(BASE | change)


def test_what_a_pipeline_cannot_cut_is_refused():
    assert layer_spans(tiny(num_layers=5), TrainConfig(pipeline_parallel_size=2)) == [range(3), range(3, 5)]
    for model, layers, message in (
        (tiny(), [1, 2], "2 layers cannot go"),
        (tiny(T5Model), [1, 1], "several"),
        (tiny(MixtralModel), [1, 1], "balancing_loss"),
    ):
        with pytest.raises(ConfigError, match=message):
            layer_spans(model, TrainConfig(layers_per_stage=layers))


def test_a_deepspeed_json_sets_what_the_trainer_decides_and_keeps_the_rest():
    theirs = {
        "train_batch_size": 24,
        "train_micro_batch_size_per_gpu": 3,
        "gradient_clipping": "auto",
        "fp16": {"enabled": True, "loss_scale": 0, "initial_scale_power": 10, "hysteresis": 2},
        "optimizer": {"type": "Adam", "params": {"lr": 2e-4, "betas": [0.8, 0.95]}},
        "zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu", "pin_memory": True}},
    }
    config = read_config({"deepspeed_config": theirs, "lr": 2e-4})
    assert (config.batch_size, config.gradient_accumulation_steps, config.clip_grad, config.initial_loss_scale) == (
        3,
        8,
        1,
        1024,
    )
    assert (config.optimizer, config.adam_beta1, config.zero_stage, config.offload_optimizer) == ("adamw", 0.8, 2, True)
    assert config.deepspeed_config == {"zero_optimization": {"offload_optimizer": {"pin_memory": True}}}
    with pytest.warns(SatWarning, match="flops_profiler.enabled in deepspeed_config has no effect"):
        read_config({"deepspeed_config": {"flops_profiler": {"enabled": True}}})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\r\n", "ds.json is empty"),
        ("```json\n{}\n```", "line 1, column 1.*```json"),
        ('{"a":\u00a01}', r"column 6.*\\xa01"),
        ('{"a": "C:\\data"}', r"Invalid \\escape"),
        ("version https://git-lfs.github.com/spec/v1\n", "version https://git-lfs"),
    ],
)
def test_json_that_does_not_parse_is_told_why(text, message, tmp_path):
    (tmp_path / "ds.json").write_text(text, encoding="utf-8")
    with pytest.raises(ConfigError, match=message):
        read_config({"deepspeed_config": tmp_path / "ds.json"})


def test_only_asking_for_deepspeed_needs_it(monkeypatch):
    from sat.training.engines.deepspeed_setup import import_deepspeed

    monkeypatch.setitem(sys.modules, "deepspeed", None)
    sat.train(BASE | {"train_iters": 2})
    with pytest.raises(ConfigError, match="pip install 'deepspeed"):
        import_deepspeed(TrainConfig(zero_stage=1), sat.mpu.groups.current_accelerator())


@pytest.mark.slow
def test_zero_starts_without_a_launcher():
    pytest.importorskip("deepspeed")
    # In a process of its own, since it leaves torch.distributed running.
    script = f"import sat; sat.train({BASE | {'zero_stage': 1, 'offload_optimizer': True, 'train_iters': 1}!r})"
    subprocess.run([sys.executable, "-c", script], check=True, cwd=ROOT, timeout=300)
