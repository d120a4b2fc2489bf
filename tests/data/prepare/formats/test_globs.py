"""Selection of files with the ``images`` and ``masks`` glob patterns."""

import segcore
from tests.fixtures.source_files import count_images_by_split, write_source


def test_globs_support_character_classes_with_tuple_of_sources():
    sources = (write_source({}),)
    manifest = segcore.prepare(sources, "out", images="images/[1-4].png", masks="masks/[!05].png")
    assert sum(count_images_by_split(manifest).values()) == 4
