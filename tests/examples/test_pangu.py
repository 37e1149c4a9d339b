"""The guide's architecture, against its arithmetic written out."""

import pytest
import torch
import torch.nn.functional as F

from pangu import PanGuModel, TopQueryMixin, main
from sat import AutoModel, BaseModel
from sat.testing import check_mixin
from support import ROOT, close, ids, python, tiny


def written_out(weights, tokens):
    def norm(x, name):
        return F.layer_norm(x, (32,), weights[f"transformer.{name}.weight"], weights[f"transformer.{name}.bias"])

    def linear(x, name):
        return F.linear(x, weights[f"transformer.{name}.weight"], weights[f"transformer.{name}.bias"])

    table, length = weights["transformer.word_embeddings.weight"], len(tokens)
    x = table[tokens] + weights["transformer.position_embeddings.weight"][:length]
    for layer, is_top in (("layers.0.", False), ("layers.1.", True)):
        normed = norm(x, layer + "input_layernorm")
        asking = weights["mixins.top-query.top_query_embeddings.weight"][:length] if is_top else normed
        q, k, v = (
            linear(source, layer + "attention.query_key_value").view(length, 3, 4, 8)[:, part].transpose(0, 1)
            for part, source in enumerate((asking, normed, normed))
        )
        scores = (q @ k.mT / 8**0.5).masked_fill(torch.ones(length, length).triu(1).bool(), -torch.inf)
        x = x + linear((scores.softmax(-1) @ v).transpose(0, 1).flatten(1), layer + "attention.dense")
        inner = linear(norm(x, layer + "post_attention_layernorm"), layer + "mlp.dense_h_to_4h")
        x = x + linear(F.gelu(inner, approximate="tanh"), layer + "mlp.dense_4h_to_h")
    return norm(x, "final_layernorm") @ table.T


def test_the_top_layer_asks_its_queries_of_the_table():
    model = tiny(PanGuModel)
    close(model(ids())[0], torch.stack([written_out(model.state_dict(), row) for row in ids()]))


def test_the_mixin_composes():
    check_mixin(lambda: TopQueryMixin(48, 32, 0.5), tiny(BaseModel, is_causal=True))


@pytest.mark.slow
def test_the_example_learns_and_its_checkpoint_reshards_from_the_command_line(tmp_path, capsys):
    main(tmp_path)
    assert capsys.readouterr().out.count("[4, 7, 10, 13, 16, 19, 22]") == 3
    result = python(
        "-m",
        "sat",
        "export",
        tmp_path / "pangu-mp2",
        tmp_path / "whole",
        "--format",
        "safetensors",
        "--import",
        ROOT / "examples/pangu.py",
    )
    assert result.returncode == 0, result.stderr
    close(*(AutoModel.from_pretrained(tmp_path / name)[0].state_dict() for name in ("whole", "pangu")), 0)
