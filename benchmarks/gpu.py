"""Run the GPU tests and benchmarks within ten minutes, and print a Markdown table. Needs no Ray, MLflow or boto3.

python benchmarks/gpu.py CAMVID_DIRECTORY [tests] [eager] [commands] [compiled]
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
TOTAL_SECONDS = 590
TIMEOUTS = {"tests": 130, "eager": 110, "commands": 170, "compiled": TOTAL_SECONDS}  # In seconds.
COMPILED_TIMING_SECONDS = 70  # The "compiled" part reserves this long for timing, after compilation.


def print_rows(part: str, data: str, timeout: float) -> None:
    from common import create_temp_workspace
    from gpu_commands import measure_commands
    from gpu_steps import compare_compiled, compare_eager

    with create_temp_workspace() as directory:
        parts = {
            "eager": compare_eager(data),
            "commands": measure_commands(data, directory),
            "compiled": compare_compiled(data, timeout - COMPILED_TIMING_SECONDS),
        }
        for row in parts[part]:
            print(f"| {' | '.join(row)} |", flush=True)


def run_part(part: str, data: str, timeout: float) -> tuple[bool, list[str]]:
    """Run one part in a new process group. Return whether it succeeded, and the table rows that it printed."""
    if part == "tests":
        arguments = [
            "-m",
            "pytest",
            "tests/training/test_gpu.py",
            "-q",
            "-n",
            "6",
            "-p",
            "no:cacheprovider",
            "--tb=short",
        ]
    else:
        arguments = [__file__, data, part, "--timeout", str(timeout)]
    environment = os.environ | {"PYTHONPATH": f"{ROOT}{os.pathsep}{os.environ.get('PYTHONPATH', '')}"}
    with tempfile.TemporaryFile("w+") as output:
        process = subprocess.Popen(
            [sys.executable, *arguments], cwd=ROOT, env=environment, stdout=output, start_new_session=True
        )
        try:
            process.wait(timeout)
        except subprocess.TimeoutExpired:
            print(f"{part} timed out after {timeout:.0f} s.", file=sys.stderr)
        finally:
            if process.returncode is None:
                os.killpg(process.pid, signal.SIGKILL)
        output.seek(0)
        text = output.read()
    print(text, file=sys.stderr, flush=True)
    rows = [line for line in text.splitlines() if line.startswith("| ")]
    if part == "tests":
        summary_line = text.strip().rpartition("\n")[2]
        rows = [f"| The `gpu` tests | {summary_line} | |"]
    return process.wait() == 0, rows


def main(data: str, parts: list[str]) -> None:
    deadline = time.monotonic() + TOTAL_SECONDS
    import torch

    if not torch.cuda.is_available():
        sys.exit("There is no CUDA device.")
    results = {part: run_part(part, data, min(TIMEOUTS[part], deadline - time.monotonic())) for part in parts}
    print(f"{torch.cuda.get_device_name()}, {os.cpu_count()} cores, PyTorch {torch.__version__}\n")
    print("| What | Measured | Target |\n|---|---|---|")
    print(*(row for _, rows in results.values() for row in rows), sep="\n")
    failed_parts = [part for part, (has_succeeded, _) in results.items() if not has_succeeded]
    if failed_parts:
        sys.exit(f"Failed or unfinished: {', '.join(failed_parts)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=os.path.abspath, help="CamVid's raw directory, with train/ and trainannot/")
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(TIMEOUTS)}; by default all")
    parser.add_argument("--timeout", type=float, help=argparse.SUPPRESS)  # Only run_part() passes this.
    options = parser.parse_args()
    if options.timeout:
        print_rows(options.parts[0], options.data, options.timeout)
    else:
        main(options.data, options.parts or list(TIMEOUTS))
