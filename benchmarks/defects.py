"""Measure the image-level detection and false alarm rates of the automatic plan on generated parts.

python benchmarks/defects.py metal|fabric [key=value...]
"""

import argparse
from pathlib import Path

from common import create_temp_workspace
from generated_parts import MATERIALS, write_parts

import segcore

# These are the counts of good and defective parts. The test split is balanced, so that both rates are precise.
PART_COUNTS = {"train": (360, 40), "val": (72, 8), "test": (100, 100)}
MAX_FALSE_ALARM_RATE = 0.02


def measure_detection(directory: Path, material_name: str, settings: dict[str, str]) -> None:
    """Train on one material, select the operating point on val, and print its rates on val and test."""
    data = write_parts(directory / "parts", MATERIALS[material_name], PART_COUNTS)
    run = segcore.train(data=data, storage=directory / "runs", precision="fp32", track=False, **settings)["run"]
    point = segcore.evaluate(run, max_false_alarm_rate=MAX_FALSE_ALARM_RATE, precision="fp32")["operating_point"]
    print(f"{material_name}: {point['predict_options']}")
    for split, rates in (("val", point["val"]), ("test", point["test"])):
        print(f"  {split}: {rates}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("material", choices=MATERIALS)
    parser.add_argument("settings", nargs="*", metavar="key=value")
    arguments = parser.parse_args()
    settings = dict(setting.split("=", 1) for setting in arguments.settings)
    with create_temp_workspace() as directory:
        measure_detection(directory, arguments.material, settings)


if __name__ == "__main__":
    main()
