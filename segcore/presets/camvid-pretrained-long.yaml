# Trains an ImageNet MobileNetV3 with a small FPN decoder in under one core-hour. It requires the `pretrained` extra.
data: camvid
model: smp/fpn/timm/mobilenetv3_large_100.ra_in1k
model_args: {decoder_pyramid_channels: 64, decoder_segmentation_channels: 32, decoder_dropout: 0}
# The decoder's output stride is 4, so at the native 360×480 one output pixel would be wider than a pole.
resize: 540x720
steps: 4000
batch_size: 4
crop: 320
lr: 1.5e-3
augment: {scale_min: 0.6, scale_max: 1.2, brightness: 0.35, saturation: 0.35, small_crop_share: 0, paste_share: 0.7}
