import os
import signal
import subprocess
import warnings

import pytest
import torch
from hypothesis import HealthCheck, settings

import waypost
from support.devices import device  # noqa: F401

pytest.register_assert_rewrite(
    "retention_story", "retention_shapes", "retention_mirror", "retention_slim"
)

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# A shell starts a background job with Ctrl-C ignored, and the tests' children would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

# The first backward pass starts a thread for each device, after which no fork can train. Once a
# test has used torch.compile, torch counts a device even without a GPU, so that pass comes first.
if not torch.cuda.is_available():
    torch.ones(1, requires_grad=True).sum().backward()


# `make test-all` runs these files, which start many processes, and `make test` leaves them out.
# The longest come first and start first, so that no worker is left with one at the end.
LENGTHY = [
    "test_drill_torchrun", "test_ray_store", "test_trainer_attach", "test_accelerate_resumes",
    "test_demo", "test_distributed_torchrun", "test_gpu_script", "test_libtorch", "test_mirror_s3",
    "test_advice_drill", "test_lightning_packages", "test_streamed_resume", "test_slurm_example",
    "test_translation_example", "test_differential", "test_jax_jobs", "test_distributed_memory",
    "test_self_play_example", "test_released_examples", "test_transformers", "test_exact_resume",
    "test_drill", "test_docs",
]  # fmt: skip


@pytest.hookimpl(tryfirst=True)  # The marks must be there when `-m` is applied.
def pytest_collection_modifyitems(items):
    places = {name: place for place, name in enumerate(LENGTHY)}
    items.sort(key=lambda item: places.get(item.path.stem, len(places)))
    for item in items:
        if item.path.stem in places:
            item.add_marker(pytest.mark.lengthy)
        if item.get_closest_marker("slow") and not os.environ.get("WAYPOST_SLOW"):
            item.add_marker(pytest.mark.skip(reason="needs several GB; set WAYPOST_SLOW=1"))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "file.pt"


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def run(folder):
    with waypost.Run(folder) as opened:
        yield opened


@pytest.fixture
def unwarned(monkeypatch):
    """Makes a warning end the example that it points at, in this process or in another."""
    in_examples = ("__main__", "<run_path>", "examples.translation.train")
    after_a_kill = "the last job in"  # It had not finished a save, and the next one says so.
    filters = [f"error::UserWarning:{module}" for module in in_examples]
    monkeypatch.setenv("PYTHONWARNINGS", ",".join([*filters, f"ignore:{after_a_kill}"]))
    warnings.filterwarnings("error", category=UserWarning, module="|".join(in_examples))
    warnings.filterwarnings("ignore", after_a_kill)


@pytest.fixture
def mount(tmp_path):
    """Mounts a new in-memory file system on a folder of this test."""
    point = tmp_path / "mounted"
    point.mkdir()

    def mount_new(kind, options="rw"):
        command = ["mount", "-t", kind, "-o", options, "waypost-test", point]
        if subprocess.run(command, capture_output=True).returncode != 0:
            pytest.skip(f"mounting a {kind} needs root")
        assert point.is_mount() and not any(point.iterdir())
        return point

    yield mount_new
    if point.is_mount():
        subprocess.run(["umount", "--lazy", point], check=True)
