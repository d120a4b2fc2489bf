"""Measures the CPU time per frame and the peak memory of ``predict``, for a short video and then a longer one.

Usage: python benchmarks/video.py RUN IMAGE_DIRECTORY OUTPUT_DIRECTORY
"""

import resource
import sys
import time
from itertools import cycle, islice
from pathlib import Path

import av
from PIL import Image

import segcore

FRAME_COUNTS = (50, 300)


def write_video(path: Path, image_paths: list[Path], frame_count: int) -> None:
    width, height = Image.open(image_paths[0]).size
    with av.open(path, "w") as container:
        stream = container.add_stream("h264", rate=25, width=width, height=height, options={"preset": "ultrafast"})
        for image_path in islice(cycle(image_paths), frame_count):
            container.mux(stream.encode(av.VideoFrame.from_image(Image.open(image_path))))
        container.mux(stream.encode())


def main(run: str, image_directory: str, output_directory: str) -> None:
    Path(output_directory).mkdir(parents=True)
    for frame_count in FRAME_COUNTS:
        path = Path(output_directory, f"{frame_count}.mp4")
        write_video(path, sorted(Path(image_directory).iterdir()), frame_count)
        for phase in ("first call", "repeated call"):
            start_seconds = time.process_time()
            segcore.predict(run, path, Path(output_directory, "predictions"))
            milliseconds = 1000 * (time.process_time() - start_seconds) / frame_count
            peak_megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
            print(f"{frame_count} frames, {phase}: {milliseconds:.1f} ms per frame, peak RSS {peak_megabytes:.0f} MB")


if __name__ == "__main__":
    main(*sys.argv[1:])
