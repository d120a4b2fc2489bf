# Trains SenseNet with the configuration of its paper. docs/papers.md lists the unspecified details.
# The last fifth of the run is the paper's fine-tuning on four corner crops per image. Score with `evaluate --tile 224`.
data: camvid
model: sensenet-abc
crop: 224
batch_size: 2
epochs: 150
lr: 1e-3
optimizer: {name: rmsprop, weight_decay: 1e-4}
schedule: {name: exponential, factor: 0.94, every_epochs: 3}
loss: {class_weights: median-frequency, keep_areas: 0, dice: 0}
settle_statistics: false
augment:
  scale_min: 0.75
  scale_max: 1.5
  flip: true
  brightness: 0
  saturation: 0
  small_crop_share: 0
  corner_crop_share: 0.2
