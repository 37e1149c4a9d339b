# Teaches a small chat model to answer briefly, as a ship's captain would. From the repository's root:
#   sat data examples/configs/chat-lora.yaml
#   sat train examples/configs/chat-lora.yaml
#   sat chat runs/chat-lora
# The chats are model-written. For your own, add train_data=FILE valid_data=FILE.
model: HuggingFaceTB/SmolLM2-135M-Instruct
mixins:
  lora: {class: LoraMixin, r: 8, lora_alpha: 16}
train_data: examples/data/chats.jsonl
valid_data: examples/data/chats-valid.jsonl
seq_length: 256
batch_size: 4
epochs: 3
lr: 2e-3
warmup_steps: 3
save: runs/chat-lora
