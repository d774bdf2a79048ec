import re
from pathlib import Path

import pytest

from support import ROOT, run_python
from support.isolated_ray import run_with_ray
from support.manual import blocks


def test_the_store_keeps_its_promises_on_three_nodes(tmp_path):
    """One cluster serves all the cases, since starting it is most of the cost."""
    cases = Path(__file__).with_name("ray_store_cases.py")
    code = """
        import os, sys, pytest
        os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
        sys.exit(pytest.main(["-p", "timeout", "-p", "no:cacheprovider", *sys.argv[1:]]))
    """
    options = ["--basetemp", tmp_path / "cases", "--durations=5"]
    printed = run_with_ray(code, cases, *options, timeout_s=280)
    print(printed)
    assert f" {cases.read_text().count('def test_')} passed" in printed


@pytest.mark.usefixtures("unwarned")
def test_ray_train_resumes_a_killed_worker_to_the_same_weights(tmp_path, monkeypatch):
    code = """
        import os, runpy, sys
        os.environ.update(
            RAY_TRAIN_ENABLE_PREEMPTION_WATCHER="0",  # One more process for each attempt.
            RAY_TRAIN_METRICS_ENABLED="0",
            RAY_TRAIN_HEALTH_CHECK_INTERVAL_S="0.2",
        )
        import ray
        from ray.cluster_utils import Cluster
        from ray.train.torch import TorchTrainer

        if hasattr(TorchTrainer, "_create_default_callbacks"):  # From version 2 of Ray Train on.
            from ray.train.v2._internal.execution.callback import WorkerGroupCallback

            class NoDatasets(WorkerGroupCallback):
                def before_init_train_context(self, workers):
                    return {"dataset_shard_provider": [None] * len(workers)}

            # These start three processes that the example never calls, and each imports pandas.
            idle = ("DatasetsCallback", "PlacementGroupCleanerCallback")
            usual = TorchTrainer._create_default_callbacks
            TorchTrainer._create_default_callbacks = lambda self: [
                NoDatasets(), *(each for each in usual(self) if type(each).__name__ not in idle)
            ]
        # Version 1 of Ray Train reserves a CPU for itself, beside the worker's.
        small = {"num_cpus": 2, "object_store_memory": 100 << 20, "include_log_monitor": False}
        cluster = Cluster()
        cluster.add_node(include_dashboard=False, no_monitor=True, **small)
        ray.init(address=cluster.address)
        sys.argv = sys.argv[1:]
        runpy.run_path(sys.argv[0], run_name="__main__")
        ray.shutdown()  # Or it outlives the cluster, and fails the process.
    """
    (command,) = blocks("docs/ray.md", "sh")
    _, script, *arguments = command.code.split()
    monkeypatch.chdir(tmp_path)
    printed = run_with_ray(code, ROOT / script, *arguments, timeout_s=280)
    resumed = re.search(r"Attempt 2 began after step (\d+)", printed)
    assert resumed and 0 < int(resumed[1]) < 130, printed
    assert "equal, bit for bit" in printed


def test_without_ray_the_import_names_the_extra():
    done = run_python("import sys; sys.modules['ray'] = None; import waypost.ray", status=1)
    assert "pip install 'waypost[ray]'" in done.stderr


def test_a_store_never_starts_a_cluster_of_its_own():
    code = """
        import pytest, ray, waypost.ray
        with pytest.raises(ValueError, match="call ray.init first"):
            waypost.ray.SharedStore()
        assert not ray.is_initialized()
    """
    run_with_ray(code)
