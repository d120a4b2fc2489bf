# Trains an ImageNet ResNet-18 with a small FPN decoder. It requires the `pretrained` extra.
data: camvid
model: smp/fpn/timm/resnet18.a1_in1k
model_args: {decoder_pyramid_channels: 64, decoder_segmentation_channels: 32, decoder_dropout: 0}
steps: 1000
batch_size: 4
crop: 224
augment: {small_crop_share: 0}
