# A small GPT-2 from scratch, in about ten minutes on two CPU cores:
#   sat train examples/configs/shakespeare.yaml train_data=tinyshakespeare.txt
# Without train_data it learns from generated tokens.
model:
  model_class: GPT2Model
  num_layers: 4
  hidden_size: 128
  num_attention_heads: 4
  max_sequence_length: 128
  tie_word_embeddings: true
tokenizer: gpt2
train_data: generated
split: 95,5
batch_size: 8
train_iters: 600
lr: 1e-3
adam_beta2: 0.95
weight_decay: 0.1
lr_decay_style: cosine
warmup_steps: 30
eval_interval: 100
eval_iters: 8
save: runs/shakespeare
save_interval: 100
keep_last: 2
