"""Runs Ray where it can reach nothing but loopback, since by default it looks outside."""

import contextlib
import importlib.util
import os
import signal
import subprocess
import tempfile

import pytest

from support import python_command

_ISOLATED = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
_SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_DISABLE_IMPORT_WARNING": "1",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Has Ray take loopback as the node's address.
    "RAY_enable_worker_prestart": "0",  # Each idle worker is a Python process that imports Ray.
    "RAY_prestart_worker_first_driver": "0",
    "RAY_enable_metrics_collection": "0",
    "AWS_EC2_METADATA_DISABLED": "true",
}
# For a script that needs one small node.
START = """
import ray
ray.init(address="local", num_cpus=1, include_dashboard=False, object_store_memory=100 << 20)
"""


def run_with_ray(code, *args, timeout_s=240):
    """Runs a script in a network namespace of its own, and returns all that it printed."""
    if importlib.util.find_spec("ray") is None:
        pytest.skip("Ray is not installed")
    try:
        subprocess.run([*_ISOLATED, "true"], capture_output=True, check=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("Ray runs only in a network namespace, which needs root, unshare and ip")
    # Not under pytest's folder, which is too long a path for a socket.
    with (
        tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as scratch,
        tempfile.TemporaryFile("w+") as output,
    ):
        process = subprocess.Popen(
            [*_ISOLATED, *python_command(code, *args)],
            env={**os.environ, **_SETTINGS, "RAY_TMPDIR": scratch},
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(timeout_s)
        finally:  # pytest's own timeout must not leave the cluster running.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        status = process.wait()
        output.seek(0)
        printed = output.read()
    assert status == 0, printed
    return printed
