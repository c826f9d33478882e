#!/bin/busybox sh
# The guest's first process. If it fails, the kernel panics and QEMU exits.
set -eu
/bin/busybox --install -s /bin
export PATH=/bin:/sbin:/usr/bin:/usr/sbin

share() { mount -t 9p -o "trans=virtio,version=9p2000.L,msize=512000${3:-}" "$1" "$2"; }

mount_host() {
  share host /host ,ro,cache=loose
  mount -t proc proc /host/proc
  mount -t sysfs sys /host/sys
  mount -t devtmpfs dev /host/dev
  mount -t tmpfs run /host/run
  . /mount-usr
}

for module in /modules/*; do insmod "$module"; done
rm -r /modules
mount_host
cp /network /host/run/
chroot /host /bin/bash /run/network
# The other CPUs start only now: QEMU 7.2 can crash a kernel that patches its own code on several.
for cpu in /host/sys/devices/system/cpu/cpu[1-9]*/online; do
  [ ! -e "$cpu" ] || echo 1 >"$cpu"
done

# Up to here every run is the same, so the host may save the guest and resume it for each job.
# QEMU saves no guest that has a folder mounted, and the host's files will have changed anyway.
[ ! -s /mount-usr ] || umount /host/usr
umount /host/proc /host/sys /host/dev /host/run /host
stty -echo
echo "waiting for a job"
read -r _

mount_host
cd /host
mkdir -p run/job run/out run/tmp run/overlay/upper run/overlay/work dev/shm dev/pts
chmod 1777 run/tmp run/overlay/upper
mount -t tmpfs shm dev/shm
mount -t devpts -o ptmxmode=666 pts dev/pts
mount -t overlay -o lowerdir=tmp,upperdir=run/overlay/upper,workdir=run/overlay/work tmp tmp
ln -s /proc/self/fd dev/fd
ln -s fd/0 dev/stdin
ln -s fd/1 dev/stdout
ln -s fd/2 dev/stderr
share job run/job
share out run/out
date -s "@$(cat run/job/time)" >/dev/null
ulimit -l unlimited
ulimit -n 1048576

# Through a pipe, because a command that opened /dev/stderr anew would truncate a file.
mkfifo -m 666 /output
cat /output >>run/job/output &
relay=$!
: >run/job/started
status=0
setsid chroot /host /bin/bash /run/job/command </dev/null >/output 2>&1 || status=$?

# The relay ends with the last writer, so end what the command left behind.
killall5 -KILL -o "$relay" || true
(sleep 5 && kill "$relay") &
wait "$relay" || true
[ ! -e run/job/dmesg ] || dmesg -r >run/job/dmesg
echo "$status" >run/job/status
poweroff -f -n
