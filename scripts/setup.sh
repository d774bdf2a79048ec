#!/usr/bin/env bash
# Installs what the named groups (build, demo, test, nfs, bench, fuzz, docs, lint) need and do not have yet.
# With --oldest first, it installs into build/oldest, and holds each framework at its floor in pyproject.toml.
set -euo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}
environment=.venv
floors=
if [[ ${1:-} == --oldest ]]; then
  shift
  environment=build/oldest
  floors=$(sed -n '/^\[project.optional-dependencies\]/,/^$/p' pyproject.toml | grep -oE '[a-z_-]+>=[0-9.]+' | sed -E 's/>=(.*)/==\1.*/')
fi

declare -A system_packages=(
  [build]="g++ cmake ninja-build zlib1g-dev libdeflate-dev libfmt-dev nlohmann-json3-dev libcli11-dev"
  [test]="libgtest-dev unzip bzip2 lz4 xz-utils zstd e2fsprogs iproute2 bindfs sshfs rclone fuse3 openssh-sftp-server git-lfs git-annex"
  [nfs]="qemu-system-x86 kmod"
  [bench]="iproute2"
  [fuzz]="clang libclang-rt-dev"
  [lint]="clang-format clang-tidy"
)
declare -A python_packages=(
  [build]="nanobind>=2.5"
  [demo]="torch numpy scikit-learn tqdm"
  [test]="torch numpy torchdata scikit-learn tqdm pytest pytest-timeout pytest-xdist hypothesis safetensors ml_dtypes jax transformers accelerate lightning pytorch-lightning matplotlib ray[train] sacrebleu pyyaml s3fs timm peft torchmetrics omegaconf datasets pandas pyarrow dill cloudpickle lz4 h5py keras gguf stable-baselines3 flax onnx"
  [nfs]="torch numpy pytest pytest-timeout"
  [bench]="torch numpy safetensors matplotlib transformers lightning jax optax orbax-checkpoint ray"
  [fuzz]="torch numpy safetensors"
  [docs]="mkdocs<2 mkdocs-material mkdocstrings[python] ruff"
  [lint]="ruff mypy types-PyYAML"
)

install_system() {
  if ! command -v apt-get > /dev/null; then
    echo "This is not Debian or Ubuntu, so make sure that these are installed: $*" >&2
    return
  fi
  local missing=() package sudo=()
  for package in "$@"; do
    [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2> /dev/null) == installed ]] || missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  echo "Installing system packages: ${missing[*]}"
  ((EUID == 0)) || sudo=(sudo)
  "${sudo[@]}" apt-get update -qq
  "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${missing[@]}"
}

create_environment() {
  # A Python from pyenv or conda brings its own headers and venv module.
  local ready='import ensurepip, os, sysconfig; exit(not os.path.exists(sysconfig.get_path("include") + "/Python.h"))'
  "$python" -c "$ready" 2> /dev/null || install_system python3 python3-venv python3-dev ca-certificates
  echo "Creating $environment"
  "$python" -m venv "$environment"
  local packages
  packages=$("$environment/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
  echo "$PWD/python" > "$packages/waypost.pth"
  # torch is several GB, so one that this Python already has is used where it lies.
  [[ $floors ]] || "$python" -c 'import importlib.util, pathlib
spec = importlib.util.find_spec("torch")
print(pathlib.Path(spec.origin).parents[1] if spec and spec.origin else "")' > "$packages/z-installed-torch.pth"
  ln -sfr build/release/waypost "$environment/bin/waypost"
}

for group in "$@"; do
  wanted="${system_packages[$group]:-} ${python_packages[$group]}$floors"
  stamp=$environment/installed-$group
  [[ -f $stamp && $(< "$stamp") == "$wanted" ]] && continue
  read -ra packages <<< "${system_packages[$group]:-}"
  install_system "${packages[@]}"
  [[ -L $environment/bin/waypost ]] || create_environment
  read -ra packages <<< "${python_packages[$group]}"
  echo "Installing Python packages, where missing: ${packages[*]}"
  echo "$floors" > "$environment/floors.txt"
  "$environment/bin/python" -m pip install --quiet --disable-pip-version-check --constraint "$environment/floors.txt" "${packages[@]}"
  echo "$wanted" > "$stamp"
done
