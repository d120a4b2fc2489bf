"""The arguments and options that several commands share."""

from typing import Annotated

import typer

from segcore.errors import UserError

RunArgument = Annotated[
    str,
    typer.Argument(
        metavar="RUN",
        help="A run directory (local or s3://), a checkpoint file, or a sweep, whose best group is averaged.",
    ),
]
StorageArgument = Annotated[
    str, typer.Argument(metavar="STORAGE", help="The local directory or s3:// prefix that contains the runs.")
]

JsonOption = Annotated[
    bool, typer.Option("--json", help="Print the result to stdout as JSON, and all other output to stderr.")
]
RayOption = Annotated[bool, typer.Option("--ray", help="Run on Ray, as the scripts in jobs/ do.")]
ClassesOption = Annotated[
    str | None,
    typer.Option(
        metavar="FILE",
        help="The class table for raw data: a file, or one of camvid-11, camvid-32, cityscapes and voc.",
    ),
]

# These options control how a run is loaded.
WeightsOption = Annotated[
    str,
    typer.Option(metavar="best|latest", help="Use the checkpoint with the best validation score, or the latest one."),
]
ModelOption = Annotated[
    str | None, typer.Option(metavar="FILE.py:NAME", help="The code of the custom model, if the run used one.")
]
DeviceOption = Annotated[str, typer.Option(metavar="auto|cpu|cuda|cuda:N", help="The device to run on.")]
PrecisionOption = Annotated[
    str, typer.Option(metavar="auto|fp32|bf16|fp16", help="The numeric precision. auto selects the device's fastest.")
]

# These options control inference.
TileOption = Annotated[
    int | None,
    typer.Option(
        metavar="PIXELS",
        help="Predict in overlapping tiles of this size. By default, only images above 2.2 megapixels are tiled.",
    ),
]
FlipOption = Annotated[
    bool, typer.Option("--flip", help="Average the predictions for the image and its horizontal flip.")
]
ScalesOption = Annotated[
    str, typer.Option(metavar="LIST", help="Average the predictions at these image scales, such as 0.75,1,1.25.")
]


def parse_scales(text: str) -> list[float]:
    try:
        return [float(scale) for scale in text.split(",")]
    except ValueError as error:
        raise UserError(f"--scales {text} is invalid: it must be a list of numbers, such as 0.75,1,1.25.") from error
