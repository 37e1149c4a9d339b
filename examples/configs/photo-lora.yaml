# Teaches SmolVLM to caption photos in one manner. From the repository's root, with a folder for each class in each part:
#   python examples/caption_photos.py PHOTOS/train runs/photos/train.jsonl
#   python examples/caption_photos.py PHOTOS/val runs/photos/valid.jsonl
#   sat train examples/configs/photo-lora.yaml
#   sat chat runs/photo-lora --image PHOTO
model: HuggingFaceTB/SmolVLM-256M-Instruct
mixins:
  lora: {class: LoraMixin, r: 8, lora_alpha: 16}
image_processor: {do_image_splitting: false}    # one tile of 64 tokens for a photo, in place of up to 17
train_data: runs/photos/train.jsonl
valid_data: runs/photos/valid.jsonl
batch_size: 4
train_iters: 10
lr: 2e-3
warmup_steps: 2
log_interval: 1
eval_interval: 5
save: runs/photo-lora
