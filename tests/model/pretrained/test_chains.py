"""A model goes through a random chain of training, saving, splitting, merging, exporting and loading.

At each link the logits stay the same, in transformers and PEFT too, or the link refuses. The companion files stay.
"""

import collections
import itertools
import random
import shutil
import warnings

import pytest
import torch

import sat
from families import CASES
from runs import BASE
from sat import AutoModel, BaseMixin, non_conflict
from sat.errors import CheckpointError, MixinError, SatWarning, ShardingError
from sat.model import convert_checkpoint
from sat.model.mixins import LoraMixin
from support import byte_tokenizer, close, differ

FILES = {"generation_config.json": b'{"do_sample": true, "top_k": 7}', "tokenizer.model": b"pieces", "LICENSE": b"Mine"}
NAMES = ["gpt2", "llama-plain", "qwen3", "bert-sequence", "t5", "vit"]


class Scale(BaseMixin):
    def __init__(self):
        super().__init__()
        self.factor = 0.9

    @non_conflict
    def mlp_forward(self, hidden_states, old_impl, **kw_args):
        return self.factor * old_impl(hidden_states, **kw_args)


class Chain:
    """Its methods are the links. One that changes the model returns True."""

    def __init__(self, case, source, root, chance):
        self.case, self.chance, self.inputs = case, chance, case.inputs()
        self.folders = (root / str(number) for number in itertools.count())
        source = shutil.copytree(source, next(self.folders))
        byte_tokenizer().save_pretrained(source)
        for name, content in FILES.items():
            (source / name).write_bytes(content)
        self.model = AutoModel.from_pretrained(source)[0]
        self.expected = self._logits(self.model)
        self.has_other_code = False

    def may_refuse(self, link):
        if link == "split":  # the heads may not divide
            return True
        if link == "export_hf":
            return self.has_other_code or "lora" in self.model.mixins
        return link in ("export_pt", "export_peft") or (link == "save_mixin" and self.has_other_code)

    def add_lora(self):
        if "lora" in self.model.mixins:
            return self.train()
        targets = self.chance.choice([None, "mlp", "query_key_value:qv"])
        self.model.add_mixin("lora", LoraMixin(r=2, lora_alpha=4, targets=targets, use_dora=self.chance.random() < 0.2))
        extra = self.chance.choice([[], [], ["*word_embeddings"], ["*layernorm"], ["*.bias", "*final_layernorm"]])
        self.model.train_only("lora", *(name for name in extra if name != "*.bias" or self.case.kind == "encoder"))
        return self.train()

    def train(self):
        if self.case.kind == "decoder" and self.chance.random() < 0.6:
            run = next(self.folders)
            sat.train(BASE | {"model": None, "train_iters": 2, "save_interval": 1, "save": run}, self.model)
            self.expected = self._logits(self.model)
            self._load(run)
        else:
            optimizer = torch.optim.Adam([p for p in self.model.parameters() if p.requires_grad], 1e-2, eps=1e-4)
            self.case.ours(self.model, self.inputs).sin().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        return True

    def change_by_hand(self):
        kind = self.chance.choice(["weight", "attribute", "mixin"])
        norm = self.model.transformer.layers[0].post_attention_layernorm
        name = "decoder.scale" if self.case.kind == "seq2seq" else "scale"
        self.has_other_code |= kind != "weight"
        if kind == "weight":
            norm.weight.data *= 1.2
        elif kind == "attribute":
            norm.eps += 0.3
        else:
            if not any(isinstance(module, Scale) for module in self.model.modules()):
                self.model.add_mixin(name, Scale())
            self.model.get_mixin(name).factor *= 0.8
        return True

    def merge(self):
        self.model.get_mixin("lora").merge_lora()
        self.model.del_mixin("lora")
        self.model.requires_grad_(True)

    def save(self):
        self._load(self._saved())

    def split(self):
        folder = self._saved()
        for ranks in (self.chance.choice([2, 4]), 1):
            convert_checkpoint(folder, folder := next(self.folders), model_parallel_size=ranks)
            self._load(folder)

    def export_pt(self):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "SwissArmyTransformer would not restore the mixin 'lora'", SatWarning)
            self._load(self._exported("pt"))

    def export_hf(self):
        folder = self._exported("hf")
        close(self.case.theirs(self.case.cls.from_pretrained(folder), self.inputs), self.expected, 1e-4)
        self._load(folder)

    def export_peft(self):
        import peft

        self.model.save_mixin("lora", folder := next(self.folders), "peft")
        base = peft.PeftConfig.from_pretrained(folder).base_model_name_or_path
        if (
            AutoModel.from_pretrained(base)[0].provenance.bases[-1]["format"] != "hf"
        ):  # it is in our format, so export it too
            convert_checkpoint(base, base := next(self.folders), format="hf")
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)
            theirs = peft.PeftModel.from_pretrained(self.case.cls.from_pretrained(base), folder)
        close(self.case.theirs(theirs.eval(), self.inputs), self.expected, 1e-4)
        self._load(folder, keep=False)

    def save_mixin(self):
        if any(isinstance(module, Scale) for module in self.model.modules()):
            raise MixinError("The other mixin would have a folder of its own.")
        self.model.save_mixin("lora", folder := next(self.folders))
        self._load(folder, keep=False)

    def _saved(self):
        self.model.save_pretrained(folder := next(self.folders))
        return folder

    def _exported(self, format):
        if self.chance.random() < 0.5:
            self.model.save_pretrained(folder := next(self.folders), format)
        else:
            convert_checkpoint(self._saved(), folder := next(self.folders), format=format)
        return folder

    def _load(self, folder, keep=True):
        loaded = AutoModel.from_pretrained(folder)[0]
        close(self._logits(loaded), self.expected, 1e-4)
        assert {name: (folder / name).read_bytes() for name in FILES} == FILES
        assert loaded.tokenizer.encode("é") == self.model.tokenizer.encode("é")
        assert getattr(loaded.config, "label_names", None) == getattr(self.model.config, "label_names", None)
        if keep:
            assert _trainable(loaded) == _trainable(self.model) or (folder / "config.json").is_file()
            self.model = loaded

    @torch.no_grad()
    def _logits(self, model):
        return self.case.ours(model.eval(), self.inputs)


def _trainable(model):
    return {name for name, parameter in model.named_parameters() if parameter.requires_grad}


def follow(chain, links, length):
    """Returns the links that did not refuse."""
    passed = []
    for _ in range(length):
        has_lora = "lora" in chain.model.mixins
        link = chain.chance.choice(links["with a LoRA" if has_lora else "plain"])
        try:
            has_changed = getattr(chain, link)()
        except (CheckpointError, MixinError, ShardingError):
            assert chain.may_refuse(link), (link, passed)
            continue
        now = chain._logits(chain.model)
        if not has_changed:
            close(now, chain.expected, 1e-4)
        assert link != "change_by_hand" or differ(now, chain.expected)
        chain.expected = now
        passed.append(link)
    return passed


ALWAYS = ["train", "save", "split", "export_pt", "export_hf"]
LINKS = {
    "plain": [*ALWAYS, "export_hf", "add_lora", "add_lora", "add_lora"],
    "with a LoRA": [*ALWAYS, "merge", "merge", "export_peft", "export_peft", "export_peft", "save_mixin"],
}


@pytest.mark.parametrize("first_seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (12, 24, 36, 48))])
def test_each_link_gives_the_same_model_or_refuses(published, tmp_path, first_seed):
    counts = collections.Counter()
    for seed in range(first_seed, first_seed + 12):
        name = NAMES[seed % len(NAMES)]
        torch.manual_seed(seed)
        chain = Chain(CASES[name], published(name), tmp_path / str(seed), random.Random(seed))
        counts.update(follow(chain, LINKS, 6))
        counts.update(follow(chain, {key: [*links, *["change_by_hand"] * 3] for key, links in LINKS.items()}, 6))
    assert counts.keys() == {*LINKS["plain"], *LINKS["with a LoRA"], "change_by_hand"}, "a link always refused"
