# Runs in the guest: joins two Soft-RoCE adapters with a cable, and then runs its arguments.
set -eu
export PATH=/usr/local/bin:/usr/bin:/usr/sbin HOME=/tmp LANG=C.UTF-8 SGLANG_HOST_IP=127.0.0.1
export PYTHONUNBUFFERED=1 PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 PYTEST_PLUGINS=pytest_timeout
export PYTHONDONTWRITEBYTECODE=1 NUMBA_CACHE_DIR=/scratch/numba
ulimit -l unlimited -n 65535
echo localhost >/proc/sys/kernel/hostname
# A restarted rank can then take its predecessor's port at once.
echo 0 >/proc/sys/net/ipv4/tcp_max_tw_buckets

ip link set lo up
ip link add end0 mtu 9000 type veth peer name end1 mtu 9000
# Both ends are this host's, so the kernel would go through lo, where no adapter listens. These
# rules come before its table of local addresses, and send the adapters' packets over the cable.
echo 1 >/proc/sys/net/ipv4/conf/all/accept_local
ip rule add pref 10 lookup local
ip rule del pref 0
for end in 0 1; do
    ip address add "192.0.2.$((1 + end))/24" dev "end$end"
    ip link set "end$end" up
    ip rule add pref 5 iif lo oif "end$end" to "192.0.2.$((2 - end))" lookup main
done
for end in 0 1; do
    rdma link add "rxe$end" type rxe netdev "end$end"
done

cp /scratch/bounded_retries.so /tmp
LD_PRELOAD=/tmp/bounded_retries.so exec "$@"
