"""The commands that score, compare and analyze trained models."""

from typing import Annotated

import typer

import segcore
from segcore.cli.options import (
    ClassesOption,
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

app = typer.Typer()

SplitOption = Annotated[
    str | None,
    typer.Option(
        metavar="train|val|test|all",
        help="The split to score. By default, it is val. If --data has no validation split, "
        "the default is every image outside the test split that the run did not train on.",
    ),
]
ThresholdOption = Annotated[
    float | None,
    typer.Option(metavar="T", help="Score the predictions at this probability threshold, as predict applies it."),
]
MinAreaOption = Annotated[
    int | None,
    typer.Option(metavar="PIXELS", help="Remove smaller predicted objects before scoring, as predict does."),
]


@app.command()
def evaluate(
    run: RunArgument,
    data: Annotated[
        str | None, typer.Option(metavar="PATH", help="The dataset to score. By default, it is the run's dataset.")
    ] = None,
    classes: ClassesOption = None,
    split: SplitOption = None,
    threshold: ThresholdOption = None,
    min_area: MinAreaOption = None,
    max_false_alarm_rate: Annotated[
        float | None,
        typer.Option(
            metavar="R",
            help="Select the --threshold and --min-area that detect the most val images, while at most this fraction "
            "of the val images without objects has a predicted object.",
        ),
    ] = None,
    tile: TileOption = None,
    flip: FlipOption = False,
    scales: ScalesOption = "1",
    out: Annotated[
        str | None,
        typer.Option(metavar="DIR", help="The output directory. By default, it is created under RUN/evaluations."),
    ] = None,
    weights: WeightsOption = "best",
    model: ModelOption = None,
    device: DeviceOption = "auto",
    precision: PrecisionOption = "auto",
    as_json: JsonOption = False,
) -> None:
    """Score a run on labeled images: by pixel, by object and by image.

    Also writes an HTML page with the lowest-scoring images and the labels that are most likely to be wrong.
    """
    from segcore.render import cli_output

    result = segcore.evaluate(
        run,
        data=data,
        classes=classes,
        split=split,
        threshold=threshold,
        min_area=min_area,
        max_false_alarm_rate=max_false_alarm_rate,
        tile=tile,
        flip=flip,
        scales=parse_scales(scales),
        out=out or True,
        weights=weights,
        model=model,
        device=device,
        precision=precision,
    )
    print_result(result, as_json, cli_output.print_scores)


@app.command()
def compare(
    runs: Annotated[list[str], typer.Argument(metavar="RUN", help="Two or more runs or checkpoint files.")],
    data: Annotated[
        str | None,
        typer.Option(metavar="PATH", help="The dataset to score. By default, it is the first run's dataset."),
    ] = None,
    classes: ClassesOption = None,
    split: SplitOption = None,
    threshold: ThresholdOption = None,
    min_area: MinAreaOption = None,
    weights: WeightsOption = "best",
    model: ModelOption = None,
    device: DeviceOption = "auto",
    precision: PrecisionOption = "auto",
    as_json: JsonOption = False,
) -> None:
    """Compare runs on the same images.

    For each pair of runs, prints the differences in mIoU, object scores and detection rates with their confidence
    intervals, and the images on which the two differ most.
    """
    from segcore.render import cli_output

    result = segcore.compare(
        runs,
        data=data,
        classes=classes,
        split=split,
        threshold=threshold,
        min_area=min_area,
        weights=weights,
        model=model,
        device=device,
        precision=precision,
    )
    print_result(result, as_json, cli_output.print_comparison)


@app.command()
def heatmap(
    run: RunArgument,
    out: Annotated[str, typer.Option(metavar="FILE.png", help="The output file.")],
    weights: WeightsOption = "best",
) -> None:
    """Plot the connection weights of a dense model.

    For SenseNet and FC-DenseNet, shows how strongly each decoder layer weights each of its inputs.
    """
    from segcore.inference.heatmap import render_heatmap
    from segcore.storage import parse_storage_path
    from segcore.storage.output_signature import write_signed_image

    write_signed_image(parse_storage_path(out), render_heatmap(segcore.load(run, weights=weights, device="cpu")))
    print(f"Wrote {out}")
