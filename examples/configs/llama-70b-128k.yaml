# A model of LLaMA 3 70B's shape at 128k tokens, for planning. It has never been trained.
#   sat train examples/configs/llama-70b-128k.yaml --dry-run --ranks 64 --memory-gb 80
# To train real weights, set model to their name or folder, and train_data to your files.
model:
  model_class: LLaMAModel
  num_layers: 80
  hidden_size: 8192
  inner_hidden_size: 28672
  num_attention_heads: 64
  num_multi_query_heads: 8
  use_bias: false
  vocab_size: 128256
train_data: generated
seq_length: 131072
batch_size: 1
bf16: true
