"""Mirrors through s3fs, against SeaweedFS."""

import errno
import logging
import os
import runpy
import shutil
import threading
import traceback
import uuid
import warnings

import numpy as np
import pytest

import waypost
from support import ROOT, cli, names, run_python, steps
from support.s3_server import HOST, KEY, SECRET, Proxy, Seaweed
from waypost import Best, Last
from waypost._mirror import bucket, calls

pytestmark = pytest.mark.skipif(not shutil.which("weed"), reason="needs SeaweedFS's `weed` on PATH")
PART = 5 << 20  # The least that S3 takes.
FIRST, SECOND = "step-00000001.pt", "step-00000002.pt"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name in [each for each in os.environ if each.startswith("AWS_")]:
            patch.delenv(name)
        settings = {"ACCESS_KEY_ID": KEY, "SECRET_ACCESS_KEY": SECRET, "MAX_ATTEMPTS": "1"}
        settings |= {"EC2_METADATA_DISABLED": "true", "DEFAULT_REGION": "us-east-1"}
        settings |= {"CONFIG_FILE": os.devnull, "SHARED_CREDENTIALS_FILE": os.devnull}
        for name, value in settings.items():
            patch.setenv(f"AWS_{name}", value)
        patch.setenv("no_proxy", HOST)
        seaweed = Seaweed(tmp_path_factory.mktemp("seaweed"))
        seaweed.proxy = Proxy(seaweed.port)
        patch.setenv("AWS_ENDPOINT_URL", f"http://{HOST}:{seaweed.proxy.server_port}")
        try:
            seaweed.start()
            yield seaweed
        finally:
            seaweed.proxy.close()
            seaweed.kill()


@pytest.fixture
def proxy(server, monkeypatch):
    server.proxy.heal()
    server.proxy.requests.clear()
    monkeypatch.setattr(calls, "PAUSES_S", (0, 0))
    monkeypatch.setattr(bucket, "PART_BYTES", PART)
    monkeypatch.setattr("s3fs.S3FileSystem.retries", 1)  # Leaves the retrying to what is tested.
    return server.proxy


@pytest.fixture
def url(proxy):
    return f"s3://{Seaweed.BUCKET}/{uuid.uuid4().hex}"


def weights(step, size=1000):
    return np.random.default_rng(step).integers(0, 256, size, np.uint8)


def save(run, step, size=1000, **metrics):
    return run.save(step, metrics, {"weights": weights(step, size)}, wait=True)


def assert_latest(url, step, size=1000):
    latest = waypost.open(url).latest
    assert latest.step == step and np.array_equal(latest.load()["weights"], weights(step, size))


def with_step_one(folder, url):
    with waypost.Run(folder, keep=[Last(1)], mirror=url) as run:
        save(run, 1)
    return waypost.Run(folder, keep=[Last(1)], mirror=url)


def unfinished_uploads(server, url):
    prefix = url.rpartition("/")[2]
    found = server.client().call_s3("list_multipart_uploads", Bucket=Seaweed.BUCKET, Prefix=prefix)
    return found.get("Uploads", [])


def test_an_empty_machine_goes_on_from_the_bucket_with_the_same_top_set(tmp_path, url, server):
    keep = [Last(1), Best(2, "loss", "min")]
    for machine, losses in enumerate([[0.3, 0.2, 0.9], [0.4, 0.1, 0.8]]):
        with waypost.Run(tmp_path / str(machine), keep=keep, mirror=url) as run:
            run.resume()
            assert run.step == 3 * machine and run.is_best({"loss": 0.25}) == (machine == 0)
            for step, loss in enumerate(losses, run.step + 1):
                save(run, step, loss=loss)
    view = waypost.open(url)
    assert steps(view) == [2, 5, 6] and view.best.step == 5 and len(view.history) == 6
    assert len(server.client().glob(f"{url}/*.pt")) == 3
    assert waypost.load(f"{url}/step-00000005.pt", keys=["step"]) == {"step": 5}


def test_a_run_copied_to_a_bucket_and_back_verifies_and_loses_no_stranger(tmp_path, url, server):
    with waypost.Run(tmp_path / "first", keep=[Last(2)]) as run:
        save(run, 1), save(run, 2)
    strangers = ["copy.pt", "notes.txt"]
    shutil.copy(tmp_path / "first" / FIRST, tmp_path / "first/copy.pt")
    (tmp_path / "first/notes.txt").write_text("mine")
    client = server.client()
    for path in (tmp_path / "first").rglob("*"):
        if path.is_file():
            client.put_file(str(path), f"{url}/{path.relative_to(tmp_path / 'first')}")
    assert steps(waypost.open(url)) == [1, 2]
    with waypost.Run(tmp_path / "second", keep=[Last(2)], mirror=url) as run:
        assert run.resume().step == 2
        save(run, 3)

    back = tmp_path / "back"
    client.get(f"{url}/", f"{back}/", recursive=True)
    cli("verify", back)
    with waypost.Run(back, keep=[Last(2)]) as run:
        assert steps(run) == [2, 3] and run.resume().step == 3
        save(run, 4)
    cli("prune", back)
    assert names(back) == sorted([*strangers, "latest.pt", "step-00000003.pt", "step-00000004.pt"])


def test_throttled_parts_are_retried_and_the_commit_comes_last(folder, url, proxy, server):
    throttled = set()

    def trouble(request):
        if request.size > PART:
            return 400, "EntityTooLarge"
        if request.part == 2 and len(throttled) < 2:
            throttled.add(request)
            return 503, "SlowDown"
        return None

    proxy.trouble = trouble
    with waypost.Run(folder, mirror=url) as run:
        save(run, 1, 2 * PART)
    writes = [each for each in proxy.requests if each.path.endswith(FIRST) and each.method != "GET"]
    assert [each.completes for each in writes].index(True) == len(writes) - 1
    assert {each.part for each in writes} == {0, 1, 2, 3} and len(throttled) == 2
    assert_latest(url, 1, 2 * PART)
    assert unfinished_uploads(server, url) == []


@pytest.mark.filterwarnings("ignore:the mirror .* is falling behind")
@pytest.mark.parametrize("trouble", [(503, "SlowDown"), "stall"], ids=["throttled", "stalled"])
def test_a_part_that_never_goes_through_fails_in_bounded_tries(
    folder, url, proxy, server, monkeypatch, trouble
):
    with_step_one(folder, url).close()
    monkeypatch.setattr(calls, "PAUSES_S", (0,))
    monkeypatch.setenv("WAYPOST_URL_TIMEOUT", "2" if trouble == "stall" else "60")
    with waypost.Run(folder, keep=[Last(1)]) as run:
        save(run, 2, 2 * PART)
    proxy.trouble = lambda request: trouble if request.part == 3 else None
    with pytest.raises(OSError, match=f"not uploaded to the mirror: '{SECOND}'") as caught:
        waypost.Run(folder, keep=[Last(1)], mirror=url).close()
    assert (caught.value.errno == errno.ETIMEDOUT) == (trouble == "stall")
    assert 1 <= sum(each.part == 3 for each in proxy.requests) <= 2
    monkeypatch.delenv("WAYPOST_URL_TIMEOUT")
    assert_latest(url, 1)

    proxy.heal()
    waypost.Run(folder, keep=[Last(1)], mirror=url).close()
    assert steps(waypost.open(url)) == [2] and unfinished_uploads(server, url) == []


@pytest.mark.parametrize("size", [1000, 2 * PART], ids=["whole", "in parts"])
def test_a_lost_reply_to_the_commit_is_settled_by_reading_back(folder, url, proxy, size):
    def is_commit(request):
        return request.publishes and request.path.endswith(FIRST)

    proxy.trouble = lambda request: "drop reply" if is_commit(request) else None
    with waypost.Run(folder, mirror=url) as run:
        save(run, 1, size)
    # The HTTP client itself repeats a PUT once, if a connection that it reused is cut.
    assert 1 <= sum(map(is_commit, proxy.requests)) <= (2 if size < PART else 1)
    assert_latest(url, 1, size)


def parts_sent(proxy):
    return sorted(each.part for each in proxy.requests if each.part)


def test_each_part_may_fail_and_only_that_part_is_sent_again(folder, url, proxy, monkeypatch):
    monkeypatch.setattr(calls, "_PARTS_AT_ONCE", 1)

    def first_try_fails(request):
        return (500, "InternalError") if parts_sent(proxy).count(request.part) == 1 else None

    proxy.trouble = first_try_fails
    with waypost.Run(folder, mirror=url) as run:
        save(run, 1, 3 * PART)
    assert parts_sent(proxy) == [1, 1, 2, 2, 3, 3, 4, 4]
    assert_latest(url, 1, 3 * PART)


@pytest.mark.filterwarnings("ignore:the mirror .* is falling behind")
def test_the_next_writer_goes_on_with_the_parts_that_hold_its_bytes(folder, url, proxy, server):
    proxy.trouble = lambda request: (500, "InternalError") if request.part == 3 else None
    with pytest.raises(OSError, match=FIRST), waypost.Run(folder, mirror=url) as run:
        save(run, 1, 2 * PART)
    (upload,) = unfinished_uploads(server, url)
    names = {"Bucket": Seaweed.BUCKET, "Key": upload["Key"], "UploadId": upload["UploadId"]}
    server.client().call_s3("upload_part", PartNumber=2, Body=bytes(PART), **names)
    proxy.heal()
    proxy.requests.clear()
    waypost.Run(folder, mirror=url).close()
    assert parts_sent(proxy) == [2, 3] and unfinished_uploads(server, url) == []
    assert_latest(url, 1, 2 * PART)


def test_an_upload_whose_parts_the_bucket_has_dropped_begins_again(folder, url, proxy, server):
    def abort_once(request):
        if request.completes and sum(each.completes for each in proxy.requests) == 1:
            return 404, "NoSuchUpload"
        return None

    proxy.trouble = abort_once
    with waypost.Run(folder, mirror=url) as run:
        save(run, 1, 2 * PART)
    assert_latest(url, 1, 2 * PART)
    assert unfinished_uploads(server, url) == []


@pytest.mark.parametrize("replaced", [False, True])
def test_a_download_that_is_cut_again_and_again_goes_on_with_one_version(
    tmp_path, url, proxy, server, replaced
):
    def publish(step):
        waypost.save({"weights": weights(step, PART + 1000)}, tmp_path / "file.pt")
        server.client().put_file(str(tmp_path / "file.pt"), f"{url}/file.pt")

    def starts():
        return [each.span[0] for each in proxy.requests if each.span and each.span[0] < PART]

    def cut(request):
        if not request.span or request.span[0] >= PART:
            return None
        if replaced and len(starts()) == 2:
            publish(2)
        return "cut" if len(starts()) <= 5 else None

    publish(1)
    proxy.trouble = cut
    loaded = waypost.load(f"{url}/file.pt", framework="numpy")["weights"]
    assert np.array_equal(loaded, weights(1 + replaced, PART + 1000))
    assert len(starts()) == 6 and starts().count(0) == 1 + replaced


def test_any_name_works_in_a_bucket(tmp_path, url):
    name = "a::b [1]*?x=1#%41 é@c"
    with waypost.Run(tmp_path / "a", filename=name + "{step}.pt", mirror=f"{url}/{name}") as run:
        save(run, 1)
    with waypost.Run(tmp_path / "b", mirror=f"{url}/{name}") as run:
        assert run.resume().path.name == name + "1.pt"
    assert waypost.open(f"{url}/{name}").latest.path == f"{url}/{name}/{name}1.pt"
    assert_latest(f"{url}/{name}", 1)


def test_a_hook_at_exit_reaches_a_bucket_whose_host_must_be_looked_up(folder, url, monkeypatch):
    monkeypatch.setenv(
        "AWS_ENDPOINT_URL", os.environ["AWS_ENDPOINT_URL"].replace(HOST, "localhost")
    )
    monkeypatch.setenv("no_proxy", "localhost")
    code = """
        import atexit, sys, waypost
        atexit.register(waypost.Run(sys.argv[1], mirror=sys.argv[2]).save, 1)
    """
    run_python(code, folder, url)
    monkeypatch.setenv(
        "AWS_ENDPOINT_URL", os.environ["AWS_ENDPOINT_URL"].replace("localhost", HOST)
    )
    assert steps(waypost.open(url)) == [1]


def test_an_outage_neither_stops_training_nor_fills_the_disk(folder, url, proxy):
    run = with_step_one(folder, url)
    reached, release = threading.Event(), threading.Event()

    def hang_and_refuse(request):
        if request.path.endswith(SECOND) or reached.is_set():
            reached.set()
            release.wait()
            return "refuse"
        return None

    proxy.trouble = hang_and_refuse
    try:
        save(run, 2)
        assert reached.wait(60)
        for step in range(3, 10):
            save(run, step)
            assert steps(run) == [2, step]  # The one on its way is held.
        with pytest.raises(TimeoutError, match="not up to date"):
            run.close(0.05)
    finally:
        release.set()
    with (
        pytest.warns(UserWarning, match="falling behind") as warned,
        pytest.raises(OSError, match=r"not uploaded to the mirror: 'step-00000009\.pt', safe in"),
    ):
        run.close()
    assert len(warned) == 1 and steps(run) == [9]
    proxy.heal()
    assert_latest(url, 1)


@pytest.mark.parametrize("trouble", ["refuse", (403, "AccessDenied"), (404, "NoSuchBucket")])
def test_a_mirror_out_of_reach_is_never_taken_for_an_empty_one(tmp_path, url, proxy, trouble):
    with_step_one(tmp_path / "first", url).close()
    proxy.trouble = lambda request: trouble
    with waypost.Run(tmp_path / "empty", mirror=url) as run:
        with pytest.raises(OSError, match="cannot tell whether the mirror holds a run"):
            run.resume()
        with pytest.raises(OSError):
            waypost.open(url)
        proxy.heal()
        assert run.resume().step == 1


def test_a_mistyped_bucket_is_an_error_and_is_not_created(folder, proxy, server):
    run = waypost.Run(folder, mirror="s3://mistyped/run")
    with pytest.raises(OSError, match="cannot tell"):
        run.resume()
    run.close()
    assert not server.client().exists("mistyped")


def test_a_folder_with_checkpoints_resumes_during_an_outage_and_says_so(folder, url, proxy):
    with with_step_one(folder, url) as run:
        proxy.trouble = lambda request: "refuse"
        with pytest.warns(UserWarning, match="resuming without the mirror"):
            assert run.resume().step == 1
            proxy.heal()
            run.close()


def test_no_credential_reaches_a_file_a_message_or_a_log(folder, url, proxy, server, caplog):
    caplog.set_level(logging.DEBUG, "fsspec")
    caplog.set_level(logging.DEBUG, "s3fs")
    with_step_one(folder, url).close()
    client = server.client()
    signed = client.url(f"{url}/{FIRST}")
    assert waypost.load(signed)["step"] == 1
    signature = signed.partition("Signature=")[2].partition("&")[0]

    texts = []
    proxy.trouble = lambda request: (403, f"Denied-{KEY}-{SECRET}")
    for call, target in [
        (waypost.load, signed.replace(FIRST, SECOND)),
        (waypost.load, f"{url}/{FIRST}"),
        (waypost.open, url),
    ]:
        with pytest.raises(OSError) as caught:
            call(target)
        texts += traceback.format_exception(caught.value)
    texts += [path.read_text("latin-1") for path in folder.rglob("*") if path.is_file()]
    texts += [data.decode("latin-1") for data in client.cat(client.find(url)).values()]
    ours = [each.getMessage() for each in caplog.records if "Denied" not in each.getMessage()]
    for secret in (KEY, SECRET, signature):
        assert secret not in "".join(texts + ours)


@pytest.mark.usefixtures("unwarned")
def test_the_example_goes_on_from_the_bucket_on_another_machine(tmp_path, url, capsys):
    train = runpy.run_path(ROOT / "examples/mirror.py")["train"]
    train(tmp_path / "first", url, 200)
    train(tmp_path / "second", url, 400)
    output = capsys.readouterr().out
    assert "Resumed from step 200." in output and waypost.open(url).latest.step == 400


def test_a_server_killed_in_mid_upload_costs_nothing_once_it_is_back(folder, url, proxy, server):
    run = with_step_one(folder, url)

    def kill_at_the_second_part(request):
        if request.part == 2:
            server.kill()

    proxy.trouble = kill_at_the_second_part
    with pytest.warns(UserWarning, match="falling behind"), pytest.raises(OSError, match=SECOND):
        save(run, 2, 2 * PART)
        run.close()
    proxy.heal()
    server.start()
    assert_latest(url, 1)
    waypost.Run(folder, keep=[Last(1)], mirror=url).close()
    assert_latest(url, 2, 2 * PART)
    assert steps(waypost.open(url)) == [2] and unfinished_uploads(server, url) == []


def test_rank_0_finishes_the_upload_of_another_rank_from_its_parts(tmp_path, url, server, proxy):
    ranks = pytest.importorskip("support.ranks")
    refused = []

    def trouble(request):
        if "__1_0" in request.path and request.part == 2 and not refused:
            refused.append(request)
            return 403, "AccessDenied"
        return None

    def job(rank):
        from waypost.distributed import Run

        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            with Run(tmp_path / "run", mirror=url) as run:
                run.track_local(own={"weights": weights(rank, 2 * PART)})
                run.save(1)
            with Run(tmp_path / "empty", mirror=url) as run:
                run.track_local(own=(own := {"weights": weights(9, 2 * PART)}))
                run.resume()
        assert np.array_equal(own["weights"], weights(rank, 2 * PART))
        return [str(each.message) for each in caught if each.category is UserWarning]

    proxy.trouble = trouble
    (warning,), others = ranks.on_ranks(2, job)

    assert "rank 0 moved the files of rank 1" in warning and not others
    parts = [each.part for each in proxy.requests if "__1_0" in each.path and each.part]
    assert sorted(parts) == [1, 2, 2, 3]
    assert not unfinished_uploads(server, url)
