"""The Markdown descriptions that MLflow shows at the top of a run's page."""


def format_run_description(
    best_step: int, best_miou: float, final_step: int, final_miou: float, leaked_image_count: int | None
) -> str:
    """Describe a finished run. ``leaked_image_count`` is the number of val images that were used for training."""
    paragraphs = [
        f"**Best weights** (step {best_step:,}): val mIoU {100 * best_miou:.1f}. The saved model, `best_miou`, "
        "`scores.json`, `predictions.png` and `confusion_matrix.png` come from these weights.",
        f"**Final weights** (step {final_step:,}): val mIoU {100 * final_miou:.1f}. "
        "`final_miou` and the last value of each `val_*` metric come from these weights.",
    ]
    if leaked_image_count:
        paragraphs.append(
            f"**{leaked_image_count:,} of the val images were used for training**, which inflates these scores."
        )
    return "\n\n".join(paragraphs)


def format_sweep_description(report_markdown: str, caveat_count: int, report_url: str) -> str:
    """Describe a sweep with a link to its report, the report's verdict, and its caveats.

    MLflow shows only the first few lines of a description, so the rest of the report is omitted.
    """
    verdict, *paragraphs = report_markdown.split("\n\n")
    caveats = paragraphs[:caveat_count]
    return "\n\n".join([f"[Open the report]({report_url}). {verdict}", *caveats])
