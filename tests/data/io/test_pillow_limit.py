"""Importing the image decoder has no effect on Pillow's settings in the host process."""

import subprocess
import sys


def test_import_keeps_pillow_pixel_limit():
    program = "import segcore.data.io.images, PIL.Image; assert PIL.Image.MAX_IMAGE_PIXELS"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
