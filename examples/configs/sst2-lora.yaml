# DistilBERT with LoRA and a new head, on sentences with a label:
#   sat train examples/configs/sst2-lora.yaml train_data=train.tsv valid_data=dev.tsv
task: classify
model: distilbert/distilbert-base-uncased
mixins:
  lora: {class: LoraMixin, r: 8, lora_alpha: 16}
train_only: [lora]  # the head trains too
train_data: examples/data/reviews.tsv
seq_length: 64
batch_size: 16
epochs: 1
lr: 1e-3
warmup: 0.05
eval_interval: 125
eval_iters: 0
save: runs/sst2-lora
