"""Kills, signals, locks, failing disks and the end of the process."""

import contextlib
import errno
import os
import signal
import subprocess
import time

import pytest
import torch

import waypost
from support import names, run_python, start_python, steps
from waypost import Last, Run


def test_what_a_killed_save_left_is_removed_by_a_later_one(path):
    code = "import sys, waypost\nwhile True: waypost.save(bytes(10**7), sys.argv[1])"
    while not any(name.startswith(".") for name in os.listdir(path.parent)):
        with start_python(code, path) as child:
            while not any(name.startswith(".") for name in os.listdir(path.parent)):
                assert child.poll() is None
            child.kill()
    waypost.save(1, path)
    assert os.listdir(path.parent) == [path.name]


def test_a_second_writer_is_refused_but_a_dead_ones_children_block_nobody(folder):
    code = """
        import os, sys, waypost
        run = waypost.Run(sys.argv[1])
        run.save(1).wait()
        if os.fork() == 0:
            print("forked", flush=True)
        sys.stdin.read()
    """
    with start_python(code, folder, stdin=subprocess.PIPE) as holder:
        holder.stdout.readline()
        with pytest.raises(waypost.BusyError, match=f"process {holder.pid} on"):
            Run(folder)
        assert waypost.open(folder).pin(1).pinned
        holder.kill()
        holder.wait()
        with Run(folder) as run:
            assert run.resume().step == 1


def test_a_forked_child_neither_uses_nor_disturbs_the_run(folder):
    code = """
        import os, signal, sys, numpy, waypost
        with waypost.Run(sys.argv[1], stop_on=[signal.SIGTERM]) as run:
            run.track(array=numpy.ones(5_000_000))
            run.save(1)
            if os.fork() == 0:
                try:
                    run.save(2)
                except ValueError:
                    waypost.save_async(1, sys.argv[1] + "/child.pt")
                    sys.exit(7)
            assert os.waitstatus_to_exitcode(os.wait()[1]) == 7
            if os.fork() == 0:
                signal.raise_signal(signal.SIGTERM)
                os._exit(0)
            assert os.waitstatus_to_exitcode(os.wait()[1]) == -signal.SIGTERM
            run.save(3)
    """
    run_python(code, folder)
    assert steps(waypost.open(folder)) == [1, 3] and waypost.load(folder / "child.pt") == 1


SAVE_AND_LEAVE = """
    import multiprocessing, resource, sys, numpy, waypost

    def main():
        global run
        run = waypost.Run(sys.argv[1])
        resource.setrlimit(resource.RLIMIT_FSIZE, (int(sys.argv[2]),) * 2)
        run.save(1, state={"array": numpy.ones(4_000_000)})

    if sys.argv[3] == "child":
        child = multiprocessing.get_context("fork").Process(target=main)
        child.start()
        child.join()
        sys.exit(child.exitcode)
    main()
"""


@pytest.mark.parametrize("where", ["main", "child"])
def test_a_process_that_just_ends_commits_its_save_or_fails_visibly(tmp_path, where):
    run_python(SAVE_AND_LEAVE, tmp_path / "healthy", 10**9, where)
    assert waypost.verify(tmp_path / "healthy" / "latest.pt").ok
    done = run_python(SAVE_AND_LEAVE, tmp_path / "failing", 10**6, where, status=1)
    assert "step 1 was not saved" in done.stderr and names(tmp_path / "failing") == []


@pytest.mark.parametrize("call", ["save", "wait", "close", "pending", "blocking"])
def test_a_full_disk_is_raised_once_and_costs_no_checkpoint(mount, capfd, call):
    folder = mount("tmpfs", "size=4m") / "run"
    with Run(folder, keep=[Last(1)]) as run:
        run.track(tensor=torch.ones(3 << 18))
        with pytest.warns(UserWarning, match="cannot fit on its disk"):
            first = run.save(1).wait()
        with pytest.raises(OSError, match="step 2 was not saved") as error:
            pending = run.save(2, wait=call == "blocking")
            while not pending.done():
                time.sleep(0.001)
            assert "step 2 was not saved" in capfd.readouterr().err
            calls = {"save": lambda: run.save(3), "wait": run.wait, "close": run.close}
            calls.get(call, pending.wait)()
    assert error.value.errno == errno.ENOSPC
    assert error.value.filename == str(folder / "step-00000002.pt")
    assert names(folder) == ["latest.pt", first.path.name] and waypost.verify(first).ok


def test_a_run_on_a_full_disk_still_resumes(mount):
    root = mount("tmpfs", "size=1m")
    with Run(root / "run") as run:
        run.save(1)
    with contextlib.suppress(OSError):
        (root / "filler").write_bytes(bytes(2 << 20))
    with pytest.warns(UserWarning, match="saves will fail for now"), Run(root / "run") as run:
        assert run.resume().step == 1


def test_a_file_system_without_direct_io_works(mount):
    path = mount("ramfs") / "file.pt"
    tensor = torch.randn(5_000_003)
    waypost.save(tensor, path)
    assert torch.equal(waypost.load(path), tensor) and torch.equal(torch.load(path), tensor)


def test_an_unwritable_folder_is_an_os_error(folder):
    code = """
        import os, sys, numpy.random, waypost
        os.chdir(sys.argv[1])
        run = waypost.Run(".", keep=[waypost.Last(1)])
        run.save(1).wait()
        os.chmod(".", 0o555)
        if os.getuid() == 0:
            os.seteuid(65534)
        calls = [lambda: run.save(2).wait(), lambda: waypost.Run("new")]
        for call in [*calls, lambda: waypost.save(1, "a")]:
            try:
                call()
            except PermissionError as error:
                print(error)
    """
    folder.mkdir()
    output = run_python(code, folder).stdout
    folder.chmod(0o755)
    assert output.count("check the permissions") == 3
    assert names(folder) == ["latest.pt", "step-00000001.pt"]


STOP_ON_SIGTERM = """
    import os, signal, sys, time, torch, waypost
    from torchdata.stateful_dataloader import StatefulDataLoader

    loader = StatefulDataLoader(range(10**5), num_workers=2)
    others = torch.utils.data.DataLoader(range(10**5), num_workers=1)
    with waypost.Run(sys.argv[1], stop_on=[signal.SIGTERM]) as run:
        run.track(loader=loader)
        run.protect(others)
        for step, _ in enumerate(zip(loader, others), 1):
            if step == 3:
                print("ready", flush=True)
                sys.stdin.readline()
                if sys.argv[2] == "itself":
                    os.killpg(0, signal.SIGTERM)
                time.sleep(0.5)  # The rest of the step, in which the workers would die.
            if run.due(step):
                run.save(step)
            if run.stopping:
                break
"""


@pytest.mark.parametrize("sender", ["scheduler", "itself"])
def test_sigterm_to_the_whole_job_saves_once_and_exits_cleanly(folder, sender):
    options = {"stdin": subprocess.PIPE, "start_new_session": True}
    with start_python(STOP_ON_SIGTERM, folder, sender, **options) as job:
        try:
            assert job.stdout.readline() == "ready\n"
            if sender == "scheduler":
                os.killpg(job.pid, signal.SIGTERM)
            job.communicate("go\n", timeout=60)
        finally:
            job.kill()
    assert job.returncode == 0 and steps(waypost.open(folder)) == [3]


def test_a_stalled_save_gives_way_to_a_timeout_and_to_ctrl_c(folder):
    """Holding the run's short lock stalls a commit."""
    code = """
        import fcntl, os, signal, struct, sys, threading, waypost
        run = waypost.Run(sys.argv[1])
        with open(sys.argv[1] + "/.waypost/locks", "r+") as locks:
            fcntl.fcntl(locks, fcntl.F_OFD_SETLK, struct.pack("hhqqq", fcntl.F_WRLCK, 0, 1, 1, 0))
            pending = run.save(5)
            for wait in (pending.wait, run.wait, run.close):
                try:
                    wait(0.05)
                except TimeoutError as error:
                    print(error)
            signal.signal(signal.SIGINT, signal.default_int_handler)
            threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
            try:
                run.wait()
            except KeyboardInterrupt:
                print("interrupted", pending.done())
        print(pending.wait().step)
    """
    lines = run_python(code, folder).stdout.splitlines()
    assert all("step 5" in line for line in lines[:3]) and lines[3:] == ["interrupted False", "5"]


def test_a_daemon_thread_inside_a_call_does_not_abort_the_exit(path):
    code = """
        import sys, threading, time, waypost
        waypost.save(1, sys.argv[1])

        def verify_forever():
            while True:
                waypost.verify(sys.argv[1])

        threading.Thread(target=verify_forever, daemon=True).start()
        time.sleep(0.05)
    """
    for _ in range(5):
        run_python(code, path)
