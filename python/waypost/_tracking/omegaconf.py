"""OmegaConf's configs, which Hydra makes. The file holds plain data, with `${...}` as written."""

from typing import Any

import omegaconf
from omegaconf import OmegaConf

from waypost._tracking.base import Capturing, Restoring, Tracked, mismatch
from waypost._trees import replace, walk


def _as_written(config: Any) -> Any:
    return OmegaConf.to_container(config, resolve=False, enum_to_str=True)


def _assign(config: Any, contents: Any) -> None:
    """Fills the config and those nested in it where they are, whatever their flags forbid."""
    before = _as_written(config)
    if isinstance(contents, list) and len(contents) != len(before):
        with omegaconf.flag_override(config, "readonly", False):
            config[:] = contents
        return
    if isinstance(contents, list):
        before, contents = dict(enumerate(before)), dict(enumerate(contents))
    with omegaconf.flag_override(config, ["readonly", "struct"], False):
        for key, value in contents.items():
            if isinstance(value, dict | list) and type(before.get(key)) is type(value):
                _assign(config[key], value)
            elif key not in before or repr(before[key]) != repr(value):
                config[key] = value
        for key in before.keys() - contents.keys():
            del config[key]


class TrackedOmegaConf(Tracked):
    def capture(self, capturing: Capturing) -> Any:
        return _as_written(self.obj)

    def prepare(self, saved: Any, restoring: Restoring) -> None:
        current = _as_written(self.obj)
        # Release 0.1 stored the nested configs as pickled objects.
        nodes = walk(saved, enter=lambda container, _: not OmegaConf.is_config(container))
        pickled = {path: node for path, node, _ in nodes if OmegaConf.is_config(node)}
        saved = replace(saved, {path: _as_written(node) for path, node in pickled.items()})
        if type(saved) is not type(current):
            restoring.refuse(self.path, f"the file holds a {type(saved).__name__} there")
        contents = restoring.selection.merge(self.path, current, saved)

        def assign(value: Any) -> None:
            try:
                _assign(self.obj, value)
            except omegaconf.errors.OmegaConfBaseException as error:
                problem = str(error).partition("\n")[0]
                raise mismatch(file, self.path, problem + remedy) from error

        file, skip = restoring.file, restoring.selection.skip_argument([self.path])
        remedy = "" if restoring.source else f"; to leave it as it is, pass {skip}"
        restoring.plan_assignment(self.path, assign, contents, lambda: current)
