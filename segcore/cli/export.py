"""The commands that export a trained model for deployment."""

from collections.abc import Mapping
from typing import Annotated, Any

import typer

import segcore
from segcore.cli.options import ClassesOption, JsonOption, ModelOption, RunArgument, WeightsOption
from segcore.cli.output import print_result
from segcore.errors import format_count

app = typer.Typer()


@app.command()
def export(
    run: RunArgument,
    out: Annotated[str, typer.Option(metavar="FILE.onnx", help="The output file.")],
    precision: Annotated[
        str,
        typer.Option(metavar="fp32|fp16|int8", help="The file's precision. int8 is calibrated on training images."),
    ] = "fp32",
    allow_accuracy_loss: Annotated[
        bool,
        typer.Option("--allow-accuracy-loss", help="Write the file even if it loses over one point of mIoU to fp32."),
    ] = False,
    data: Annotated[
        str | None,
        typer.Option(metavar="PATH", help="The data for scoring and calibration. The default is the run's data."),
    ] = None,
    classes: ClassesOption = None,
    weights: WeightsOption = "best",
    model: ModelOption = None,
    as_json: JsonOption = False,
) -> None:
    """Export an ONNX model that accepts images of any size, and measure it."""
    result = segcore.export(
        run,
        out,
        precision=precision,
        allow_accuracy_loss=allow_accuracy_loss,
        data=data,
        classes=classes,
        weights=weights,
        model=model,
    )
    print_result(result, as_json, _print_export_summary)


def _print_export_summary(result: Mapping[str, Any]) -> None:
    height, width = result["latency_image_size"]
    threads = format_count(result["thread_count"], "CPU thread")
    is_fp32 = result["precision"] == "fp32"
    print(f"Wrote {result['file']} ({result['precision']}, {result['size_bytes'] / 1e6:.2f} MB).")
    print(f"Latency: {result['latency_ms']:,.1f} ms for a {height}×{width} image in ONNX Runtime, on {threads}.")
    if result["miou"] is not None:
        comparison = "" if is_fp32 else f" (fp32: {100 * result['fp32_miou']:.1f})"
        print(f"Val mIoU: {100 * result['miou']:.1f}{comparison} on {format_count(result['images'], 'image')}.")
    if is_fp32:
        print(f"Its logits match PyTorch's with a relative difference of at most {result['largest_difference']:.0e}.")
    for note in result["notes"]:
        print(note)
