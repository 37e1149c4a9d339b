"""Two replicas of a model that is split in two, and one that is split in four."""

import torch
import torch.distributed as dist

from ranks.harness import gathered, run_checks
from sat import AutoModel, mpu
from support import close, gradients, ids, same_weights, tiny


def check_adjacent_ranks_share_a_model(folder):
    mpu.initialize_model_parallel(2)
    rank = dist.get_rank()
    assert (mpu.get_model_parallel_rank(), mpu.get_data_parallel_rank()) == (rank % 2, rank // 2)
    assert dist.get_process_group_ranks(mpu.get_model_parallel_group()) == [mpu.get_model_parallel_src_rank(), rank | 1]
    assert dist.get_process_group_ranks(mpu.get_data_parallel_group()) == [rank % 2, rank % 2 + 2]


def check_replicas_and_four_shards_equal_one_process(folder):
    model = tiny(vocab_size=50257, num_layers=3, tie_word_embeddings=True, model_parallel_size=1)
    model.save_pretrained(folder / "1")
    dist.barrier()
    tokens = ids(vocab=50257, seed=dist.get_rank() // 2)  # each replica has its own batch
    for before, size, batch in [(1, 2, tokens), (2, 4, ids(vocab=50257))]:
        split, args = AutoModel.from_pretrained(folder / str(before), overwrite_args={"model_parallel_size": size})
        assert args.model_parallel_size == mpu.get_model_parallel_world_size() == size
        close(gathered(split, gradients(split, split.loss(batch))), gradients(model, model.loss(batch)))
        assert torch.equal(split.generate(batch, max_new_tokens=4), model.generate(batch, max_new_tokens=4))
        split.save_pretrained(folder / str(size))
        dist.barrier()
    same_weights(AutoModel.from_pretrained(folder / "4", overwrite_args={"model_parallel_size": 1})[0], model)


if __name__ == "__main__":
    run_checks(globals())
