"""The result of a shard task. It is stored beside the shards as a receipt, so that ``prepare`` can resume."""

from pydantic import BaseModel, Field

from segcore.data.input_record import InputRecord
from segcore.data.manifest import IMAGE_DIGEST_LENGTH, Shard, ShardStatistics
from segcore.data.prepare.band_statistics import ImageStatistics
from segcore.data.shards import SHARD_SUFFIX

RECEIPT_SUFFIX = f"{SHARD_SUFFIX}.receipt"


class SampleMetadata(BaseModel, serialize_by_alias=True, validate_by_name=True):
    """Everything about one converted sample that the manifest is built from."""

    name: str
    size: tuple[int, int]
    image_digest: str
    label_digest: str
    group: str | None
    pixel_counts: dict[int, int] = Field(alias="pixels")  # By label, including IGNORE_INDEX.
    occluded_pixel_counts: dict[int, int] = Field(alias="covered")  # By label, the pixels that another class covers.
    image_statistics: ImageStatistics = Field(alias="levels")
    statistics: ShardStatistics
    input_record: InputRecord = Field(alias="record")
    is_reoriented: bool = Field(alias="turned")  # The image was rotated or flipped according to its EXIF tag.
    is_new: bool = True  # False for a sample that is copied from prepared data.

    @property
    def image_key(self) -> str:
        """The digest prefix that identifies the image in a manifest."""
        return self.image_digest[:IMAGE_DIGEST_LENGTH]


class SplitRows(BaseModel):
    """The samples of one task that belong to one split."""

    split: str
    rows: list[SampleMetadata] = []
    shard: Shard | None = None  # Set once the shard is written.


class ShardTaskResult(BaseModel, serialize_by_alias=True, validate_by_name=True):
    """The shards that a task wrote, or the problems that prevented them from being written."""

    parts: list[SplitRows]
    problems: list[str]
    empty_tile_count: int = Field(default=0, alias="empty")  # Skipped tiles, in which no pixel has data and a label.
