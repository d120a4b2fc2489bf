#!/usr/bin/env python3
"""Label images with a teacher on Ray Data, and train a student on Ray Train.

Usage: ray job submit jobs/distill.py RUN IMAGES... [key=value ...]
"""

import sys

from segcore.cli import convert_to_cli_options, main

main(["distill", "--ray", *convert_to_cli_options("distill", sys.argv[1:])])
