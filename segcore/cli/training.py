"""The commands that train models, run sweeps and list their results."""

import time
from typing import Annotated, Any

import typer
import typer.core

import segcore
from segcore.cli.options import DeviceOption, JsonOption, ModelOption, RayOption, StorageArgument
from segcore.cli.output import print_result
from segcore.errors import Failure, format_count

app = typer.Typer()

SettingArguments = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="SETTING",
        help="An optional preset name or YAML file, followed by any number of key=value settings that override it.",
    ),
]


class _TrainCommand(typer.core.TyperCommand):
    """A command whose ``--help`` ends with the list of all settings."""

    def format_epilog(self, ctx: Any, formatter: Any) -> None:
        from segcore.config import reference

        for category, (heading, _) in reference.HEADINGS.items():
            rows = []
            for key, default, description in reference.iter_setting_rows(category):
                text = f"{description.removesuffix('.')}." + (f" [default: {default}]" if default else "")
                rows.append((key, text.replace("`", "")))
            with formatter.section(heading):
                formatter.write_dl(rows)


@app.command(cls=_TrainCommand)
def train(
    arguments: SettingArguments = None,
    as_json: JsonOption = False,
    ray: RayOption = False,
    default_model: Annotated[str | None, typer.Option(hidden=True)] = None,
) -> None:
    """Train a model, or resume the run with the same name.

    \b
    segcore train data=photos/ name=first
    segcore train data=photos/ minutes=10    # train within a time budget
    segcore train name=first                 # resume the run
    segcore train name=first steps=5000      # train the run for longer
    """
    start_time = time.time()  # The setting `minutes` includes the time of the imports below.
    from segcore.config.parsing import parse_setting_arguments, parse_value, read_settings

    base, raw_values = parse_setting_arguments(arguments or [])
    settings = {key: parse_value(key, text) for key, text in raw_values.items()}
    read_settings(base, settings)  # This reports a misspelled key before the slow import of PyTorch.
    from segcore.execution.train import run_training

    result = run_training(base, settings, on_ray=ray, start_time=start_time, default_model=default_model)
    print_result(result, as_json)


@app.command()
def sweep(
    arguments: SettingArguments = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="List the trials without running them. dry_run=true does the same.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Train and compare combinations of settings.

    Takes the settings of the train command, and trains one run for each combination of the listed values. It then
    writes a report on whether their scores differ significantly. Running the same command again resumes the sweep.

    \b
    segcore sweep data=camvid model=dssc-unet,unet seed=0..4 name=study
    segcore sweep data=photos/ folds=5                  # cross-validation
    segcore sweep data=camvid lr=1e-4..1e-2 trials=16   # random search
    """
    from segcore.config.parsing import parse_setting_arguments
    from segcore.sweeps.search_space import parse_choices

    base, raw_values = parse_setting_arguments(arguments or [])
    settings = {key: parse_choices(key, text) for key, text in raw_values.items()}
    settings.setdefault("dry_run", dry_run)
    result = segcore.sweep(base, **settings)
    print_result(result, as_json)
    failed_count = sum(len(group["failed"]) for group in result.get("groups", []))
    if failed_count:
        raise Failure(f"{format_count(failed_count, 'trial')} failed. Run the same command again to retry.")


@app.command()
def report(
    sweep: Annotated[str, typer.Argument(metavar="SWEEP", help="The directory of the sweep, local or s3://.")],
    boundaries: Annotated[
        bool, typer.Option("--boundaries", help="Also compute and compare the boundary IoU of each finished trial.")
    ] = False,
    objects: Annotated[
        bool, typer.Option("--objects", help="Also compute and compare object F1, and detection and false alarm rates.")
    ] = False,
    model: ModelOption = None,
    device: DeviceOption = "auto",
    as_json: JsonOption = False,
) -> None:
    """Write the report of a finished or running sweep."""
    print_result(segcore.report(sweep, boundaries=boundaries, objects=objects, model=model, device=device), as_json)


@app.command()
def runs(storage: StorageArgument = "runs", as_json: JsonOption = False) -> None:
    """List runs with their state, scores and differing settings."""
    from segcore.render import cli_output

    print_result(segcore.list_runs(storage), as_json, cli_output.print_runs)


@app.command()
def models(as_json: JsonOption = False) -> None:
    """List the built-in models with their parameters and FLOPs."""
    from segcore.models.model_summary import summarize_models
    from segcore.render import cli_output

    print_result({"models": summarize_models()}, as_json, cli_output.print_models)
