"""PanGu-alpha, built outside the package: GPT, whose last layer asks its queries of a table of positions.

python examples/pangu.py [FOLDER]

It trains a tiny one, saves it, splits the checkpoint in two, and gets the same tokens from each copy.
"""

import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch

from sat import AutoModel, BaseMixin, BaseModel, TransformerConfig, pre_cache
from sat.config import setting
from sat.model import convert_checkpoint


@dataclass(frozen=True, kw_only=True)
class PanGuConfig(TransformerConfig):
    is_causal: bool | None = setting(True, "attend causally if no mask is given", flag=False)
    top_query_std: float = setting(0.02, "deviation of the new query table", low=0)


class TopQueryMixin(BaseMixin):
    def __init__(self, positions, hidden_size, std):
        super().__init__()
        self.top_query_embeddings = torch.nn.Embedding(positions, hidden_size)
        torch.nn.init.normal_(self.top_query_embeddings.weight, std=std)

    @pre_cache
    def attention_fn(self, q, k, v, mask, dropout_fn, old_impl, **kw_args):
        if kw_args["layer_id"] == len(self.transformer.layers) - 1:
            attention = self.transformer.layers[-1].attention
            # The layer's own projection is split among the ranks, and may have LoRA on it. Its first rows are Q.
            fused = attention.query_key_value(self.top_query_embeddings(kw_args["position_ids"]))
            q = attention._transpose_for_scores(fused[..., : attention.hidden_size_per_partition]).expand_as(q)
        return old_impl(q, k, v, mask, dropout_fn, **kw_args)


class PanGuModel(BaseModel):
    config_class = PanGuConfig

    def __init__(self, args, **kwargs):
        super().__init__(args, **kwargs)
        config = self.config
        self.add_mixin("top-query", TopQueryMixin(config.max_sequence_length, config.hidden_size, config.top_query_std))


def main(folder):
    torch.manual_seed(0)
    model = PanGuModel({"num_layers": 3, "hidden_size": 64, "num_attention_heads": 4, "max_sequence_length": 16})
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    for _ in range(120):  # counting in threes
        loss = model.loss((torch.randint(100, (32, 1)) + 3 * torch.arange(10)) % 100)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    model.save_pretrained(folder / "pangu")
    convert_checkpoint(folder / "pangu", folder / "pangu-mp2", model_parallel_size=2)
    copies = {name: AutoModel.from_pretrained(folder / name)[0] for name in ("pangu", "pangu-mp2")}
    for name, copy in {"trained": model, **copies}.items():
        print(f"{name}: {copy.generate(torch.tensor([4, 7]), max_new_tokens=5).tolist()}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1] if len(sys.argv) > 1 else scratch))
