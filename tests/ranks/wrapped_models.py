"""`model(ids, labels=...).loss` under DDP, accelerate, FSDP and tensor parallelism, and a fork in the trainer."""

import copy

import torch
import torch.distributed as dist
from accelerate import Accelerator
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import sat
from model.test_calls import HEADS, Penalty, with_head
from ranks.harness import on_first_rank, run_checks
from sat.compat.repartition import mp_split_model
from sat.model import BertModel, T5Model
from support import Operations, byte_tokenizer, close, gradients, ids, same_weights, tiny

BATCH = ids(8, 40)


def mine():
    return BATCH.chunk(2)[dist.get_rank()]


def of_both_ranks(model):
    return gradients(model, sum(model.loss(half, half) for half in BATCH.chunk(2)) / 2)


def check_ddp_synchronises_the_gradients_and_builds_no_logits(folder):
    for options in ({}, {"find_unused_parameters": True}, {"static_graph": True}):
        models = [with_head(make, vocab_size=1001) for make in (*HEADS.values(), Penalty)]
        for model in (*models, tiny(T5Model, vocab_size=1001)):
            expected, wrapped = of_both_ranks(model), DistributedDataParallel(model, **options)
            for _ in range(2):
                with Operations() as seen:
                    found = gradients(model, wrapped(mine(), labels=mine()).loss)
                close(found, expected)
                assert seen.largest(1001) < mine().numel() * 1001 / 2


def check_ddp_finds_a_side_head_that_only_the_loss_uses(folder):
    bert, t5 = tiny(BertModel, task_head="token_classification", num_labels=97), tiny(T5Model)
    bert.add_mixin("penalty", Penalty())
    t5.add_mixin("encoder.penalty", Penalty())
    for model in (bert, t5):
        wrapped = DistributedDataParallel(model, find_unused_parameters=True)
        expected = of_both_ranks(copy.deepcopy(model))
        close(gradients(model, wrapped(mine(), labels=mine()).loss), expected)


def check_accelerate_in_mixed_precision(folder):
    accelerator = Accelerator(cpu=True, mixed_precision="bf16")
    for model in (tiny(), tiny(BertModel, task_head="token_classification", num_labels=97)):
        with torch.autocast("cpu", torch.bfloat16):
            loss = sum(model.loss(half, half) for half in BATCH.chunk(2)) / 2
        expected = gradients(model, loss)
        model.zero_grad()
        wrapped = accelerator.prepare(model)
        output = wrapped(mine(), labels=mine())
        accelerator.backward(output.loss)
        close({name: p.grad for name, p in model.named_parameters()}, expected, 4e-3)
        assert output.logits.dtype is torch.float32


def check_fsdp(folder):
    model, mesh = tiny(), init_device_mesh("cpu", (2,))
    expected, logits = of_both_ranks(copy.deepcopy(model)), model(mine())[0]
    for module in (*model.transformer.layers, model):
        fully_shard(module, mesh=mesh)
    output = model(mine(), labels=mine())
    output.loss.backward()
    close({name: p.grad.full_tensor() for name, p in model.named_parameters()}, expected)
    close(output.logits, logits)


def check_training_a_fork_leaves_each_ranks_parent_as_it_was(folder):
    parent = tiny(seed=dist.get_rank(), vocab_size=257)  # the run makes even the frozen weights those of rank 0
    before, fork = copy.deepcopy(parent), parent.fork().train_only("transformer.layers.1")
    fork.tokenizer = byte_tokenizer()
    on_first_rank(lambda: (folder / "text.txt").write_text("some words to learn from. " * 40))
    run = {"train_data": str(folder / "text.txt"), "train_iters": 1, "batch_size": 2, "seq_length": 16}
    sat.train(run | {"save": str(folder / "run"), "tensorboard": False}, fork)
    same_weights(parent, before)
    same_weights(fork.transformer.layers[0], tiny(vocab_size=257).transformer.layers[0])


def check_a_split_model_whose_logits_one_rank_reads(folder):
    model = tiny()
    loss, logits = model.loss(BATCH), model(BATCH)[0]
    mp_split_model(model, 2)  # later models would be split too, so this check is the last
    close(model(BATCH, labels=BATCH, parallel_output=True).loss, loss)
    output = model(BATCH, labels=BATCH)
    close(output.loss, loss)
    if dist.get_rank() == 0:
        close(output.logits, logits)


if __name__ == "__main__":
    run_checks(globals())
