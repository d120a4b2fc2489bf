# Trains a wide decoder on the features of a pretrained DINOv2 ViT-B, which encodes upscaled images.
data: camvid
model: dino-unet
model_args: {encoder: vit_base_patch14_dinov2.lvd142m, zoom: 1.5, window: 560, width: 48, fine: true}
steps: 5000
validate_every: 2500
features: frames
