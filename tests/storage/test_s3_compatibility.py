"""Tests against object stores that deviate from AWS S3. A local proxy in front of the test server simulates them."""

import http.client
import ssl
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import urllib3

from segcore import Failure, UserError
from segcore.runs import lease
from segcore.runs.lease import acquire_lease, is_lease_held
from segcore.storage import parse_storage_path, s3


class ProxyHandler(BaseHTTPRequestHandler):
    """Forwards each request, unless ``server.intercept(request)`` returns a status and a body for it."""

    protocol_version = "HTTP/1.1"

    def handle_request(self):
        if self.command == "PUT":
            time.sleep(self.server.put_delay_seconds)
        request_body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        intercepted_response = self.server.intercept(self)
        if intercepted_response:
            status, body = intercepted_response
            self.write_response(status, [], body.encode())
            return
        headers = {name: value for name, value in self.headers.items() if name != "Expect"}
        connection = http.client.HTTPConnection(self.server.upstream_address)
        connection.request(self.command, self.path, request_body, headers)
        response = connection.getresponse()
        self.write_response(response.status, response.getheaders(), response.read())

    def write_response(self, status, headers, body):
        self.send_response_only(status)
        for name, value in headers:
            if name not in ("Content-Length", "Transfer-Encoding"):
                self.send_header(name, value)
        self.send_header("Content-Length", len(body))
        self.end_headers()
        self.wfile.write(body)

    do_GET = handle_request
    do_PUT = handle_request
    do_DELETE = handle_request


def make_error_response(status, code):
    return status, f"<Error><Code>{code}</Code><Message>The server's message.</Message></Error>"


def reject_conditions_and_checksums(request):
    """Reject conditional requests, as Ceph does for a quoted If-Match, and boto3's checksums, as Google does."""
    header_names = " ".join(request.headers).lower()
    if "if-match" in header_names or "if-none-match" in header_names:
        return make_error_response(412, "PreconditionFailed")
    if "checksum" in header_names:
        return make_error_response(403, "SignatureDoesNotMatch")
    return None


def make_listings_empty(request):
    if "list-type" in request.path:
        return 200, "<ListBucketResult></ListBucketResult>"
    return None


@pytest.fixture
def proxy(s3_server, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), ProxyHandler)
    server.upstream_address = s3_server.url.removeprefix("http://")
    server.intercept = lambda request: None
    server.put_delay_seconds = 0
    threading.Thread(target=server.serve_forever, daemon=True).start()
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.server_port}")
    monkeypatch.setattr(lease, "HEARTBEAT_INTERVAL_SECONDS", 0.2)
    monkeypatch.setattr(lease, "HEARTBEAT_TIMEOUT_SECONDS", 2)
    s3._get_s3_client.cache_clear()
    yield server
    s3._get_s3_client.cache_clear()
    server.shutdown()


@pytest.fixture
def directory(bucket):
    return parse_storage_path(bucket)


def test_lease_is_exclusive_without_conditional_writes(proxy, directory):
    proxy.intercept = reject_conditions_and_checksums
    with acquire_lease(directory):
        assert is_lease_held(directory)
        with pytest.raises(UserError, match="another job"), acquire_lease(directory):
            pass
    assert list(directory.walk()) == []


def test_stale_lease_is_taken_over_without_conditional_writes(proxy, directory):
    proxy.intercept = reject_conditions_and_checksums
    with acquire_lease(directory) as stale_lease:
        pass
    # Restore the files that a killed holder would have left behind.
    for file in (stale_lease.path, directory / lease.CLAIMS_DIRECTORY / stale_lease.owner):
        file.write(stale_lease.serialize())

    assert not is_lease_held(directory)
    with acquire_lease(directory) as new_lease:
        new_lease.check_ownership()
        with pytest.raises(Failure, match="taken over"):
            stale_lease.check_ownership()


def test_only_one_concurrent_job_acquires_lease(proxy, directory):
    job_count = 4
    proxy.put_delay_seconds = 0.2
    start_barrier = threading.Barrier(job_count)
    rejections = threading.Semaphore(0)

    def try_acquire_lease(_):
        start_barrier.wait()
        try:
            with acquire_lease(directory) as held_lease:
                for _ in range(job_count - 1):
                    assert rejections.acquire(timeout=30)
                held_lease.check_ownership()
                return True
        except UserError:
            rejections.release()
            return False

    with ThreadPoolExecutor(job_count) as pool:
        assert sum(pool.map(try_acquire_lease, range(job_count))) == 1


def test_store_with_stale_listings_is_rejected(proxy, directory):
    proxy.intercept = make_listings_empty
    with pytest.raises(UserError, match="does not list what was just written"), acquire_lease(directory):
        pass


def test_heartbeat_continues_after_non_retryable_error(proxy, directory, capsys):
    with acquire_lease(directory):
        proxy.intercept = lambda request: make_error_response(400, "ExpiredToken")
        time.sleep(1)
        proxy.intercept = lambda request: None
        assert is_lease_held(directory)
    assert capsys.readouterr().err.count("(ExpiredToken). The server's message.") == 1


def test_stalled_upload_does_not_time_out(proxy, directory, monkeypatch):
    monkeypatch.setattr(s3, "OUTAGE_TIMEOUT_SECONDS", 1)
    proxy.put_delay_seconds = 4
    file = directory / "large"
    content = bytes(40 << 20)
    file.write(content)
    assert file.stat().size == len(content)


def test_tls_error_during_download_is_retried(directory, monkeypatch):
    file = directory / "file"
    file.write(b"content")
    pending_errors = [ssl.SSLError("bad record mac")]
    original_read = urllib3.HTTPResponse._fp_read

    def read_or_fail(response, *args, **kwargs):
        if pending_errors:
            raise pending_errors.pop()
        return original_read(response, *args, **kwargs)

    monkeypatch.setattr(urllib3.HTTPResponse, "_fp_read", read_or_fail)
    assert file.read() == b"content"
    assert not pending_errors
