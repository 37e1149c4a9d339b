# LoRA on the published GPT-2:
#   sat train examples/configs/gpt2-lora.yaml train_data=tinyshakespeare.txt
# Without train_data it learns from generated tokens.
model: {name: gpt2, hidden_dropout: 0, embedding_dropout_prob: 0, attention_dropout: 0}
mixins:
  lora: {class: LoraMixin, r: 8, lora_alpha: 16}
train_only: [lora]
train_data: generated
split: 95,5
seq_length: 128
batch_size: 2
train_iters: 60
lr: 2e-3
warmup_steps: 5
eval_interval: 20
eval_iters: 8
save: runs/gpt2-lora
