#!/usr/bin/env python3
"""Train a model on Ray Train. The default model is DSSC-UNet.

Usage: ray job submit jobs/train_dssc.py [PRESET] [key=value ...]
"""

import sys

from segcore.cli import main

main(["train", "--ray", "--default-model=dssc-unet", *sys.argv[1:]])
