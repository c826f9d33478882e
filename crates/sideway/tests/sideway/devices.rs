//! Which context an id gets, and for how long.

use std::sync::Arc;

use testkit::{Fabric, ScratchDevice, Transport, in_guest, shell};
use ucma_sideway::ibverbs::device::DeviceInfo;
use ucma_sideway::rdmacm::communication_manager::*;

use crate::on_ucma::support::*;

in_guest!(devices_with_one_guid_are_told_apart_and_closed_with_their_last_user);

fn bound(fabric: Fabric) -> End {
    let end = End::new(PortSpace::Tcp);
    end.id.bind_addr(fabric.v4(0)).unwrap();
    end
}

fn devices_with_one_guid_are_told_apart_and_closed_with_their_last_user() {
    // A soft device makes its GUID of its interface's hardware address.
    let (original, scratch) = (Fabric::roce(), ScratchDevice::new(Transport::Roce));
    let twin = scratch.fabric();
    scratch.delete();
    let (from, to) = (original.interface.name, twin.interface.name);
    shell(&format!("ip link set {to} address $(cat /sys/class/net/{from}/address)"));
    scratch.add();

    let ends = [original, twin].map(bound);
    let contexts = ends.each_ref().map(|end| end.id.get_device_context().unwrap());
    assert_eq!(contexts[0].guid().as_u64(), contexts[1].guid().as_u64());
    assert_eq!(contexts.each_ref().map(|context| context.name()), [original.device, twin.device]);

    let watched = Arc::downgrade(&contexts[1]);
    drop(contexts);
    assert_eq!(watched.strong_count(), 1, "the id keeps its device open");
    drop(ends);
    assert_eq!(watched.strong_count(), 0);
    // This would wait for as long as the device is open.
    scratch.delete();
}
