# The two learning rates of the DSSC-UNet paper, with its optimizer and loss. As in the paper, 1e-5 trains five times as long.
# Pass data=MEMBRANE (see docs/results.md).
model_args: {width: 8}
crop: 64
batch_size: 4
optimizer: {name: adam}
schedule: {name: constant}
loss: {class_weights: none, dice: 0}
augment: {scale_min: 0.8, scale_max: 1.25, unscaled_share: 0.5, flip_vertical: true, turn: true, small_crop_share: 0}
validate_every: 1200
score_train: false
sweep:
  model: [dssc-unet, unet]
  together:
    - {lr: 1e-3, steps: 2400}
    - {lr: 1e-5, steps: 12000}
  seed: 0..4
