"""Running `waypost drill` on the jobs in `cli/drill_jobs`."""

import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path

from support import CLI, ROOT, start_python
from support.ranks import LOOPBACK

JOBS = ROOT / "tests/python/cli/drill_jobs"
RESULTS = {"exact": 0, "not exact": 1, "cannot tell": 2}


def job(name, *args):
    return [sys.executable, JOBS / f"{name}.py", *args]


def start_drill(home, command, *options, scratch=None):
    """Starts a drill in the folder `home`, below which its scratch folder lies too."""
    scratch = scratch or home / "scratch"
    scratch.mkdir(exist_ok=True)
    return subprocess.Popen(
        [CLI, "drill", *map(str, options), "--", *map(str, command)],
        cwd=home,
        env=os.environ | LOOPBACK | {"TMPDIR": str(scratch)},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def survivors(home):
    """The processes that still work in `home`, as all of a drill's do."""
    found = []
    for link in Path("/proc").glob("[0-9]*/cwd"):
        try:
            if link.readlink() == home.resolve():
                found.append(int(link.parent.name))
        except OSError:  # It has ended, or is another user's.
            continue
    return found


def drill_text(home, command, *options, status):
    """Returns what a drill prints, and checks that it leaves no process and no scratch folder."""
    with start_drill(home, command, *options) as process:
        text = process.stdout.read()
    assert process.returncode == status, text
    assert not survivors(home) and not list(home.glob("scratch/waypost-drill-*"))
    return text


def drill(home, command, result, *options, saves=3):
    text = drill_text(home, command, "--json", "--saves", saves, *options, status=RESULTS[result])
    report = json.loads(text)
    assert report["result"] == result
    return report


def keys(report):
    return [each["key"] for each in report["differences"]]


_SERVER = """
import gc, os, select, socket, sys
exec(sys.argv[1])
gc.freeze()  # Otherwise a job that ends would copy every page.
listener = socket.create_server("forks", family=socket.AF_UNIX)
print("ready", flush=True)
while True:
    client, _ = listener.accept()
    request, streams, *_ = socket.recv_fds(client, 1 << 16, 2)
    ended, alive = os.pipe()
    if (pid := os.fork()) == 0:
        break
    os.close(alive)
    if client in select.select([client, ended], [], [])[0]:  # The drill has killed the client.
        os.kill(pid, 9)
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    try:
        client.send(bytes([status % 256]))
    except OSError:
        pass
    client.close()
    for each in (ended, *streams):
        os.close(each)
for number, each in enumerate(streams, 1):
    os.dup2(each, number)
os.environ["WAYPOST_DRILL"], folder, source = request.decode().split("\\0")
os.chdir(folder)
exec(source, {"__name__": "__main__"})
"""
_CLIENT = """
import _socket as socket, posix, sys
server = socket.socket(socket.AF_UNIX)
server.connect("../forks")
request = b"\\0".join([posix.environ[b"WAYPOST_DRILL"], *map(str.encode, sys.argv[1:])])
streams = b"".join(number.to_bytes(4, sys.byteorder) for number in (1, 2))
server.sendmsg([request], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, streams)])
sys.exit(server.recv(1)[0])
"""


@contextlib.contextmanager
def forking(folder, prepare):
    """Runs a process that executes `prepare` once, and then forks for each start of a job.

    A start then takes milliseconds, since its imports are done. The drill's home must be a
    subfolder of `folder`, and its command must come from `forked`.
    """
    with start_python(_SERVER, prepare, cwd=folder) as server:
        try:
            assert server.stdout.readline() == "ready\n"
            yield
        finally:
            server.kill()


def forked(folder, source):
    """A command that has `forking` run Python source in `folder`, and kill it if it is killed."""
    return [sys.executable, "-I", "-S", "-c", _CLIENT, folder, source]
