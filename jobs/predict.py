#!/usr/bin/env python3
"""Predict on Ray Data.

Usage: ray job submit jobs/predict.py RUN INPUT... out=DIR [workers=N] [key=value ...]
"""

import sys

from segcore.cli import convert_to_cli_options, main

main(["predict", "--workers=1", *convert_to_cli_options("predict", sys.argv[1:])])
