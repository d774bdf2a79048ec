#!/usr/bin/env bash
# Installs the package into an empty environment, and uses it from outside the tree, without torch.
set -euo pipefail
cd "$(dirname "$0")/.."
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
.venv/bin/python -m venv "$scratch/env"
CMAKE_BUILD_PARALLEL_LEVEL=$(nproc) "$scratch/env/bin/pip" install --quiet . numpy
cd "$scratch"
env/bin/python - <<'PYTHON'
import numpy, waypost

weights = numpy.arange(6.0)
with waypost.Run("run") as run:
    run.track(weights=weights)
    run.save(1)
    weights[:] = 0
    assert run.resume().step == 1 and weights[5] == 5
PYTHON
env/bin/waypost verify run
