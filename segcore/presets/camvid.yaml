# Trains from scratch in about 100 minutes on two CPU cores. docs/results.md has its scores.
data: camvid
model: quick-unet
model_args: {width: 48, fine: true, instance_norm: true, coarse_loss: true}
steps: 19000
validate_every: 2000
batch_size: 6
crop: 320x448
lr: 5.0e-3
optimizer: {weight_decay: 0.12, band: 96}
augment:
  scale_min: 0.65
  scale_max: 1.5
  unscaled_share: 0.4
  rotate: 6
  brightness: 0.4
  saturation: 0.4
  contrast: 0.3
  colour: 0.12
  noise: 0.02
  small_crop_share: 0.9
  small_crop_side: 0.58
  paste_share: 0.7
