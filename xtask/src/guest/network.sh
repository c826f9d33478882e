#!/bin/bash
# Creates the guest's interfaces and RDMA devices, as listed in docs/contributing.md.
set -euo pipefail

# Addresses are usable at once, on interfaces that tests add too.
echo 0 >/proc/sys/net/ipv6/conf/default/accept_dad

ip -batch - <<END
link set lo up
link add v0 type veth peer name v1
link add d0 type dummy
link add plain0 type dummy
END

# Writes the variable that describes an interface, and its device, to the testkit.
describe() { echo "export UCMA_TEST_$1='$2'"; }

interface() {
  local name=$1 ipv4=$2 ipv6=$3
  ip -batch - <<END
link set $name up
address add $ipv4/24 dev $name
address add $ipv6/64 dev $name nodad
END
}

device() {
  local role=$1 name=$2 driver=$3
  shift 3
  interface "$@"
  rdma link add "$name" type "$driver" netdev "$1"
  describe "$role" "$name $*"
}

# Both ends of the veth pair are local, so the kernel would take a short cut between them. Instead,
# a client of either address leaves through the other device, and its packets cross the pair.
cross() {
  local family=$1 first=$2 second=$3
  ip "$family" -batch - <<END
route add $second dev v0 src $first table 100
route add $first dev v1 src $second table 100
rule add pref 10 iif v0 lookup local
rule add pref 10 iif v1 lookup local
rule add pref 15 from $first to $first lookup local
rule add pref 15 from $second to $second lookup local
rule add pref 20 lookup 100
rule add pref 30 lookup local
rule del pref 0
END
}

# /dev is the only writable place that is still there when the job starts.
exec >/dev/.environment
device ROCE rxe0 rxe v0 192.0.2.1 2001:db8::1
device ROCE_PEER rxe1 rxe v1 192.0.2.2 2001:db8::2
if [ -d /sys/module/siw ]; then
  device IWARP siw0 siw d0 198.51.100.1 2001:db8:1::1
fi
interface plain0 203.0.113.1 2001:db8:2::1
describe PLAIN "none plain0 203.0.113.1 2001:db8:2::1"
describe GUEST 1

for settings in /proc/sys/net/ipv4/conf/{all,v0,v1}; do
  echo 1 >"$settings/accept_local"
  echo 0 >"$settings/rp_filter"
done
cross -4 192.0.2.1 192.0.2.2
cross -6 2001:db8::1 2001:db8::2

# A veth peer answers a neighbour query before the kernel's RDMA resolver has begun to wait for the
# answer. The resolver then sleeps until its timeout or the next neighbour update, some 25 s later.
# Stale entries are usable at once, and otherwise behave like learnt ones.
read -r first_mac </sys/class/net/v0/address
read -r second_mac </sys/class/net/v1/address
ip -batch - <<END
neighbour replace 192.0.2.2 dev v0 lladdr $second_mac nud stale
neighbour replace 2001:db8::2 dev v0 lladdr $second_mac nud stale
neighbour replace 192.0.2.1 dev v1 lladdr $first_mac nud stale
neighbour replace 2001:db8::1 dev v1 lladdr $first_mac nud stale
END

# More pairs like that one exist only on demand, since every test sees every device.
cat >/dev/rails <<'SCRIPT'
#!/bin/bash
# /dev/rails add COUNT [rxe|siw], or /dev/rails delete. Rail N joins railNa, at 198.19.N.1, to railNb, at 198.19.N.2.
set -euo pipefail

# end NAME OWN_IP OTHER_IP OTHER_MAC
end() {
  echo "link set $1 up
address add $2/24 dev $1
route add $3 dev $1 src $2 table 100
rule add pref 11 iif $1 lookup local
rule add pref 11 from $2 to $2 lookup local
neighbour replace $3 dev $1 lladdr $4 nud stale"
}

case ${1:-} in
  add)
    for ((rail = 0; rail < ${2:?how many rails?}; rail++)); do
      printf -v mac 02:%02x:%02x:00:%02x: $((RANDOM % 256)) $((RANDOM % 256)) $rail
      echo "link add rail${rail}a address ${mac}0a type veth peer name rail${rail}b address ${mac}0b"
      end rail${rail}a 198.19.$rail.1 198.19.$rail.2 "${mac}0b"
      end rail${rail}b 198.19.$rail.2 198.19.$rail.1 "${mac}0a"
    done | ip -batch -
    for settings in /proc/sys/net/ipv4/conf/rail*; do
      echo 1 >"$settings/accept_local"
      echo 0 >"$settings/rp_filter"
      echo "link add ${3:-rxe}_${settings##*/} type ${3:-rxe} netdev ${settings##*/}"
    done | rdma -b - ;;
  delete)
    shopt -s nullglob
    for device in /sys/class/infiniband/*_rail*; do echo "link delete ${device##*/}"; done | rdma -b -
    for link in /sys/class/net/rail*a; do echo "link delete ${link##*/}"; done | ip -batch -
    ip rule flush pref 11 ;;
  *) sed -n '2s/^# //p' "$0" >&2 && exit 2 ;;
esac
SCRIPT
chmod +x /dev/rails

# The first packet of each kind makes the kernel choose a secret and patch its own code, which can crash
# it under QEMU 7.2 once several CPUs run. So send those now, to closed ports of the guest's own.
for address in 192.0.2.1 2001:db8::1 198.51.100.1 2001:db8:1::1; do
  for protocol in tcp udp; do
    timeout 5 bash -c "echo >/dev/$protocol/$address/9" 2>/dev/null || true
  done
done
sleep 0.5
