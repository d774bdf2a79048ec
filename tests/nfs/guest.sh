#!/usr/bin/env bash
# The first process of the guest that run.sh boots: it starts the NFS server, and then pytest.
# Its root is the host's, under an overlay in memory, so what it writes never reaches the host.
set -euo pipefail
if (($$ != 1)) || [[ ! -f /arguments ]]; then
  echo "This script is for the guest alone; use make test-nfs." >&2
  exit 1
fi
cd "$(dirname "$0")/../.."
packages=$PWD/build/nfs/packages
export PATH=$PWD/.venv/bin:/usr/sbin:/usr/bin:/sbin:/bin HOME=/root
busybox=$(PATH=$packages/bin:$packages/usr/bin command -v busybox)
trap '"$busybox" poweroff -f' EXIT

mount -t proc proc /proc
mount -t sysfs sysfs /sys
mount -t devtmpfs dev /dev
mkdir -p /dev/shm /export
ln -s /proc/self/fd /dev/fd
for folder in /dev/shm /run /export; do
  mount -t tmpfs tmpfs "$folder"
done
"$busybox" ip link set lo up

server() {
  PATH=$packages/sbin:$packages/usr/sbin:$PATH \
    LD_LIBRARY_PATH=$packages/lib/x86_64-linux-gnu:$packages/usr/lib/x86_64-linux-gnu "$@"
}
cp "$packages/etc/netconfig" /etc/ 2> /dev/null || [[ -f /etc/netconfig ]]
printf 'sunrpc 111/tcp portmapper\nsunrpc 111/udp portmapper\nnfs 2049/tcp\n' > /etc/services
printf 'tcp 6 TCP\nudp 17 UDP\n' > /etc/protocols
echo '_rpc:x:990:65534::/run/rpcbind:/usr/sbin/nologin' >> /etc/passwd
echo '127.0.0.1 localhost' > /etc/hosts
rm -rf /etc/exports.d /var/lib/nfs
mkdir -p /var/lib/nfs/v4recovery /run/rpcbind
touch /var/lib/nfs/{etab,rmtab}
echo '/export 127.0.0.1(rw,sync,fsid=0,no_root_squash,no_subtree_check)' > /etc/exports
mount -t nfsd nfsd /proc/fs/nfsd
server rpcbind
server exportfs -r
server rpc.mountd
server rpc.nfsd --grace-time 10 4

mapfile -d '' -t arguments < /arguments
status=0
export GLOO_SOCKET_IFNAME=lo OMP_NUM_THREADS=1 PYTEST_DISABLE_PLUGIN_AUTOLOAD=1
export PYTHONPYCACHEPREFIX=$PWD/build/nfs/bytecode
python -m pytest -p pytest_timeout -p no:cacheprovider --basetemp /run/pytest --color no \
  --timeout 1200 --durations 5 tests/nfs "${arguments[@]}" || status=$?
echo "pytest exited with $status on Linux $(uname -r)"
