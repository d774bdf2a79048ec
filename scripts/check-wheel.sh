#!/usr/bin/env bash
# Usage: check-wheel.sh WHEEL PYTHON...
# Installs the wheel into an empty environment of each Python, and uses it from outside the tree,
# without torch.
set -euo pipefail
wheel=$(realpath "$1")
shift
(($#)) || { echo "Name at least one Python after the wheel." >&2; exit 2; }
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

for python in "$@"; do
  rm -rf env run
  "$python" -m venv --without-pip env
  "$python" -m pip --python env/bin/python install --quiet --no-compile "$wheel" numpy
  env/bin/python -I - <<'PYTHON'
import pathlib, numpy, waypost

package = pathlib.Path(waypost.__file__).parent
assert "class Engine" in (package / "_core.pyi").read_text() and (package / "py.typed").exists()
assert list(package.parent.glob("waypost-*.dist-info/licenses/NOTICE.libdeflate"))
command = pathlib.Path("env/bin/waypost").read_bytes()
assert command.startswith(b"\x7fELF"), "the command is not a native program"

weights = numpy.arange(6.0)
with waypost.Run("run") as run:
    run.track(weights=weights)
    run.save(1)
    weights[:] = 0
    assert run.resume().step == 1 and weights[5] == 5

# A C++ exception has to cross the wheel's own libstdc++.
try:
    waypost.load("missing.pt")
except FileNotFoundError:
    pass
PYTHON
  env/bin/waypost verify run
  echo "${wheel##*/} works on $("$python" --version)"
done
