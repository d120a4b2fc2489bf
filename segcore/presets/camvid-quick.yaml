# Trains a usable model from scratch in about three minutes on two CPU cores.
data: camvid
model: quick-unet
steps: 1000
# This network has a large receptive field, so it learns more from a few large crops than from many small ones.
batch_size: 4
crop: 224
augment: {small_crop_share: 0}
