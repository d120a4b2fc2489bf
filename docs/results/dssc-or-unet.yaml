# DSSC-UNet versus U-Net on thin structures, at quarter width, with segcore's training defaults.
# Pass data=MEMBRANE (see docs/results.md).
model_args: {width: 8}
crop: 96
batch_size: 4
steps: 2000
augment: {scale_min: 0.8, scale_max: 1.25, unscaled_share: 0.5, flip_vertical: true, turn: true, small_crop_share: 0.8}
validate_every: 1000
score_train: false
sweep:
  model: [dssc-unet, unet]
  seed: 0..14
