"""The command that trains a student from a teacher and unlabeled images."""

import os
import re
import time
from typing import Annotated

import typer

from segcore.cli.options import JsonOption, RayOption
from segcore.cli.output import print_result

app = typer.Typer()


def _is_setting(argument: str) -> bool:
    """Return whether ``argument`` is a ``key=value`` setting, and not a path such as ``camera=2/``."""
    return bool(re.match(r"[\w.-]+=", argument)) and not os.path.exists(argument)


@app.command()
def distill(
    run: Annotated[str, typer.Argument(metavar="RUN", help="The teacher's run directory, local or s3://.")],
    arguments: Annotated[
        list[str],
        typer.Argument(
            metavar="IMAGES... [SETTING]...",
            help="Unlabeled images, videos, directories or s3:// prefixes, and key=value settings as for train.",
        ),
    ],
    views: Annotated[
        int | None,
        typer.Option(
            metavar="1|2|3|6",
            help="The number of flipped and rescaled views that the teacher averages. By default, as many as fit.",
        ),
    ] = None,
    min_confidence: Annotated[
        float, typer.Option(metavar="PROBABILITY", help="Ignore the pixels that the teacher is less confident about.")
    ] = 0.8,
    frame_step: Annotated[
        int | None,
        typer.Option(metavar="N", help="Take every Nth frame of a video. By default, up to 1,000 frames are taken."),
    ] = None,
    teacher_model: Annotated[
        str | None, typer.Option(metavar="FILE.py:NAME", help="The code of the teacher, if it is a custom model.")
    ] = None,
    as_json: JsonOption = False,
    ray: RayOption = False,
) -> None:
    """Train a small model with a run's labels on unlabeled images.

    The run labels the images once. A new run then trains on those labels and on the true ones, and is compared with its
    teacher. Running the same command again resumes it.

    \b
    segcore distill runs/first unlabeled/ name=small
    segcore distill runs/first clip.mp4 minutes=30    # the time includes the labeling
    segcore distill runs/first unlabeled/ model=auto  # self-training, for accuracy
    """
    start_time = time.time()  # The setting `minutes` includes the time of the imports below.
    from segcore.config.parsing import parse_setting_arguments, parse_value, read_settings

    images = [argument for argument in arguments if not _is_setting(argument)]
    _, raw_values = parse_setting_arguments(filter(_is_setting, arguments))
    settings = {key: parse_value(key, text) for key, text in raw_values.items()}
    read_settings(None, settings)  # This reports a misspelled key before the slow import of PyTorch.
    from segcore.distillation.distill import run_distillation
    from segcore.distillation.labeling_plan import LabelingOptions

    options = LabelingOptions(views, min_confidence, frame_step)
    result = run_distillation(
        run, images, settings, options, teacher_model=teacher_model, on_ray=ray, start_time=start_time
    )
    print_result(result, as_json)
