"""Multipart uploads to a local S3 server."""

import numpy as np

from segcore.storage import parse_storage_path, s3


def test_large_object_is_uploaded_in_parts(bucket, monkeypatch):
    monkeypatch.setattr(s3, "UPLOAD_PART_BYTES", 5 << 20)
    content = np.random.default_rng(0).bytes(11 << 20)
    path = parse_storage_path(f"{bucket}/large")
    path.write(content)
    assert path.read() == content
    # The ETag of a multipart upload ends with its part count.
    assert path.stat().version_tag.strip('"').endswith("-3")
