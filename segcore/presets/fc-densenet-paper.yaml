# Trains FC-DenseNet with the crop training configuration of its paper. docs/papers.md lists the unspecified details.
data: camvid
model: fc-densenet-103
crop: 224
batch_size: 3
epochs: 750
lr: 1e-3
optimizer: {name: rmsprop, weight_decay: 1e-4}
schedule: {name: exponential, factor: 0.995, every_epochs: 1}
loss: {class_weights: none, dice: 0}
settle_statistics: false
augment: {scale_min: 1, scale_max: 1, flip: true, brightness: 0, saturation: 0, small_crop_share: 0}
