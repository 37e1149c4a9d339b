# DPO on distilgpt2 with LoRA, so that the reference costs no second backbone:
#   sat train examples/configs/dpo.yaml train_data=pairs.jsonl valid_data=held-out.jsonl
task: dpo
model: distilbert/distilgpt2
mixins:
  lora: {class: LoraMixin, r: 8, lora_alpha: 16}
train_only: [lora]
train_data: examples/data/pairs.jsonl
seq_length: 48
batch_size: 4
train_iters: 200
lr: 5e-4
warmup: 0.05
beta: 0.1
log_interval: 50
eval_interval: 1000
eval_iters: 32
save: runs/dpo
