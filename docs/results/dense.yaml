# SenseNet's two skip connections versus FC-DenseNet, at full size, with segcore's training defaults.
# Pass data=MEMBRANE (see docs/results.md).
crop: 64
batch_size: 3
steps: 900
augment: {scale_min: 0.8, scale_max: 1.25, unscaled_share: 0.5, flip_vertical: true, turn: true, small_crop_share: 0}
validate_every: 900
score_train: false
sweep:
  together:
    - {model: sensenet-78, model_args: {skip: bottleneck}}
    - {model: sensenet-78, model_args: {skip: full}}
    - {model: fc-densenet-56, model_args: {skip: full}}
  seed: 0..4
