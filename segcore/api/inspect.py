"""The public function ``segcore.inspect``."""

from segcore.data.contact_sheet import render_dataset_sheet
from segcore.data.dataset import Dataset
from segcore.data.inspection import DatasetSummary, summarize_dataset
from segcore.data.resolve import resolve_dataset
from segcore.planning.defaults import get_default_crop_size
from segcore.storage import StoragePathLike, parse_storage_path
from segcore.storage.output_signature import write_signed_image


def inspect(
    data: StoragePathLike, *, classes: str | None = None, sheet: StoragePathLike | None = None
) -> DatasetSummary:
    """Summarize a dataset: its classes, splits, image sizes and duplicates.

    Args:
        data: A prepared dataset, a raw directory or archive, ``"camvid"`` or ``"demo"``. Raw data is first prepared
            into the node cache.
        classes: For raw data, a class table file or the name of a built-in table.
        sheet: The path of a PNG file to write, with label overlays and augmented training crops.

    Returns:
        The summary that ``segcore inspect --json`` prints, without the key ``sheet``.

    Raises:
        UserError: ``data`` does not exist or cannot be prepared, or ``sheet`` is a file that segcore did not write.

    Example:
        >>> summary = segcore.inspect("shards/", sheet="samples.png")
        >>> train_image_count = summary["splits"]["train"]["images"]
    """
    directory, manifest = resolve_dataset(data, classes)
    dataset = Dataset(directory, manifest, cache_gb=0)
    if sheet:
        write_signed_image(parse_storage_path(sheet), render_dataset_sheet(dataset, get_default_crop_size))
    return summarize_dataset(dataset)
