#!/usr/bin/env bash
# Checks what a wheel needs of the system. Then installs it into an empty environment, and uses it
# from outside the tree, without torch.
set -euo pipefail
wheel=$(realpath "$1")
cd "$(dirname "$0")/.."
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

.venv/bin/auditwheel show "$wheel" | tee "$scratch/audit"
tr '\n' ' ' < "$scratch/audit" | grep -q 'is consistent with the following platform tag: "manylinux' || {
  echo "The wheel needs a library that not every Linux has." >&2
  exit 1
}

.venv/bin/python -m venv "$scratch/env"
"$scratch/env/bin/pip" install --quiet --disable-pip-version-check "$wheel" numpy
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
