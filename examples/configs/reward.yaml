# A reward model: distilgpt2 with LoRA and a head, on lines of {"prompt": ..., "chosen": ..., "rejected": ...}:
#   sat train examples/configs/reward.yaml train_data=pairs.jsonl valid_data=held-out.jsonl
# PPO on distilgpt2 with reward=runs/reward then holds the backbone only once.
task: reward
model: distilbert/distilgpt2
mixins:
  lora: {class: LoraMixin, r: 8, lora_alpha: 16}
train_only: [lora]  # the head trains too
train_data: examples/data/pairs.jsonl
seq_length: 48
batch_size: 4
epochs: 1
lr: 5e-4
warmup: 0.05
reference_pairs: 64
log_interval: 50
eval_interval: 1000
eval_iters: 0
save: runs/reward
