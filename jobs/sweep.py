#!/usr/bin/env python3
"""Run a sweep on Ray Tune.

Usage: ray job submit jobs/sweep.py [PRESET] [key=a,b ...]
"""

import sys

from segcore.cli import main

main(["sweep", *sys.argv[1:]])
