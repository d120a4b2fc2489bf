"""Reading CVAT's XML annotations."""

import numpy as np

import segcore
from tests.fixtures.annotations import HEIGHT, SQUARE, TRIANGLE, WIDTH, rasterize_with_pycocotools
from tests.fixtures.samples import read_prepared_samples
from tests.fixtures.source_files import write_file, write_images

DOCUMENT = f"""<?xml version="1.0" encoding="utf-8"?><annotations><version>1.1</version>
    <meta><task><labels><label><name>pear</name><color>#102030</color></label>
    <label><name>R&amp;D</name></label></labels></task></meta>
    <image id="0" name="a.jpg" width="{WIDTH}" height="{HEIGHT}">
    <box label="R&amp;D" xtl="15" ytl="15" xbr="30" ybr="30" z_order="1"/>
    <polygon label="pear" points="5.2,4.7;40.1,8.3;20.6,33.9" z_order="0"/>
    <mask label="pear" rle="1, 2, 2, 1" left="0" top="38" width="3" height="2" z_order="0"/>
    <polyline label="pear" points="0,0;9,9" z_order="0"/></image></annotations>"""


def test_z_order_colors_and_rle_masks_are_read():
    write_images("images/a.jpg")
    write_file("annotations.xml", DOCUMENT)
    manifest = segcore.prepare("in", "out")
    expected_mask = np.where(rasterize_with_pycocotools(SQUARE), 2, rasterize_with_pycocotools(TRIANGLE))
    expected_mask[38:, :3] = [[0, 1, 1], [0, 0, 1]]
    np.testing.assert_array_equal(read_prepared_samples("out")["images/a.jpg"].mask, expected_mask)
    assert manifest.names == ["background", "pear", "R&D"]
    assert manifest.classes[1].colour == (16, 32, 48)
    assert any("1 polyline" in note for note in manifest.notes)
