"""The commands that apply a trained model to new images and videos."""

from typing import Annotated

import typer

import segcore
from segcore.cli.options import (
    DeviceOption,
    FlipOption,
    JsonOption,
    ModelOption,
    PrecisionOption,
    RunArgument,
    ScalesOption,
    TileOption,
    WeightsOption,
    parse_scales,
)
from segcore.cli.output import print_result
from segcore.errors import Failure, format_count

app = typer.Typer()


@app.command()
def predict(
    run: RunArgument,
    inputs: Annotated[
        list[str], typer.Argument(metavar="INPUT", help="Images, videos, directories or s3:// prefixes.")
    ],
    out: Annotated[str, typer.Option(metavar="DIR", help="The output directory or s3:// prefix.")],
    tile: TileOption = None,
    flip: FlipOption = False,
    scales: ScalesOption = "1",
    overlays: Annotated[
        bool, typer.Option(help="Also write each image or video with its prediction and a legend.")
    ] = True,
    label_ids: Annotated[
        bool,
        typer.Option(
            "--label-ids",
            help="Write the source dataset's label values, such as Cityscapes' labelIds, instead of class indices.",
        ),
    ] = False,
    probabilities: Annotated[
        bool, typer.Option("--probabilities", help="Also write the class probabilities and a confidence map.")
    ] = False,
    threshold: Annotated[
        float | None,
        typer.Option(
            metavar="PROBABILITY",
            help="With two classes, the minimum probability for predicting the positive class. "
            "With more classes, pixels with a lower confidence get the label 255.",
        ),
    ] = None,
    min_area: Annotated[
        int,
        typer.Option(
            metavar="PIXELS",
            help="Replace connected components with fewer pixels by the background class, or by 255 if there is none.",
        ),
    ] = 0,
    format: Annotated[
        str,
        typer.Option(
            metavar="png|labelme|coco|geojson", help="Write masks, or polygons in the LabelMe, COCO or GeoJSON format."
        ),
    ] = "png",
    workers: Annotated[
        int | None, typer.Option(metavar="N", help="Predict on Ray with this many workers, each with its own model.")
    ] = None,
    cpus: Annotated[
        float | None,
        typer.Option(metavar="N", help="The CPU cores per Ray worker. By default, the cores are divided evenly."),
    ] = None,
    gpus: Annotated[float, typer.Option(metavar="FRACTION", help="The fraction of a GPU per Ray worker.")] = 1,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Also replace files that segcore did not write, or that were edited.")
    ] = False,
    weights: WeightsOption = "best",
    model: ModelOption = None,
    device: DeviceOption = "auto",
    precision: PrecisionOption = "auto",
    as_json: JsonOption = False,
) -> None:
    """Predict masks or polygons for images and videos.

    Running the same command again resumes it, and skips the outputs that are up to date.
    """
    result = segcore.predict(
        run,
        inputs,
        out,
        tile=tile,
        flip=flip,
        scales=parse_scales(scales),
        overlays=overlays,
        label_ids=label_ids,
        probabilities=probabilities,
        threshold=threshold,
        min_area=min_area,
        format=format,
        workers=workers,
        cpus=cpus,
        gpus=gpus,
        overwrite=overwrite,
        weights=weights,
        model=model,
        device=device,
        precision=precision,
    )
    print_result(result, as_json)

    up_to_date_count = result["kept"]
    total_count = len(result["masks"])
    for video in result["videos"].values():  # The message counts the frames of a video, and not the video itself.
        total_count += video["frames"] - 1
        up_to_date_count += video["kept"] - (video["kept"] == video["frames"])
    written_count = total_count - up_to_date_count
    message = f"Wrote {format_count(written_count, 'mask' if format == 'png' else 'annotation')} to {out}"
    if up_to_date_count:
        message += f"; {up_to_date_count:,} already up to date"
    print(message)
    for video in result["videos"].values():
        if video["overlay"]:
            print(f"Overlay video: {video['overlay']}")
    if result["failed"]:
        failed_files = format_count(len(result["failed"]), "file")
        raise Failure(f"{failed_files} could not be processed. See {out.rstrip('/')}/failed.csv.")
