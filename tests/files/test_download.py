"""Every way in which a download fails, against a local server."""

import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest

from alexnet_cupy import AlexNetError
from alexnet_cupy.files import download
from alexnet_cupy.files.download import ATTEMPTS, CHUNK_BYTES, fetch
from alexnet_cupy.interchange.pretrained import PRETRAINED
from tests.marks import posix_only

CONTENTS = b"\x08" + np.random.default_rng(0).bytes(40 * CHUNK_BYTES)
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:6b0d\nsize 243863787\n"
PAGE = b"\n<!DOCTYPE html><title>Sign in</title>"
CUT = ("cut", 2 * CHUNK_BYTES)


@pytest.fixture
def remote(server):
    return server.offer("net.onnx", CONTENTS)


def failure(remote, folder):
    """Each one names the address and where to save the file, and leaves nothing under the file's name."""
    with pytest.raises(AlexNetError) as raised:
        fetch(remote, folder)
    message = str(raised.value)
    assert all(url in message for url in remote.urls)
    assert message.endswith(f"save it as {folder / 'net.onnx'}.")
    assert not list(folder.glob("[!.]*"))
    return message


@pytest.mark.parametrize(
    ("mishap", "cause", "requests"),
    [
        (403, "HTTP 403 Forbidden", 1),
        (404, "HTTP 404 Not Found", 1),
        (416, "HTTP 416", 1),
        (429, "HTTP 429 Too Many Requests", ATTEMPTS),
        (503, "HTTP 503 Service Unavailable", ATTEMPTS),
        (POINTER, "HTTP 200, but it sent a Git LFS pointer", 1),
        (PAGE, "HTTP 200, but it sent a web page", 1),
        (b'{"error": "gone"}', "HTTP 200, but it sent a web page", 1),
        (b"", "a file of 0 bytes that fails its checksum", 1),
        (b"other", "a file of 5 bytes that fails its checksum", 1),
        (("cut", 10), "the transfer was cut", ATTEMPTS),
    ],
)
def test_the_cause_is_named_and_only_a_transient_error_is_retried(mishap, cause, requests, remote, server, tmp_path):
    server.mishaps = [mishap] * 10
    assert cause in failure(remote, tmp_path)
    assert server.requests == requests


def test_a_host_that_never_answers(remote, server, tmp_path, monkeypatch):
    monkeypatch.setattr(download, "TIMEOUT_SECONDS", 0.05)
    server.mishaps = ["silence"] * ATTEMPTS
    assert "(timed out)" in failure(remote, tmp_path)


def test_a_host_that_is_down(remote, tmp_path):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unheard.getsockname()[1]}/net.onnx"
        assert "(Connection refused)" in failure(remote._replace(urls=(url,)), tmp_path)


def test_no_network(remote, tmp_path, monkeypatch):
    def look_up(*arguments):
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")

    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    assert "(Name or service not known)" in failure(remote, tmp_path)


def test_a_host_that_does_not_speak_tls(remote, tmp_path):
    assert "SSL" in failure(remote._replace(urls=(remote.urls[0].replace("http", "https"),)), tmp_path)


@posix_only
def test_a_full_disk(remote, tmp_path):
    (tmp_path / ".net.onnx.download").symlink_to("/dev/full")
    with pytest.raises(AlexNetError, match=f"Cannot keep {tmp_path / 'net.onnx'}: No space left"):
        fetch(remote, tmp_path)


def test_the_addresses_are_tried_in_turn(remote, server, tmp_path):
    remote = remote._replace(urls=(server.url("retired/net.onnx"), *remote.urls))
    server.mishaps = [None, POINTER]
    assert "net.onnx (HTTP 404 Not Found) or http" in failure(remote, tmp_path)
    assert fetch(remote, tmp_path).read_bytes() == CONTENTS


def test_caffe_comes_from_hugging_face_first():
    assert [url.split("/")[2] for url in PRETRAINED["caffe"].urls] == ["huggingface.co", "github.com"]
    assert {Path(url).name for url in PRETRAINED["caffe"].urls} == {"bvlcalexnet-12.onnx"}


def test_a_transfer_continues_however_often_it_is_cut(remote, server, tmp_path, monkeypatch):
    server.mishaps, shown = [503, *[CUT] * 10, 302], []
    monkeypatch.setattr(download, "progress", lambda title: nullcontext(lambda *progress: shown.append(progress)))
    assert fetch(remote, tmp_path).read_bytes() == CONTENTS
    assert server.starts == [0, *range(0, 11 * CUT[1], CUT[1]), 10 * CUT[1]]
    assert (shown == sorted(shown), shown[-1]) == (True, (2, 2, "MB"))


@pytest.mark.parametrize("mishap", [404, PAGE])
def test_and_so_does_the_next_run(mishap, remote, server, tmp_path):
    server.mishaps = [CUT, mishap, mishap]
    assert f"to continue after {CUT[1]:,} bytes" in failure(remote, tmp_path)
    assert fetch(remote, tmp_path).read_bytes() == CONTENTS
    assert server.starts[-1] == CUT[1]


def test_a_host_without_ranges_starts_again(remote, server, tmp_path):
    server.has_ranges, server.mishaps = False, [CUT] * 20
    assert "the transfer was cut" in failure(remote, tmp_path)
    server.mishaps = []
    assert fetch(remote, tmp_path).read_bytes() == CONTENTS


@pytest.mark.parametrize(
    ("partial", "requests"), [(CONTENTS, 1), (b"stale", 2), (CONTENTS + b"more", 2)], ids=["whole", "stale", "too long"]
)
def test_what_a_killed_run_left_is_used_only_if_it_is_right(partial, requests, remote, server, tmp_path):
    (tmp_path / ".net.onnx.download").write_bytes(partial)
    assert (fetch(remote, tmp_path).read_bytes() == CONTENTS, server.requests) == (True, requests)


def test_a_wrong_file_saved_by_hand_is_named(remote, server, tmp_path):
    (tmp_path / "net.onnx").write_bytes(POINTER)
    server.mishaps = [404]
    with pytest.raises(AlexNetError, match=r"net\.onnx is a Git LFS pointer\. Cannot download"):
        fetch(remote, tmp_path)
    assert fetch(remote, tmp_path).read_bytes() == CONTENTS


def test_several_at_once_download_it_once(remote, server, tmp_path):
    with ThreadPoolExecutor(4) as threads:
        paths = list(threads.map(lambda _: fetch(remote, tmp_path), range(4)))
    assert (all(path.read_bytes() == CONTENTS for path in paths), server.requests) == (True, 1)
