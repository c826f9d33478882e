//! Devices that come and go, hide, or look alike.

use std::collections::HashSet;
use std::net::Ipv4Addr;
use std::thread;

use testkit::{
    Fabric, Hidden, KernelLog, PATIENCE, Resources, ScratchDevice, eventually, hiding, in_guest,
    kernel_version, on_both, on_roce, open_descriptors, rerun, role, run, shell,
};
use ucma::ErrorKind;
use ucma::cm::{EventKind, Params, PortSpace};
use ucma::verbs::Device;

use crate::pair::{Pair, complete};
use crate::support::*;

on_both!(guest: a_device_is_removed_under_live_connections_and_comes_back);
on_roce!(guest: devices_may_share_a_guid, a_request_on_a_removed_device_is_gone);
on_both!(guest: a_refusal_of_an_id_that_is_ready_does_not_blame_its_state);
on_roce!(guest: a_bonds_failover_changes_the_address);
in_guest!(a_hidden_device_does_not_spoil_the_others);

fn a_device_is_removed_under_live_connections_and_comes_back(fabric: Fabric) {
    let mut log = KernelLog::mark();
    let (_bystanders_server, bystanders) = Pair::on(fabric);
    let wildcard = Server::new((Ipv4Addr::UNSPECIFIED, 0).into());
    let scratch = ScratchDevice::new(fabric.transport);
    let fabric = scratch.fabric();
    let descriptors = open_descriptors();

    let server = Server::new(fabric.v4(0));
    let pairs = [Pair::to(&server), Pair::to(&server)];
    pairs.iter().for_each(Pair::exchange);
    let routed = Client::new(server.address);
    let old_index = server.listener.device().unwrap().index();

    thread::scope(|scope| {
        let removal = scope.spawn(|| scratch.delete());
        // The kernel tears down one end after the other, so an end may see its peer go first.
        let removed = |channel: &ucma::cm::EventChannel| loop {
            let event = channel.next_timeout(PATIENCE).unwrap();
            if event.kind() != EventKind::Disconnected {
                let event = event.require(EventKind::DeviceRemoved).unwrap();
                assert_says(&event.error().unwrap(), ErrorKind::DeviceRemoved, &["device was removed"]);
                break event.key();
            }
        };
        let expected =
            HashSet::from([server.listener.key(), pairs[0].server.id.key(), pairs[1].server.id.key()]);
        assert_eq!(HashSet::from([(); 3].map(|()| removed(&server.channel))), expected);
        for pair in &pairs {
            assert_eq!(removed(&pair.client_channel), pair.client.id.key());
        }
        assert_eq!(removed(&routed.channel), routed.id.key());
        assert_fails(routed.id.connect_manual(1, &Params::new()), ErrorKind::DeviceRemoved, &["removed"]);
        for id in [&routed.id, &pairs[0].client.id, &pairs[1].client.id] {
            eventually("commands fail", || id.paths().is_err_and(|it| it.kind() == ErrorKind::DeviceRemoved));
        }

        for mut pair in pairs {
            let client = &mut pair.client;
            assert_fails(client.id.disconnect(&mut client.queues), ErrorKind::DeviceRemoved, &["removed"]);
            // Later versions of Soft-RoCE do not wait for their users; see `backports`.
            if fabric.is_iwarp() || kernel_version() <= (6, 12) {
                assert!(complete(client.queues.qp.receive_cq()).is_flushed());
            }
        }
        // Ids alone hold up nothing.
        removal.join().unwrap();
    });
    drop((server, routed));
    assert_eq!(open_descriptors(), descriptors);
    assert!(Device::list().unwrap().iter().all(|info| info.name() != fabric.device));
    bystanders.exchange();

    scratch.add();
    let (server, pair) = Pair::on(fabric);
    pair.exchange();
    assert_ne!(server.listener.device().unwrap().index(), old_index);
    let client = Client::new(fabric.v4(wildcard.address.port()));
    Pair::join(&wildcard, client, Params::new(), Params::new()).exchange();
    drop((server, pair, wildcard, bystanders, _bystanders_server));
    assert_eq!(Resources::current(), Resources::default());
    log.assert_clean();
}

/// The first moments of a removal give the same bare EINVAL, but too briefly to be caught at will.
fn a_refusal_of_an_id_that_is_ready_does_not_blame_its_state(fabric: Fabric) {
    let scratch = ScratchDevice::new(fabric.transport);
    let fabric = scratch.fabric();
    let (outcome, other_cause) = if fabric.is_iwarp() {
        (Client::new(fabric.v4(7)).id.connect_manual(0xff_fff0, &Params::new()), "no queue pair with that")
    } else {
        shell(&format!("ip link set {} mtu 300", fabric.interface.name));
        (resolved(&channel(), PortSpace::Tcp, fabric.v4(7)).resolve_route(PATIENCE), "MTU is too small")
    };
    assert_fails(outcome, ErrorKind::NoDevice, &["being removed", other_cause]);
}

/// The kernel raises no event for a request that is not accepted yet.
fn a_request_on_a_removed_device_is_gone(fabric: Fabric) {
    let scratch = ScratchDevice::new(fabric.transport);
    let server = Server::new(scratch.fabric().v4(0));
    let _client = Client::phantom(server.address);
    let request = server.request();
    scratch.delete();

    let failure = request.accept_manual(phantom_qp(), &Params::new()).unwrap_err();
    assert_says(failure.error(), ErrorKind::DeviceRemoved, &["device was removed"]);
    assert!(failure.into_request().is_none());
}

/// A soft device makes its GUID of its interface's hardware address. That is also how Linux 6.1
/// finds an address's iWARP device, so there the kernel itself confuses such twins.
fn devices_may_share_a_guid(fabric: Fabric) {
    let twins = [(); 2].map(|()| {
        let twin = ScratchDevice::new(fabric.transport);
        twin.delete();
        shell(&format!("ip link set {} address 02:00:00:00:00:77", twin.fabric().interface.name));
        twin.add();
        twin
    });
    let [first, second] = twins.each_ref().map(|twin| {
        let (server, pair) = Pair::on(twin.fabric());
        assert_eq!(pair.server.queues.qp.device().name(), twin.fabric().device);
        pair.exchange();
        // The device stays open, but the connection ends: on RoCE the kernel tells peers apart by GUID
        // and queue pair number, and would take the twin's connection for a stale copy of this one.
        (server.listener.device().unwrap(), pair.server.queues)
    });
    assert_eq!(first.0.guid(), second.0.guid());
    assert_ne!(first.0.index(), second.0.index());
}

fn a_hidden_device_does_not_spoil_the_others() {
    let (hidden, visible) = (Fabric::roce(), Fabric::iwarp());
    if let Some(missing) = role() {
        Pair::on(visible).1.exchange();
        let port = Server::new(hidden.v4(0)).listener.device().unwrap();
        assert_fails(Device::open(port), ErrorKind::NotInstalled, &[&missing]);
        assert!(Device::list().unwrap().iter().all(|info| info.name() != hidden.device));
        return;
    }
    let node = shell(&format!(
        "basename $(dirname $(grep -lx {} /sys/class/infiniband_verbs/*/ibdev))",
        hidden.device
    ));
    let node = &*node.trim().to_owned().leak();
    let without_node = Hidden::Files { folder: "/dev/infiniband", names: node };
    run(&mut hiding(&[without_node], &rerun(&format!("{node} does not exist")))).assert_success();
    let without_provider = Hidden::Files { folder: "/etc/libibverbs.d", names: "rxe.driver" };
    run(&mut hiding(&[without_provider], &rerun("no provider for rxe0; install"))).assert_success();
}

fn a_bonds_failover_changes_the_address(_: Fabric) {
    let _bond = Change::new(
        "modprobe bonding max_bonds=0
         ip -batch - <<END
         link add failover0 up type bond mode active-backup fail_over_mac active
         link add leg0 master failover0 type dummy
         link add leg1 master failover0 type dummy
         address add 198.18.200.1/24 dev failover0\nEND
         rdma link add rxe_failover type rxe netdev failover0",
        "rdma link delete rxe_failover; for link in failover0 leg0 leg1; do ip link delete $link; done",
    );
    let channel = channel();
    let id = channel.create_id(PortSpace::Tcp).unwrap();
    id.bind(([198, 18, 200, 1], 0)).unwrap();

    shell("ip link set failover0 type bond active_slave leg1");
    let event = expect(&channel, EventKind::AddressChanged);
    assert!(event.key() == id.key() && event.error().is_none(), "{event:?}");
}
