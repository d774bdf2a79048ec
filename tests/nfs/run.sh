#!/usr/bin/env bash
# Runs the tests in this folder on a real Linux NFS server and client. Arguments go to pytest.
#
# Both are in one QEMU guest, which has no network but its own loopback. The guest sees the host's
# files read-only, and so runs this checkout's build. Nothing is installed or started on the host:
# the kernel and the server are unpacked into build/nfs.
set -euo pipefail
cd "$(dirname "$0")/../.."
checkout=$PWD
work=$checkout/build/nfs
export PATH=$PATH:/usr/sbin:/sbin

if [[ $(dpkg --print-architecture 2> /dev/null) != amd64 ]]; then
  echo "The NFS tests need an x86-64 host with Debian's packages." >&2
  exit 1
fi

dependencies() {
  apt-cache depends "$@" | awk '$1 == "Depends:" { print $2 }' | sort -u
}

unpack_packages() {
  local server=(nfs-kernel-server nfs-common rpcbind) more package
  mapfile -t more < <(
    dependencies linux-image-amd64
    dependencies "${server[@]}" | grep '^lib' | grep -vx libc6
  )
  rm -rf "$work"
  mkdir -p "$work/debs" "$work/packages"
  (cd "$work/debs" && apt-get download -qq busybox-static "${server[@]}" "${more[@]}") || {
    echo "Could not download the guest's packages; run apt-get update, and try again." >&2
    exit 1
  }
  for package in "$work"/debs/*.deb; do
    dpkg-deb --extract "$package" "$work/packages"
  done
  rm -r "$work/debs"
  # Later releases of Debian keep these under /usr.
  [[ -d $work/packages/lib/modules ]] || ln -s ../usr/lib/modules "$work/packages/lib/modules"
  depmod --basedir "$work/packages" "$(ls "$work/packages/lib/modules")"
  touch "$work/unpacked"
}

# The first process loads the modules, mounts the host's files, and hands over to guest.sh.
build_initramfs() {
  local tree=$work/initramfs module
  rm -rf "$tree"
  mkdir -p "$tree"/{bin,host,modules}
  cp "$(PATH=$work/packages/bin:$work/packages/usr/bin command -v busybox)" "$tree/bin/"
  {
    echo '#!/bin/busybox sh'
    echo 'set -e'
    modprobe --dirname "$work/packages" --set-version "$kernel" --config /dev/null --show-depends \
      --all virtio_pci 9pnet_virtio 9p overlay nfsd nfsv3 nfsv4 |
      awk '$1 == "insmod" && !seen[$2]++ { print $2 }' |
      while read -r module; do
        cp "$module" "$tree/modules/"
        # A module for an instruction that this processor lacks fails to load, and is not needed.
        echo "/bin/busybox insmod /modules/${module##*/} || true"
      done
    cat << INIT
/bin/busybox mkdir /lower /upper
/bin/busybox mount -t 9p -o ro,trans=virtio,version=9p2000.L,cache=loose,msize=512000 host /lower
/bin/busybox mount -t tmpfs upper /upper
/bin/busybox mkdir /upper/files /upper/work
/bin/busybox mount -t overlay -o lowerdir=/lower,upperdir=/upper/files,workdir=/upper/work root /host
/bin/busybox cp /arguments /host/arguments
exec /bin/busybox switch_root /host /bin/bash '$checkout/tests/nfs/guest.sh'
INIT
  } > "$tree/init"
  chmod +x "$tree/init"
  printf '%s\0' -v "$@" > "$tree/arguments"
  (cd "$tree" && find . | bin/busybox cpio -o -H newc 2> /dev/null) > "$work/initramfs.cpio"
}

# Takes a limit in seconds, the accelerator, and more arguments for the kernel.
boot() {
  timeout --foreground "$1" qemu-system-x86_64 -accel "$2" -cpu max -smp 1 -m 4G \
    -nodefaults -nic none -display none -serial stdio -no-reboot \
    -kernel "$work/packages/boot/vmlinuz-$kernel" -initrd "$work/initramfs.cpio" \
    -append "console=ttyS0 loglevel=3 panic=-1 mitigations=off ${3:-}" \
    -virtfs local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap < /dev/null
}

[[ -f $work/unpacked ]] || unpack_packages
kernel=$(ls "$work/packages/lib/modules/")
build_initramfs "$@"

# Under emulation, compiling torch's modules would take many minutes, so the host does that.
PYTHONDONTWRITEBYTECODE='' PYTHONPYCACHEPREFIX=$work/bytecode .venv/bin/python -c \
  'import pytest, pytest_timeout, torch._dynamo, waypost.distributed'

# Inside another virtual machine, /dev/kvm may be there and yet boot nothing.
if [[ ! -f $work/accelerator ]]; then
  said=$(boot 15 kvm "rdinit=/bin/busybox -- echo booted" 2> /dev/null) || true
  if [[ $said == *booted* ]]; then echo kvm; else echo tcg; fi > "$work/accelerator"
fi
accelerator=$(< "$work/accelerator")
echo "Booting Linux $kernel with $accelerator"
boot 3600 "$accelerator" | tee "$work/log"
grep -q '^pytest exited with 0' "$work/log"
