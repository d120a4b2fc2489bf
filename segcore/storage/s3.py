"""Paths on S3 and on S3-compatible object stores. boto3 is imported on first use."""

from __future__ import annotations

import base64
import hashlib
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

import tenacity

from segcore.errors import Failure, UserError
from segcore.storage.base import Entry, StoragePath

logger = logging.getLogger(__name__)

UPLOAD_PART_BYTES = 512 << 20
# Requests are retried for one of these durations, depending on whether the server has ever responded.
FIRST_CONTACT_TIMEOUT_SECONDS = 2
OUTAGE_TIMEOUT_SECONDS = 900
_OUTAGE_LOG_ATTEMPT = 3
_TRANSIENT_ERROR_CODES = ("RequestTimeout", "BadDigest", "OperationAborted")

_has_s3_responded = False


def mark_s3_reachable() -> None:
    """Record that the S3 server exists, so that later connection errors are retried as an outage."""
    global _has_s3_responded
    _has_s3_responded = True


class _TransientS3Error(Exception):
    """S3 did not respond, or responded that it is temporarily unavailable."""


@cache
def _get_s3_client(use_long_timeout: bool) -> Any:
    import boto3
    from botocore.config import Config

    config = Config(
        connect_timeout=60 if use_long_timeout else 3,  # This also limits each socket write of a request.
        read_timeout=60,
        retries={"total_max_attempts": 1},
        max_pool_connections=64,
        # Google Cloud Storage and other stores reject boto3's AWS-specific checksums. Uploads carry an MD5 instead.
        request_checksum_calculation="when_required",
        response_checksum_validation="when_required",
    )
    return boto3.Session().client("s3", config=config)


def _compute_md5(content: bytes) -> str:
    return base64.b64encode(hashlib.md5(content, usedforsecurity=False).digest()).decode()


@dataclass(frozen=True)
class S3Path(StoragePath):
    """An object or a prefix. The credentials and the endpoint come from ``AWS_*`` variables and are never stored.

    A server that has never responded probably has a wrong address, which is reported within seconds. A server that
    has responded before is probably restarting, so its requests are retried for ``OUTAGE_TIMEOUT_SECONDS``.
    """

    bucket: str
    key: str

    def __str__(self) -> str:
        return f"s3://{self.bucket}/{self.key}".rstrip("/")

    def __truediv__(self, relative_path: str) -> S3Path:
        return S3Path(self.bucket, f"{self.key}/{relative_path}".lstrip("/"))

    @property
    def parent(self) -> S3Path:
        return S3Path(self.bucket, self.key.rpartition("/")[0])

    @property
    def _prefix(self) -> str:
        return f"{self.key}/".lstrip("/")

    def stat(self) -> Entry:
        # The response to HEAD has no body, so it cannot distinguish a missing key from a missing bucket.
        page = self._call_with_retries(
            lambda client: client.list_objects_v2(Bucket=self.bucket, Prefix=self.key, MaxKeys=1)
        )
        for item in page.get("Contents", []):
            if item["Key"] == self.key:
                return Entry(self.name, item["Size"], item["ETag"])
        raise FileNotFoundError(str(self))

    def read(self, start: int = 0, length: int | None = None) -> bytes:
        arguments = {"Bucket": self.bucket, "Key": self.key}
        if length:
            arguments["Range"] = f"bytes={start}-{start + length - 1}"
        elif start:
            arguments["Range"] = f"bytes={start}-"
        return self._call_with_retries(lambda client: client.get_object(**arguments)["Body"].read())

    def write(self, content: bytes) -> None:
        if not _has_s3_responded:
            self.is_file()  # An upload needs the long timeout, so check the address with the short one first.
        if len(content) > UPLOAD_PART_BYTES:
            self._upload_multipart(content)
        else:
            self._call_object_api("put_object", Body=content, ContentMD5=_compute_md5(content))

    def _upload_multipart(self, content: bytes) -> None:
        """Upload ``content`` in parts, because AWS rejects a single request of more than 5 GB."""
        upload_id = self._call_object_api("create_multipart_upload")["UploadId"]
        try:
            parts = []
            for part_number, start in enumerate(range(0, len(content), UPLOAD_PART_BYTES), 1):
                body = content[start : start + UPLOAD_PART_BYTES]
                response = self._call_object_api(
                    "upload_part", UploadId=upload_id, PartNumber=part_number, Body=body, ContentMD5=_compute_md5(body)
                )
                parts.append({"PartNumber": part_number, "ETag": response["ETag"]})
            self._call_object_api("complete_multipart_upload", UploadId=upload_id, MultipartUpload={"Parts": parts})
        except (UserError, KeyboardInterrupt):  # A Failure means an outage, during which the abort would fail too.
            self._call_object_api("abort_multipart_upload", UploadId=upload_id)
            raise

    def delete(self) -> None:
        self._call_object_api("delete_object")

    def walk(self) -> Iterator[Entry]:
        prefix = self._prefix

        def list_entries(client: Any) -> list[Entry]:
            return [
                Entry(item["Key"].removeprefix(prefix), item["Size"], item["ETag"])
                for item in self._iter_listing(client, "Contents")
                if not item["Key"].endswith("/")
            ]

        return iter(self._call_with_retries(list_entries))

    def list_directories(self) -> list[str]:
        items = self._call_with_retries(
            lambda client: list(self._iter_listing(client, "CommonPrefixes", Delimiter="/"))
        )
        return [item["Prefix"].removeprefix(self._prefix).removesuffix("/") for item in items]

    def _iter_listing(self, client: Any, field: str, **arguments: str) -> Iterator[dict[str, Any]]:
        """Yield the items in ``field`` of every page of this prefix's listing."""
        paginator = client.get_paginator("list_objects_v2")
        for page in paginator.paginate(Bucket=self.bucket, Prefix=self._prefix, **arguments):
            yield from page.get(field, [])

    def _call_object_api(self, method: str, **arguments: Any) -> Any:
        """Call the boto3 client's ``method`` on this object, with retries."""
        return self._call_with_retries(
            lambda client: getattr(client, method)(Bucket=self.bucket, Key=self.key, **arguments)
        )

    def _call_with_retries[T](self, request: Callable[[Any], T]) -> T:
        """Return ``request(client)``, retrying transient errors with exponential backoff."""
        timeout_minutes = OUTAGE_TIMEOUT_SECONDS // 60

        def log_outage(state: tenacity.RetryCallState) -> None:
            if _has_s3_responded and state.attempt_number == _OUTAGE_LOG_ATTEMPT:
                logger.info(f"S3 is not responding for {self}; retrying for up to {timeout_minutes} minutes.")

        timeout_seconds = OUTAGE_TIMEOUT_SECONDS if _has_s3_responded else FIRST_CONTACT_TIMEOUT_SECONDS
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(_TransientS3Error),
            wait=tenacity.wait_exponential(multiplier=0.25, max=3),
            stop=tenacity.stop_after_delay(timeout_seconds),
            before_sleep=log_outage,
            reraise=True,
        )
        try:
            result = retrying(self._call_once, request)
        except _TransientS3Error as error:
            if _has_s3_responded:
                raise Failure(f"S3 was unavailable for {timeout_minutes} minutes ({self}): {error}") from error
            raise UserError(f"Cannot reach S3 for {self}: {error}. Check AWS_ENDPOINT_URL.") from error
        mark_s3_reachable()
        return result

    def _call_once[T](self, request: Callable[[Any], T]) -> T:
        from botocore import exceptions
        from urllib3.exceptions import HTTPError  # botocore does not wrap all errors that interrupt a download.

        try:
            return request(_get_s3_client(use_long_timeout=_has_s3_responded))
        except (
            exceptions.ConnectionError,
            exceptions.HTTPClientError,
            exceptions.IncompleteReadError,
            HTTPError,
        ) as error:
            raise _TransientS3Error(error) from error
        except exceptions.BotoCoreError as error:
            raise UserError(f"Cannot use {self}: {error}. Check the address and the AWS_* variables.") from error
        except exceptions.ClientError as error:
            raise self._translate_client_error(error) from error

    def _translate_client_error(self, error: Any) -> Exception:
        """Return the exception to raise for an error response from the server."""
        status = error.response["ResponseMetadata"]["HTTPStatusCode"]
        code = error.response["Error"].get("Code")
        message = error.response["Error"].get("Message")
        if status >= 500 or status in (408, 429) or code in _TRANSIENT_ERROR_CODES:
            return _TransientS3Error(error)
        if code == "NoSuchKey":
            return FileNotFoundError(str(self))
        if code == "NoSuchBucket":
            return UserError(f"The bucket {self.bucket} does not exist.")
        if status in (401, 403) and code not in ("RequestTimeTooSkewed", "InvalidObjectState"):
            message = (
                f"{str(message).rstrip('.')}. Check AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and their "
                f"permissions, and that the bucket {self.bucket} exists."
            )
        return UserError(f"S3 rejected the request for {self} ({code}). {message}")
