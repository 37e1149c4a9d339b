# ViT-L with the recipe of the MAE paper (arXiv 2111.06377): 4096 images a step on 64 GPUs.
#   torchrun ... -m sat train examples/configs/mae-vit-large.yaml train_data=imagenet/train valid_data=imagenet/val
# On fewer GPUs raise gradient_accumulation_steps, or let the rate follow the smaller batch.
task: mae
model:
  model_class: MAE
  image_size: 224
  patch_size: 16
  num_layers: 24
  hidden_size: 1024
  num_attention_heads: 16
  dec_num_layers: 8
  dec_hidden_size: 512
  dec_num_attention_heads: 16
  mask_ratio: 0.75
  norm_pix_loss: true
train_data: generated-images:4096
crop_area: [0.2, 1.0]
num_workers: 8
batch_size: 64
epochs: 800
base_lr: 1.5e-4  # for each 256 images of a step
adam_beta2: 0.95
weight_decay: 0.05
clip_grad: 0
lr_decay_style: cosine
min_lr: 0
warmup_epochs: 40
bf16: true
eval_interval: 1000
eval_iters: 4
save: runs/mae-vit-large
keep_last: 3
