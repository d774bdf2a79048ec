#!/usr/bin/env bash
# Builds the sdist into dist/, builds a manylinux_2_28 wheel from it for each Python version given,
# and checks each wheel. The wheel for 3.12 uses the stable ABI, and so serves every later version.
# The compiler, most libraries and the Pythons come from conda-forge, and are kept in build/dist.
set -euo pipefail
cd "$(dirname "$0")/.."
(($#)) || set -- 3.10 3.11 3.12
newest_python=3.15
command -v micromamba > /dev/null || { echo "Install micromamba, which fetches the compiler for the wheels." >&2; exit 1; }

machine=$(uname -m)
platform=linux-${machine/x86_64/64}
work=$PWD/build/dist
tools=$work/tools
export PATH=$tools/bin:$PATH PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_ROOT_USER_ACTION=ignore

create_environment() {
  micromamba create --yes --quiet --override-channels --channel conda-forge --prefix "$@"
}

# Prints the path of a Python of the given version, which it installs if necessary.
python_for() {
  [[ -x $work/$1/bin/python ]] || create_environment "$work/$1" "python=$1" pip >&2
  echo "$work/$1/bin/python"
}

export CC=$tools/bin/$machine-conda-linux-gnu-gcc CXX=$tools/bin/$machine-conda-linux-gnu-g++
if ! cmp --silent scripts/dist.sh "$work/installed-by"; then
  echo "Installing the tools for the wheels"
  rm -rf "$work"
  # The header libraries have the versions that cmake/Dependencies.cmake would download.
  create_environment "$tools" "gxx_impl_$platform=14" "sysroot_$platform=2.28" "cmake>=3.26" ninja ccache \
    zlib fmt=10.2.1 nlohmann_json=3.11.3 cli11=2.4.2 python=3.12 pip
  pip install --quiet build auditwheel patchelf
  # conda-forge has libdeflate only as a shared library, and to bundle one auditwheel would turn the
  # `waypost` command into a Python script. So the wheels link the system's static library.
  cp "$(cc -print-file-name=libdeflate.a)" "$tools/lib"
  cp /usr/include/libdeflate.h "$tools/include"
  cp scripts/dist.sh "$work/installed-by"
fi

rm -rf dist "$work/source"
python -m build --quiet --sdist --outdir dist
mkdir "$work/source"
tar -xf dist/*.tar.gz -C "$work/source" --strip-components=1

# The wheels carry the notices of the libraries that are compiled into them.
for package in libdeflate-dev libfmt-dev nlohmann-json3-dev libcli11-dev; do
  cp "/usr/share/doc/$package/copyright" "$work/source/NOTICE.${package%-dev}"
done
nanobind=$(echo .venv/lib/python*/site-packages/nanobind)
cp "$nanobind"-*.dist-info/licenses/LICENSE "$work/source/NOTICE.nanobind"
# nanobind includes robin_map, whose licence is the comment that opens its header.
sed '/\*\//q' "$nanobind/ext/robin_map/include/tsl/robin_map.h" > "$work/source/NOTICE.robin_map"

# The systems of glibc 2.28 have a libstdc++ that is too old for C++20, so ours is linked in. libgcc
# stays shared, since glibc unwinds threads with that one. Without the built-in specs, conda-forge's
# compiler would write its own folder into the search path of each binary.
LDFLAGS="-static-libstdc++ -specs=$("$CXX" -print-file-name=builtin.specs)"
export LDFLAGS CMAKE_PREFIX_PATH=$tools
# With ccache, and the same folders each time, the core is compiled once for all the wheels.
export CMAKE_CXX_COMPILER_LAUNCHER=ccache CCACHE_DIR=$work/ccache

for version in "$@"; do
  echo "Building the wheel for Python $version"
  python=$(python_for "$version")
  rm -rf "$work/cmake" "$work/wheel"
  # Before 3.12, scikit-build-core ignores `py-api`.
  "$python" -m pip wheel --quiet --no-deps --wheel-dir "$work/wheel" "$work/source" \
    -C build-dir="$work/cmake" -C wheel.py-api=cp312 -C cmake.define.WAYPOST_DOWNLOAD=OFF
  # This fails if the extension or the command needs more of the system than the tag allows.
  auditwheel repair --plat "manylinux_2_28_$machine" --only-plat --wheel-dir dist "$work"/wheel/*.whl
  if [[ $version == 3.12 ]]; then
    scripts/check-wheel.sh dist/*-cp312-abi3-*.whl "$python" "$(python_for $newest_python)"
  else
    scripts/check-wheel.sh dist/*-cp"${version/./}"-*.whl "$python"
  fi
done
ls dist
