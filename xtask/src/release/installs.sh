# Runs in the guest, with $built, $dist and $address set.

# pair PORT SERVER CLIENT: the client must succeed once the server listens.
pair() {
  $2 >/dev/null &
  until rdma resource show cm_id | grep -q "LISTEN.*:$1\b"; do
    kill -0 $!
    sleep 0.1
  done
  $3
  kill $! 2>/dev/null || true
}

pair 7001 "$built/debug/from_package_server $address:7001" "$built/debug/from_package_client $address:7001"
"$built/debug/from_package_sideway" "$address"
echo "ok: a project on the packaged crates"

pair 7002 "$built/debug/from_git_server $address:7002" "$built/debug/from_git_client $address:7002"
"$built/debug/from_git_sideway" "$address"
echo "ok: a project on the git repository"

for ucma in "$built"/from_{package,git}/bin/ucma; do
  port=$((${port:-7010} + 1))
  pair $port "$ucma ping --listen $address:$port --count 3" "$ucma ping $address:$port --count 3"
  echo "ok: $ucma"
done

# The machine's files are read-only here, so the package goes into layers that are lost with the guest.
modprobe overlay
for folder in /usr /etc /var; do
  layer=$(mktemp -d)
  mkdir "$layer/upper" "$layer/work"
  mount -t overlay overlay -o "lowerdir=$folder,upperdir=$layer/upper,workdir=$layer/work" $folder
done
dpkg --no-triggers --install "$dist"/ucma-librdmacm_*.deb
ucma-librdmacm enable
ldd "$(command -v rping)" | grep /usr/lib/ucma/librdmacm.so.1
pair 7004 "rping -s -a $address -p 7004 -C 3" "rping -c -a $address -p 7004 -C 3 -V"
echo "ok: the Debian package"
