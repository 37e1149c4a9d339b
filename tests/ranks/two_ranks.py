"""A model split over two real processes, against the same model whole."""

import argparse
import copy

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from ranks.harness import gathered, on_first_rank, run_checks
from runs import RunningSum
from sat import AutoModel, BaseMixin, BaseModel, ShardSpec, mpu, non_conflict, tokenwise
from sat.checkpoint import checksums, writer
from sat.errors import CheckpointError, DestinationExistsError, InputError, SatError, SatWarning
from sat.model import GPT2Model, convert_checkpoint
from sat.mpu import operation
from sat.training.model_io import save_checkpoint
from support import (
    Operations,
    byte_tokenizer,
    close,
    differ,
    gradients,
    ids,
    plain_loss,
    randomize,
    same_weights,
    tiny,
    tiny_args,
)
from user_mixins import CausalFilter

VOCAB = 1001  # divided, with a row of padding
TOKENS = torch.cat([ids(vocab=VOCAB), torch.tensor([[0, 500, 501, 1000, 0, 500, 501, 1000, 7]])])
MASK = torch.tensor([[0] * 4 + [1] * 5, [1] * 9, [1] * 9])


def whole(cls=GPT2Model, **settings):
    return tiny(cls, **{"vocab_size": VOCAB, "model_parallel_size": 1} | settings)


def halves(model):
    model = copy.deepcopy(model)
    operation.mp_split_model(model, 2)
    return model


def load(folder, size):
    return AutoModel.from_pretrained(folder, overwrite_args={"model_parallel_size": size})[0]


def assert_equivalent(split, model, **keywords):
    close(split(TOKENS, **keywords)[0], model(TOKENS, **keywords)[0])
    for loss_of in (
        lambda m: m(TOKENS, **keywords)[0].square().mean(),
        lambda m: m.loss(TOKENS, attention_mask=MASK, **keywords),
    ):
        close(loss_of(split), loss_of(model))
        close(gathered(split, gradients(split, loss_of(split))), gradients(model, loss_of(model)))


def check_outputs_and_gradients_equal_the_whole_models(folder):
    encoder = torch.randn(3, 4, 32)
    variants = [
        {"tie_word_embeddings": True},
        {"vocab_size": 1002, "num_multi_query_heads": 2, "is_rotary_emb": True, "is_gated_mlp": True},
        {"cls": BaseModel, "layernorm_order": "sandwich", "is_decoder": True, "checkpoint_activations": True},
    ]
    for i, settings in enumerate(variants):
        model = whole(**settings)
        model.save_pretrained(folder / str(i))
        dist.barrier()
        split = load(folder / str(i), 2)
        assert len(split.transformer.word_embeddings.weight) == 501
        assert_equivalent(split, model, encoder_outputs=encoder)
        weighted = [(m.log_probs(TOKENS, encoder_outputs=None) * torch.arange(8)).mean() for m in (split, model)]
        close(gathered(split, gradients(split, weighted[0])), gradients(model, weighted[1]))


def check_a_small_vocabulary_stays_whole(folder):
    for cls in (BaseModel, GPT2Model):
        model = whole(cls, vocab_size=97)
        split = halves(model)
        close(split(ids())[0], model(ids())[0])
        close(gathered(split, gradients(split, split.loss(ids()))), gradients(model, model.loss(ids())))


def check_parallel_output_feeds_the_parallel_cross_entropy(folder):
    for vocab in (VOCAB, 97):
        model, tokens = whole(vocab_size=vocab), TOKENS % vocab
        split = halves(model)
        logits = split(tokens, parallel_output=True)[0]
        assert logits.size(-1) == (vocab + 1) // 2
        loss = mpu.vocab_parallel_cross_entropy(logits[:, :-1], tokens[:, 1:]).mean()
        close(gathered(split, gradients(split, loss)), gradients(model, plain_loss(model(tokens)[0], tokens)))


class WholeHead(BaseMixin):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(32, VOCAB)

    @tokenwise
    def final_forward(self, hidden_states, **kw_args):
        return self.linear(hidden_states)


class HeadThatLeavesTheSumToUs(BaseMixin):
    @tokenwise
    def final_forward(self, hidden_states, **kw_args):
        logits = F.linear(hidden_states, self.transformer.word_embeddings.weight)
        return mpu.gather_from_model_parallel_region(logits)[..., :VOCAB]


class ParallelBranch(BaseMixin):
    def __init__(self):
        super().__init__()
        self.up = mpu.ColumnParallelLinear(32, 12, stride=[2, 1])
        self.down = mpu.RowParallelLinear(12, 32)
        self.register_sharded("gains", torch.ones(4, 1, 1), ShardSpec(0, (4,)))

    @non_conflict
    def mlp_forward(self, hidden_states, old_impl, **kw_args):
        return old_impl(hidden_states, **kw_args) + self.down(self.up(hidden_states).tanh())

    @non_conflict
    def attention_fn(self, q, k, v, mask, dropout_fn, old_impl, **kw_args):
        return old_impl(q, k, v, mask, dropout_fn, **kw_args) * self.gains


def check_users_heads_and_parallel_layers_get_exact_gradients(folder):
    for cls in (WholeHead, HeadThatLeavesTheSumToUs, ParallelBranch):
        model = whole(BaseModel)
        mpu.destroy_model_parallel()
        model.add_mixin("own", cls())
        randomize(model).save_pretrained(folder / cls.__name__)
        dist.barrier()
        assert_equivalent(load(folder / cls.__name__, 2), model)


def check_generation_agrees_and_never_picks_a_padding_row(folder):
    model = whole()
    model.get_mixin("gpt2-final").lm_head.weight.data.abs_().neg_()
    model.transformer.final_layernorm.bias.data.fill_(3)
    assert model(TOKENS)[0].max() < 0  # a padding row, at 0, would win
    split = halves(model)
    for options in ({}, {"num_beams": 3}, {"temperature": 3.0, "seed": 1}):
        options |= {"attention_mask": MASK, "max_new_tokens": 8}
        assert torch.equal(split.generate(TOKENS, **options), model.generate(TOKENS, **options))
    model.tokenizer = split.tokenizer = byte_tokenizer()
    options = {"regex": "[a-z]{2,6}", "min_p": 0.01, "frequency_penalty": 1, "num_return_sequences": 2, "logprobs": 2}
    for ours, theirs in zip(*(each.generate(TOKENS, seed=1, **options) for each in (split, model)), strict=True):
        assert ours.text == theirs.text
        close(*(torch.tensor([score.logprob for score in each.logprobs]) for each in (ours, theirs)), 1e-4)
    torch.manual_seed(dist.get_rank())
    assert torch.equal(
        *split.transformer.parallel_group.all_gather(split.generate(TOKENS, top_p=0.99, max_new_tokens=8))
    )
    with pytest.raises(InputError, match="vocabulary has 1001"):
        split(torch.tensor([[VOCAB]]))


class AblatesFirstHead(BaseMixin):
    @non_conflict
    def attention_fn(self, q, k, v, mask, dropout_fn, old_impl, **kw_args):
        v = v.index_fill(1, torch.tensor([0]), 0) if mpu.get_model_parallel_rank() == 0 else v
        return old_impl(q, k, v, mask, dropout_fn, **kw_args)


def check_a_hook_that_acts_on_one_rank_does_not_hang_generation(folder):
    model = whole()
    model.add_mixin("ablate", AblatesFirstHead())
    assert torch.equal(halves(model).generate(TOKENS, max_new_tokens=4), model.generate(TOKENS, max_new_tokens=4))


class SteersByRow(BaseMixin):
    @tokenwise
    @non_conflict
    def mlp_forward(self, hidden_states, old_impl, **kw_args):
        return old_impl(hidden_states, **kw_args) + kw_args["vectors"][:, None]


def check_prompts_run_in_groups_as_in_one_batch(folder):
    model = whole()
    model.add_mixin("steer", SteersByRow())
    split, prompts, mask = halves(model), ids(4, 40, VOCAB), torch.arange(40) < torch.tensor([2, 40, 3, 1])[:, None]
    batch = {"attention_mask": mask, "max_new_tokens": 4, "vectors": torch.arange(128.0).view(4, 32).sin()}
    for options in ({"num_beams": 2}, {"temperature": 3.0, "seed": 1}):
        with Operations() as operations:
            tokens = split.generate(prompts, **batch, **options)
        assert torch.equal(tokens, model.generate(prompts, use_cache=False, **batch, **options))
        assert not any(shape[:3] == (4, 40, 32) for _, shapes, _ in operations.seen for shape in shapes)


def check_split_generation_keeps_state_and_falls_back_together(folder):
    model = whole()
    model.add_mixin("convolution", CausalFilter())
    expected = model.generate(TOKENS, max_new_tokens=6, num_beams=2, use_cache=False)
    assert torch.equal(halves(model).generate(TOKENS, max_new_tokens=6, num_beams=2), expected)
    model.add_mixin("sum", RunningSum())
    expected = model.generate(TOKENS, max_new_tokens=6, use_cache=False)[:, -6:]
    with pytest.warns(SatWarning, match="without the KV cache"):
        assert torch.equal(torch.stack(list(halves(model).stream(TOKENS, max_new_tokens=6)), 1), expected)


def train(model, steps):
    optimizer, losses = torch.optim.AdamW(model.parameters(), 3e-3), []
    for step in range(steps):
        loss = model.loss(ids(4, 12, VOCAB, seed=step % 2))
        norm = torch.nn.utils.get_total_norm(list(gathered(model, gradients(model, loss)).values()))
        assert norm > 0.1
        torch.nn.utils.clip_grads_with_norm_(model.parameters(), 0.1, norm)
        optimizer.step()
        losses.append(loss.detach())
    return torch.stack(losses)


def check_training_follows_the_whole_model(folder):
    model = whole(tie_word_embeddings=True).train()
    losses = train(halves(model), 20)
    close(losses, train(model, 20), 1e-4)
    assert losses[-1] < losses[1] - 1


def check_ranks_seeded_differently_stay_consistent_under_dropout(folder):
    torch.manual_seed(dist.get_rank())
    model = GPT2Model(
        tiny_args(vocab_size=VOCAB, model_parallel_size=2, hidden_dropout=0.1, attention_dropout=0.1, drop_path=0.1)
    )
    train(model, 5)
    gathered(model, model.state_dict())
    assert differ(
        *model.transformer.parallel_group.all_gather(model.transformer.layers[0].mlp.dense_h_to_4h.weight.data)
    )
    with pytest.warns(SatWarning, match="differed between model-parallel ranks"):
        model.add_mixin("head", WholeHead(), replaces="gpt2-final")
    gathered(model, model.state_dict())


def check_attention_dropout_differs_by_rank_and_is_replayed(folder):
    split = halves(whole(attention_dropout=0.5, hidden_dropout=0.1)).train()
    ones = torch.ones(1, 2, 9, 8)
    output = split.transformer.hooks["attention_fn"](ones, ones, ones, torch.ones(1, 1), torch.nn.Dropout(0.5))
    assert differ(*split.transformer.parallel_group.all_gather(output))
    results = []
    for recompute in (False, True):
        split.transformer.checkpoint_activations = recompute
        torch.manual_seed(1)
        results.append(gradients(split, split.loss(TOKENS)))
    close(*results)


def check_one_seed_gives_one_model_at_either_size(folder):
    models = []
    for size in (1, 2):
        torch.manual_seed(5)
        models.append(GPT2Model(tiny_args(vocab_size=VOCAB, model_parallel_size=size)))
    close(gathered(models[1], models[1].state_dict()), dict(models[0].state_dict()), 0)


def check_each_rank_reads_only_its_own_slices(folder):
    model = whole(vocab_size=5001)
    model.save_pretrained(folder / "1")
    on_first_rank(lambda: convert_checkpoint(folder / "1", folder / "4", model_parallel_size=4))
    read, expected = checksums.read_weights, halves(model)
    for count in ("1", "4"):
        sizes = []
        checksums.read_weights = lambda *args, sizes=sizes: writer.with_progress(read(*args), sizes.append)
        try:
            split = load(folder / count, 2)
        finally:
            checksums.read_weights = read
        same_weights(split, expected)
        assert 0.99 < sum(sizes) / sum(p.nbytes for p in split.parameters()) <= 1


def check_a_split_model_saves_in_every_format(folder):
    model = whole(vocab_size=1002, tie_word_embeddings=True)
    split = halves(model)
    for format in ("safetensors", "pt", "hf"):
        split.save_pretrained(folder / format, format)
        same_weights(load(folder / format, 1), model)
        same_weights(load(folder / format, 2), split)
    dist.barrier()
    assert sorted(path.name for path in folder.iterdir()) == ["hf", "pt", "safetensors"]


def check_ranks_that_name_different_folders_write_one(folder):
    save_checkpoint(
        3, halves(whole(vocab_size=97)), None, None, argparse.Namespace(save=folder / f"12-0{dist.get_rank()}")
    )
    assert [path.name for path in folder.iterdir()] == ["12-00"]
    same_weights(load(folder / "12-00", 1), whole(vocab_size=97))


def check_a_failed_save_fails_on_both_ranks_and_keeps_the_old_one(folder):
    split = halves(whole())
    split.save_pretrained(folder)
    with pytest.raises(SatError if dist.get_rank() else DestinationExistsError, match="not empty"):
        split.save_pretrained(folder)
    split.transformer.final_layernorm.weight.data += dist.get_rank()
    with pytest.raises(SatError if dist.get_rank() else CheckpointError, match="should be the same in every shard"):
        split.save_pretrained(folder, overwrite=True)
    dist.barrier()
    same_weights(load(folder, 1), whole())


def check_live_models_split_and_merge(folder):
    split, first = GPT2Model(tiny_args(vocab_size=VOCAB, model_parallel_size=2)), dist.get_rank() == 0
    operation.mp_split_model_rank0(split, whole()) if first else operation.mp_split_model_receive(split)
    same_weights(split, halves(whole()))
    target = whole(seed=7)
    operation.mp_merge_model_rank0(split, target) if first else operation.mp_merge_model_send(split)
    same_weights(target, whole(seed=0 if first else 7))


def check_broadcast_data(folder):
    data = {"a": torch.arange(6).view(2, 3), "b": torch.tensor(4)}
    close(mpu.broadcast_data(["a", "b"], None if dist.get_rank() else data, torch.int64), data)


def check_a_split_model_compiles_whole(folder):
    split = halves(whole())
    compiled = torch.compile(split, fullgraph=True, backend="aot_eager")
    close(gradients(split, compiled(TOKENS)[0].square().mean()), gradients(split, split(TOKENS)[0].square().mean()))


if __name__ == "__main__":
    run_checks(globals())
