# DSSC-UNet versus U-Net on CamVid, at half width and half image size, with segcore's training defaults.
data: camvid
shrink: 2
crop: 144
batch_size: 4
steps: 3200
augment: {scale_min: 0.8, scale_max: 1.25, unscaled_share: 0.5}
validate_every: 800
score_train: false
sweep:
  model: [dssc-unet-small, unet-small]
  seed: 0..4
