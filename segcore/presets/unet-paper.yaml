# Trains the U-Net baseline of the DSSC-UNet paper, with the same configuration as dssc-paper.
data: cityscapes  # This directory must contain the two official zip files, their contents, or prepared shards.
model: unet
resize: 512x512
crop: 512
batch_size: 8
epochs: 1000
lr: 1e-3
optimizer: {name: adam, weight_decay: 0}
schedule: {name: constant}
loss: {class_weights: none, dice: 0}
augment: {scale_min: 1, scale_max: 1.5, flip: true, brightness: 0.25, saturation: 0.25, small_crop_share: 0}
