"""Mirrors and downloads on stores with habits of their own: real mounts, and stand-ins."""

import errno
import functools
import http.server
import io
import os
import threading
import uuid
import warnings
import zipfile
from types import SimpleNamespace

import fsspec
import numpy as np
import pytest
from fsspec.asyn import AsyncFileSystem
from fsspec.implementations.local import LocalFileOpener, LocalFileSystem
from fsspec.implementations.memory import MemoryFileSystem

import waypost
from support import mounts, names, steps
from waypost import Last
from waypost._mirror import bucket, calls
from waypost._urls import Url

pytestmark = pytest.mark.filterwarnings("ignore:the mirror .* is falling behind")
DATA = np.random.default_rng(0).bytes(6 << 20)


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(calls, "PAUSES_S", (0, 0))


@pytest.fixture
def register(monkeypatch):
    """Has a class serve a protocol during the test."""
    from fsspec.registry import _registry

    return functools.partial(monkeypatch.setitem, _registry)


def move_between_machines(tmp_path, url, **options):
    for step in (1, 2):
        with waypost.Run(tmp_path / f"machine {step}", keep=Last(1), mirror=url, **options) as run:
            run.resume()
            assert run.step == step - 1
            run.save(step, state={"weights": np.full(5000, step)})
    assert steps(waypost.open(url)) == [2]
    assert waypost.open(url).latest.load(framework="numpy")["weights"][0] == 2


@pytest.mark.parametrize("start", ["memory://", "file://{}/", "{}/"])
def test_any_name_works_and_is_taken_whole(tmp_path, start):
    name = "[1,2]*?x=1#%41 é@c::a1"
    url = start.format(tmp_path) + uuid.uuid4().hex + name
    move_between_machines(tmp_path, url, filename=name + "{step}.pt")
    assert str(waypost.open(url).latest.path) == f"{url}/{name}2.pt"
    with waypost.Run(tmp_path / "other", mirror=url.replace("::a1", "::b1")) as run:
        assert run.resume() is None


@pytest.mark.parametrize("start", ["memory://", "file://{}/", "{}/"])
def test_a_run_that_0_1_stored_under_a_shortened_name_is_pointed_out(tmp_path, start):
    old = start.format(tmp_path) + uuid.uuid4().hex
    with waypost.Run(tmp_path / "then", mirror=old) as run:
        run.save(7)

    with waypost.Run(tmp_path / "now", mirror=f"{old}::run1") as run:
        with pytest.warns(UserWarning, match=f"up to step 7.*mirror='{old}', in an empty folder"):
            assert run.resume() is None
        run.save(1)
    with waypost.Run(tmp_path / "as advised", mirror=old) as run:
        assert run.resume().step == 7
    with waypost.Run(tmp_path / "later", mirror=f"{old}::run1") as run, warnings.catch_warnings():
        warnings.simplefilter("error")
        assert run.resume().step == 1


def test_a_chained_url_is_still_a_chain(tmp_path):
    waypost.save({"step": 1}, tmp_path / "file.pt")
    with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
        archive.write(tmp_path / "file.pt", "file.pt")
    for url in ("simplecache::file://{}/file.pt", "zip://file.pt::{}/all.zip"):
        assert waypost.load(url.format(tmp_path)) == {"step": 1}
    with pytest.raises(ValueError, match="without the chain"):
        waypost.Run(tmp_path / "run", mirror="dir::memory://exp::a")


def test_options_in_a_buckets_url_are_not_taken_for_a_name(folder):
    with pytest.raises(ValueError, match="takes no credentials or query") as caught:
        waypost.Run(folder, mirror="s3://runs/a?x=1&secret=hunter2")
    assert "hunter" not in str(caught.value)


MOUNTS = {
    "bindfs": mounts.bindfs,
    "sshfs": mounts.sshfs,
    "rclone": lambda *folders: mounts.rclone(*folders, "off"),
    "rclone with a cache": lambda *folders: mounts.rclone(*folders, "writes"),
}


@pytest.mark.parametrize("kind", MOUNTS)
def test_a_mirror_works_on_a_real_mount(tmp_path, kind):
    with MOUNTS[kind](tmp_path / "source", tmp_path / "point") as point:
        move_between_machines(tmp_path, point / "run")


@pytest.mark.parametrize("kind", ["bindfs", "sshfs"])
def test_a_job_goes_back_and_forth_between_two_mounts_of_its_mirror(tmp_path, kind):
    source, mount = tmp_path / "source", MOUNTS[kind]
    with mount(source, tmp_path / "a") as a, mount(source, tmp_path / "b") as b:
        assert not (b / "run").exists()  # The mount may remember that.
        for step, point in enumerate([a, b, a, b], 1):
            with waypost.Run(tmp_path / str(step), keep=Last(1), mirror=point / "run") as run:
                run.resume()
                assert run.step == step - 1
                run.save(step)
        assert steps(waypost.open(f"file://{a}/run")) == [4]
    assert [each.step for each in waypost.open(source / "run").history] == [1, 2, 3, 4]


def test_a_mirror_on_a_read_only_mount_is_read(tmp_path):
    with waypost.Run(tmp_path / "first", mirror=tmp_path / "source") as run:
        run.save(1)
    with mounts.bindfs(tmp_path / "source", tmp_path / "point", "ro") as point:
        assert steps(waypost.open(f"file://{point}")) == [1]
        with waypost.Run(tmp_path / "second", mirror=point) as run:
            assert run.resume().step == 1


def refusal(code):
    def refuse(*args, **options):
        raise OSError(code, os.strerror(code))

    return refuse


def as_mountpoint(monkeypatch, overwrite=True, delete=True):
    """Gives the errors of Mountpoint for S3. The core does not go through these functions."""
    real = LocalFileSystem._open

    def open_file(fs, path, mode="rb", **options):
        if mode not in ("rb", "wb") or (mode == "wb" and not overwrite and os.path.exists(path)):
            refusal(errno.EPERM)()
        return real(fs, path, mode, **options)

    monkeypatch.setattr(LocalFileSystem, "_open", open_file)
    monkeypatch.setattr(os, "rename", refusal(errno.ENOSYS))
    monkeypatch.setattr(os, "utime", refusal(errno.EPERM))
    if not delete:
        monkeypatch.setattr(os, "remove", refusal(errno.EPERM))


@pytest.mark.parametrize("lacking", ["overwrite", "delete"])
def test_mountpoint_is_refused_at_once_until_it_is_mounted_as_advised(
    tmp_path, monkeypatch, lacking
):
    store = tmp_path / "store"
    store.mkdir()
    with monkeypatch.context() as patch, pytest.raises(OSError, match=f"--allow-{lacking}"):
        as_mountpoint(patch, **{lacking: False})
        waypost.Run(tmp_path / "run", mirror=store)
    as_mountpoint(monkeypatch)
    move_between_machines(tmp_path, store)
    assert not any((store / bucket.INCOMING).iterdir())


@pytest.mark.parametrize("renames", [True, False], ids=["gcsfuse", "Mountpoint"])
def test_an_upload_that_fails_in_close_is_not_published(tmp_path, monkeypatch, renames):
    store = tmp_path / "store"
    store.mkdir()
    if not renames:
        as_mountpoint(monkeypatch)
    move_between_machines(tmp_path, store)

    def close(file):
        is_checkpoint = "w" in file.mode and not file.f.closed and file.f.tell() > 50_000
        file.f.close()
        if is_checkpoint:
            refusal(errno.EIO)()

    monkeypatch.setattr(LocalFileOpener, "close", close, raising=False)
    run = waypost.Run(tmp_path / "machine 2", keep=Last(1), mirror=store)
    with pytest.raises(OSError, match="not uploaded"), run:
        run.save(3, state={"weights": np.zeros(50_000)})
    assert names(store) == ["step-00000002.pt"]


class Hub(MemoryFileSystem):
    """Like Hugging Face's, it uploads a file inside `close`."""

    protocol = "hf"
    upload = staticmethod(lambda: None)
    mv = cp_file = refusal(errno.EIO)

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("hf://"))

    def _open(self, path, mode="rb", **options):
        class File(fsspec.spec.AbstractBufferedFile):
            def _upload_chunk(file, final=False):
                if final:
                    self.upload()
                    MemoryFileSystem().pipe_file(path, file.buffer.getvalue())
                return False

        return File(self, path, mode) if mode == "wb" else super()._open(path, mode, **options)


def test_a_mirror_on_the_hub_copies_nothing(tmp_path, register):
    register("hf", Hub)
    move_between_machines(tmp_path, f"hf://{uuid.uuid4().hex}")


@pytest.mark.parametrize("takes_s", [3000, 4000], ids=["slow", "hung"])
def test_a_silent_upload_gets_time_by_its_size_and_no_more(
    tmp_path, register, monkeypatch, takes_s
):
    clock, uploads, looked, over = [0.0], [], threading.Semaphore(0), threading.Event()

    def now():
        looked.release()
        return clock[0]

    def upload():
        uploads.append(1)
        clock[0] += takes_s
        if takes_s == 4000:
            over.wait()
            return
        while looked.acquire(blocking=False):
            pass
        for _ in range(2):  # By its second look at the clock, the caller has chosen to wait on.
            looked.acquire()

    register("hf", Hub)
    monkeypatch.setattr(Hub, "upload", staticmethod(upload))
    monkeypatch.setattr(calls, "time", SimpleNamespace(monotonic=now, sleep=lambda _: None))
    monkeypatch.setattr(calls, "_SLOWEST_BYTES_PER_S", len(DATA) / 3000)
    store = bucket.Bucket(Url(f"hf://{uuid.uuid4().hex}"), folder=True)
    if takes_s == 3000:
        store.write("file", DATA)
        assert store.read("file", 0, len(DATA)) == DATA
    else:
        with pytest.raises(TimeoutError, match="no progress for 3300 s.*WAYPOST_URL_TIMEOUT"):
            store.write("file", DATA)
        over.set()
    assert len(uploads) == 1


def test_sftp_is_pipelined_and_goes_on_after_each_cut(tmp_path, register):
    moved = []

    class File(io.FileIO):
        is_pipelined = is_cut = False

        def set_pipelined(self, _):
            self.is_pipelined = True

        prefetch = set_pipelined

        def count(self, size):
            assert self.is_pipelined
            if self.is_cut:
                raise EOFError
            self.is_cut = size > 0
            moved.append(size)

        def write(self, data):
            self.count(len(data))
            return super().write(data)

        def read(self, size):
            data = super().read(size)
            if data:
                self.count(len(data))
            return data

    class Sftp(fsspec.AbstractFileSystem):
        protocol, root_marker = "sftp", "/"
        info, makedirs = LocalFileSystem().info, LocalFileSystem().makedirs
        mv = staticmethod(os.rename)

        def _open(self, path, mode, **options):
            return File(path, mode)

    register("sftp", Sftp)
    (tmp_path / "source").write_bytes(DATA)
    store = bucket.Bucket(Url(f"sftp://{tmp_path}/store"), folder=True)
    store.put(tmp_path / "source", "file", None)
    store.get("file", tmp_path / "back")
    assert (tmp_path / "back").read_bytes() == DATA and sum(moved) == 2 * len(DATA)


def test_azure_gets_few_enough_blocks_and_none_twice(tmp_path, register, monkeypatch):
    staged, sent, committed, down = {}, [], [], [True]

    class Blob:
        async def get_block_list(self, kind):
            return [], [SimpleNamespace(id=name) for name in staged]

        async def stage_block(self, name, data):
            if down[0] and len(staged) == 20:
                raise ConnectionResetError
            sent.append(name)
            staged[name] = data

        async def commit_block_list(self, blocks, metadata):
            committed.append(b"".join(staged[name] for name in blocks))

    class Azure(AsyncFileSystem):
        protocol = "az"
        service_client = SimpleNamespace(get_blob_client=lambda *_: Blob())

        def split_path(self, path):
            return *path.split("/", 1), None

    register("az", Azure)
    monkeypatch.setattr(bucket, "PART_BYTES", 1)
    (tmp_path / "source").write_bytes(DATA[:60_000])
    with pytest.raises(OSError, match="ConnectionResetError"):
        bucket.Bucket(Url("az://runs/a"), folder=True).put(tmp_path / "source", "file", None)
    down[0] = False
    bucket.Bucket(Url("az://runs/a"), folder=True).put(tmp_path / "source", "file", None)
    assert committed == [DATA[:60_000]] and len(sent) == len(set(sent)) <= 50_000


@pytest.mark.parametrize("server_kind", ["ranges", "no ranges", "replaced", "stuck"])
def test_a_download_from_the_web_goes_on_while_it_gets_further(tmp_path, server_kind):
    starts = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            is_new = server_kind == "replaced" and len(starts) >= 2
            data = DATA[::-1] if is_new else DATA
            at = int(self.headers.get("Range", "bytes=0-")[6:-1]) * (server_kind != "no ranges")
            starts.append(at)
            self.send_response_only(206 if at else 200)
            self.send_header("ETag", f'"{is_new}"')
            self.send_header("Content-Length", len(data) - at)
            if at:
                self.send_header("Content-Range", f"bytes {at}-{len(data) - 1}/{len(data)}")
            self.end_headers()
            millions = {"no ranges": 2 * len(starts), "stuck": 0}.get(server_kind, 1)
            self.wfile.write(data[at : at + millions * 1_000_000])

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.handle_error = lambda *_: None
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        store = bucket.Bucket(Url(f"http://127.0.0.1:{server.server_port}/file"), folder=False)
        try:
            if server_kind == "stuck":
                with pytest.raises(OSError, match="cannot download"):
                    store.get("", tmp_path / "file")
                assert len(starts) == 3
                return
            store.get("", tmp_path / "file")
        finally:
            server.shutdown()
    assert (tmp_path / "file").read_bytes() == (DATA[::-1] if server_kind == "replaced" else DATA)
    assert starts.count(0) == {"ranges": 1, "replaced": 2, "no ranges": 4}[server_kind]
