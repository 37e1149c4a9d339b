# A linear probe on the published MAE's encoder, for folders with a subfolder for each class:
#   sat train examples/configs/mae-probe.yaml train_data=photos/train valid_data=photos/val
task: classify
model: facebook/vit-mae-base  # or a run's folder
probe: true
augment: false  # so the encoder reads each image once
train_data: generated-images:64
batch_size: 8
epochs: 20
lr: 3e-3
min_lr: 0
log_interval: 100
eval_iters: 0
save: runs/mae-probe
