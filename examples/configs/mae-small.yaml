# A small MAE from scratch, in under ten minutes on two CPU cores:
#   sat train examples/configs/mae-small.yaml train_data=photos/train valid_data=photos/val
# Without train_data it learns from generated pictures. Look at runs/mae-small/reconstructions.
task: mae
model:
  model_class: MAE
  image_size: 64
  patch_size: 8
  num_layers: 4
  hidden_size: 128
  num_attention_heads: 4
  dec_num_layers: 2
  dec_hidden_size: 96
  dec_num_attention_heads: 3
  mask_ratio: 0.75
  norm_pix_loss: false
  init_method_std: 0.06
train_data: generated-images:200
batch_size: 32
epochs: 400
base_lr: 1.2e-2  # for each 256 images of a step
adam_beta2: 0.95
weight_decay: 0.05
lr_decay_style: cosine
min_lr: 0
warmup_epochs: 20
log_interval: 50
save: runs/mae-small
save_interval: 500
keep_last: 2
