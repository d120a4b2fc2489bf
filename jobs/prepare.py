#!/usr/bin/env python3
"""Prepare a dataset on all CPUs of a Ray cluster.

Usage: ray job submit jobs/prepare.py SOURCE DEST [classes=FILE] [resize=HxW]
"""

import sys

from segcore.cli import convert_to_cli_options, main

main(["prepare", "--ray", *convert_to_cli_options("prepare", sys.argv[1:])])
