"""The commands that prepare and inspect datasets."""

from contextlib import ExitStack
from typing import Annotated

import typer

import segcore
from segcore.cli.options import ClassesOption, JsonOption, RayOption
from segcore.cli.output import print_result
from segcore.runtime.environment import get_cache_directory

app = typer.Typer()


@app.command()
def prepare(
    sources: Annotated[
        list[str],
        typer.Argument(metavar="SOURCE", help="Directories, archives or s3:// prefixes, or camvid or demo."),
    ],
    dest: Annotated[str, typer.Argument(metavar="DEST", help="The output directory or s3:// prefix for the shards.")],
    classes: ClassesOption = None,
    resize: Annotated[str | None, typer.Option(metavar="HxW", help="Resize the training images to this size.")] = None,
    images: Annotated[
        str | None, typer.Option(metavar="GLOB", help="Select the image files, such as 'photos/**'.")
    ] = None,
    masks: Annotated[
        str | None, typer.Option(metavar="GLOB", help="Select the mask files or the polygon annotation files.")
    ] = None,
    unlabelled: Annotated[
        str | None,
        typer.Option(metavar="skip|background", help="Skip the images without labels, or label them as background."),
    ] = None,
    val_share: Annotated[
        float | None,
        typer.Option(
            metavar="FRACTION",
            help="The fraction of images to hold out if the source has no validation split. By default, it is 0.2.",
        ),
    ] = None,
    group_by: Annotated[
        str | None,
        typer.Option(
            metavar="folder|file|REGEX",
            help="Keep images in the same split if they have the same directory, source file or match in their path.",
        ),
    ] = None,
    resplit: Annotated[
        bool, typer.Option("--resplit", help="Pool the splits of the source, and generate new ones.")
    ] = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace a different dataset at DEST.")] = False,
    ray: RayOption = False,
) -> None:
    """Convert labeled images to training shards.

    The labels can be masks or polygons. If one of the sources is a prepared dataset, the others are added to it.
    """
    from segcore.runtime.threads import TaskRunner, map_in_threads

    with ExitStack() as stack:
        run_tasks: TaskRunner = map_in_threads
        if ray:
            from segcore.cluster.tasks import open_ray_task_runner

            run_tasks = stack.enter_context(open_ray_task_runner())
        segcore.prepare(
            tuple(sources),
            dest,
            classes=classes,
            resize=resize,
            images=images,
            masks=masks,
            unlabelled=unlabelled,
            val_share=val_share,
            group_by=group_by,
            resplit=resplit,
            overwrite=overwrite,
            run_tasks=run_tasks,
        )


@app.command()
def inspect(
    data: Annotated[str, typer.Argument(metavar="DATA", help="A prepared dataset, a raw directory, camvid or demo.")],
    classes: ClassesOption = None,
    sheet: Annotated[
        str | None,
        typer.Option(metavar="FILE.png", help="The path of the contact sheet. By default, it is written to the cache."),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Summarize a dataset.

    Prints the image counts, image sizes, class frequencies and duplicates, and writes a contact sheet, which is a
    grid of sample images with their labels.
    """
    from segcore.render import cli_output

    sheet = sheet or str(get_cache_directory() / "contact-sheet.png")
    summary = segcore.inspect(data, classes=classes, sheet=sheet)
    print_result({**summary, "sheet": sheet}, as_json, cli_output.print_dataset_summary)
