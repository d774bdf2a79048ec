"""Notices when a framework drops a private name that Waypost uses."""

import importlib.util
import inspect
import re
from pathlib import Path
from subprocess import Popen

import pytest

import waypost

PACKAGE = Path(waypost.__file__).parent
# Each key is a module, and an expression in that module. Its value is the names that it must have.
USED = {
    "torch:_C": "DisableTorchFunctionSubclass _storage_Use_Count",
    "torch:_C._functorch": "is_batchedtensor",
    "torch:": "_neg_view",
    "torch:ones(1)": "_base _version",
    "torch:UntypedStorage(1)": "_cdata",
    "torch:TypedStorage": "_untyped_storage",
    "torch._tensor:": "_rebuild_from_type_v2",
    "torch._utils:": "_element_size _rebuild_qtensor _rebuild_wrapper_subclass _set_obj_state "
    "_validate_loaded_sparse_tensors",
    "torch.serialization:": "_get_layout _legacy_save",
    "torch.nn:Module()": "_buffers _forward_pre_hooks _load_from_state_dict "
    "_load_state_dict_post_hooks _load_state_dict_pre_hooks _modules _non_persistent_buffers_set "
    "_parameters _save_to_state_dict _state_dict_hooks",
    "torch.nn:Module().state_dict()": "_metadata",
    "torch:optim.SGD([ones(1)])": "_optimizer_load_state_dict_post_hooks "
    "_optimizer_load_state_dict_pre_hooks _optimizer_step_post_hooks",
    "torch:optim.lr_scheduler.StepLR(optim.SGD([ones(1)]), 1)": "_last_lr _step_count",
    "torch:optim.lr_scheduler.StepLR(optim.SGD([ones(1)]), 1).optimizer.step": (
        "_wrapped_by_lr_sched"
    ),
    "torch.optim.lr_scheduler:SequentialLR": "_schedulers",
    "torch.utils.data:DataLoader([])": "_get_iterator _iterator",
    "torch._dynamo.eval_frame:OptimizedModule": "_orig_mod",
    "torch.distributed.algorithms._checkpoint.checkpoint_wrapper:ActivationWrapper": (
        "_checkpoint_wrapped_module"
    ),
    "torch.distributed.distributed_c10d:": "_get_process_group_store",
    "torch.distributed.fsdp:FullyShardedDataParallel": "_fsdp_wrapped_module",
    "torch.distributed.fsdp:ShardedStateDictConfig": "_use_dtensor",
    "torch.distributed.fsdp._common_utils:": "_fsdp_flattened _state_dict_config _state_dict_type",
    "torch.distributed.optim:ZeroRedundancyOptimizer": "_overlap_with_ddp",
    "torch.distributed._shard.sharded_tensor:": "ShardedTensor",
    "torch.distributed.tensor:DTensor": "_local_tensor",
    "torch.distributed.tensor._dtensor_spec:": "DTensorSpec TensorMeta",
    "torchdata.stateful_dataloader.stateful_dataloader:": "_iterator_finished _snapshot "
    "_worker_snapshots",
    "torchmetrics:SumMetric()": "_computed _defaults _device _persistent _update_count",
    "torchmetrics.wrappers:Running": "_num_vals_seen",
    "datasets:IterableDataset": "_ex_iterable",
    "lightning.pytorch.loggers:MLFlowLogger": "_log_model",
    "lightning.pytorch.loggers:WandbLogger": "_log_model",
    "ray.actor:ActorHandle": "_actor_id",
}


def has(holder, name):
    """Where an instance needs a job or a service, the source must define, set or quote the name."""
    if hasattr(holder, name):
        return True
    has_source = inspect.isclass(holder) or inspect.ismodule(holder)
    pattern = rf'(def |self\.){name}\b|"{name}"'
    return has_source and bool(re.search(pattern, inspect.getsource(holder)))


def test_a_name_that_is_gone_is_noticed():
    assert has(Popen, "returncode") and not has(Popen, "_gone")


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_the_frameworks_still_have_the_private_names_that_are_used():
    sources = {str(path.relative_to(PACKAGE)): path.read_text() for path in PACKAGE.rglob("*.py")}
    problems = []
    for place, names in USED.items():
        module, _, expression = place.partition(":")
        if not importlib.util.find_spec(module.partition(".")[0]):
            continue
        try:
            holder = importlib.import_module(module)
            holder = eval(expression, dict(vars(holder))) if expression else holder
        except (ImportError, NameError, AttributeError):
            holder = None
        for name in names.split():
            users = [file for file, text in sources.items() if re.search(rf'[." ]{name}\b', text)]
            if not users:
                problems.append(f"nothing uses {name} any more, so take it off the list")
            elif not has(holder, name):
                problems.append(f"{place} lacks {name}, which is used in {', '.join(users)}")
    assert not problems, "\n".join(problems)
