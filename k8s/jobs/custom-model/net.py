"""An example of a custom model. Replace this file with your own."""

from torch import nn


class Net(nn.Sequential):
    """Maps ``[N, 3, H, W]`` images to logits at half resolution, which segcore upsamples."""

    def __init__(self, num_classes: int, width: int = 32) -> None:
        super().__init__(
            nn.Conv2d(3, width, 3, stride=2, padding=1),
            nn.BatchNorm2d(width),
            nn.ReLU(),
            nn.Conv2d(width, width, 3, padding=2, dilation=2),
            nn.BatchNorm2d(width),
            nn.ReLU(),
            nn.Conv2d(width, num_classes, 1),
        )
