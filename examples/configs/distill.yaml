# A new GPT-2 of 7 million parameters learns from gpt2:
#   sat train examples/configs/distill.yaml train_data=wiki.valid.raw
# Without train_data it learns on generated tokens, which only shows that it runs.
task: distill
teacher: gpt2
model:
  model_class: GPT2Model
  num_layers: 2
  hidden_size: 128
  num_attention_heads: 4
  max_sequence_length: 128
  tie_word_embeddings: true
tokenizer: gpt2
train_data: generated
split: 95,5
seq_length: 128
batch_size: 2
train_iters: 160
lr: 2e-3
adam_beta2: 0.95
warmup_steps: 10
eval_interval: 160
eval_iters: 8
save: runs/distill
