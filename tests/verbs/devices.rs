//! Finding devices, and saying why one cannot be used.

use std::fs::File;
use std::net::IpAddr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use testkit::{
    Fabric, Hidden, PATIENCE, ScratchDevice, c_program, eventually, hiding, in_guest, on_both, on_roce,
    open_descriptors, rerun, role, run, shell,
};
use ucma::cm::Transport;
use ucma::verbs::{AsyncEventKind, Buffer, CompletionChannel, Device, LinkLayer, PortState, Work};
use ucma::{ErrorKind, Result};

use crate::pair::{Host, Pair, assert_fails};

on_both!(a_device_describes_itself, a_device_is_shared_and_closes_with_its_last_user);
on_both!(guest: a_device_comes_goes_and_returns);
on_roce!(running_out_of_descriptors_is_named, a_child_lists_devices_though_a_thread_of_its_parent_was_at_it);
on_roce!(guest: a_port_that_goes_down_raises_an_event);
in_guest!(what_is_missing_is_named, an_unprivileged_user_learns_the_limits);

fn a_device_describes_itself(fabric: Fabric) -> Result<()> {
    let device = Device::open_by_name(fabric.device)?;
    assert!(Device::list()?.contains(device.info()));
    assert_eq!(device.transport() == Transport::Iwarp, fabric.is_iwarp());
    let listing = shell(&format!("rdma dev show {}", fabric.device));
    assert!(listing.starts_with(&format!("{}: ", device.info().index().unwrap())), "{listing}");
    assert!(listing.replace(':', "").contains(&format!("{:016x}", device.info().guid())), "{listing}");
    assert!(device.limits().queue_depth >= 16 && device.limits().read_depths.responder > 0);

    let port = device.port(1)?;
    assert_eq!((port.state, port.link_layer), (PortState::Active, LinkLayer::Ethernet));
    assert!([1024, 2048, 4096].contains(&port.mtu));
    if let (IpAddr::V4(ip), false) = (fabric.v4(0).ip(), fabric.is_iwarp()) {
        assert!(device.gids(1)?.iter().any(|(_, gid)| *gid == ip.to_ipv6_mapped().octets()));
    }
    assert_fails(Device::open_by_name("absent\n"), ErrorKind::NoDevice, r#""absent\n"; this host has"#);
    Ok(())
}

fn a_device_is_shared_and_closes_with_its_last_user(fabric: Fabric) -> Result<()> {
    let before = open_descriptors();
    let openers = [(); 4].map(|()| thread::spawn(move || Device::open_by_name(fabric.device).unwrap()));
    let devices = openers.map(|opener| opener.join().unwrap());
    assert!(devices.iter().all(|device| *device == devices[0]));
    let buffer = Buffer::new(&Host::new(fabric)?.pd, 1)?;
    drop(devices);
    assert!(open_descriptors() > before);
    drop(buffer);
    assert_eq!(open_descriptors(), before);
    Ok(())
}

fn a_device_comes_goes_and_returns(fabric: Fabric) -> Result<()> {
    let bystander = Host::new(fabric)?;
    let scratch = ScratchDevice::new(fabric.transport);
    let (fabric, descriptors) = (scratch.fabric(), open_descriptors());
    let pair = Pair::new(fabric)?;
    let (first_index, port) = (pair.client.pd.device().info().index(), pair.ids[0].device()?);
    pair.server_qp.post_receive(0, Buffer::new(&pair.server.pd, 8)?)?;
    thread::scope(|scope| {
        scope.spawn(|| scratch.delete());
        eventually("the device is unlisted", || Device::open_by_name(fabric.device).is_err());
        drop(pair);
    });
    assert_eq!(open_descriptors(), descriptors);
    assert_fails(Device::open(port), ErrorKind::DeviceRemoved, "removed");
    bystander.builder().build()?;

    scratch.add();
    let pair = Pair::new(fabric)?;
    assert_ne!(pair.client.pd.device().info().index(), first_index);
    pair.server_qp.post_receive(0, ())?;
    pair.client_qp.post(Work::send(()))?;
    pair.server.next().result()
}

fn a_port_that_goes_down_raises_an_event(fabric: Fabric) -> Result<()> {
    let scratch = ScratchDevice::new(fabric.transport);
    let device = Device::open_by_name(scratch.fabric().device)?;
    shell(&format!("ip link set {} down", scratch.fabric().interface.name));
    let mut events = std::iter::repeat_with(|| device.next_event_timeout(PATIENCE).unwrap());
    let event = events.find(|event| event.kind() == AsyncEventKind::PortError).unwrap();
    assert_eq!((event.port(), event.qp_number()), (Some(1), None));
    assert_eq!(device.port(1)?.state, PortState::Down);
    Ok(())
}

fn running_out_of_descriptors_is_named(fabric: Fabric) -> Result<()> {
    let device = Device::open_by_name(fabric.device)?;
    setrlimit(Resource::RLIMIT_NOFILE, 64, getrlimit(Resource::RLIMIT_NOFILE).unwrap().1).unwrap();
    let _hogs: Vec<_> = std::iter::from_fn(|| File::open("/dev/null").ok()).collect();
    assert_fails(CompletionChannel::new(&device), ErrorKind::ResourceExhausted, "ulimit -n");
    assert_fails(Device::list(), ErrorKind::ResourceExhausted, "ulimit -n");
    Ok(())
}

fn what_is_missing_is_named() {
    if let Some(words) = role() {
        assert_fails(Device::open_by_name(Fabric::iwarp().device), ErrorKind::NotInstalled, &words);
        if words.contains("no provider for") {
            Host::new(Fabric::roce()).expect("one unusable device spoils no other");
        } else {
            assert_fails(Device::list(), ErrorKind::NotInstalled, &words);
        }
        return;
    }
    for (hidden, words) in [
        (Hidden::Libibverbs, "install libibverbs1"),
        (Hidden::Providers, "install ibverbs-providers"),
        (Hidden::Files { folder: "/etc/libibverbs.d", names: "siw*" }, "no provider for siw0"),
        (Hidden::VerbsNodes, "--device /dev/infiniband"),
    ] {
        run(&mut hiding(&[hidden], &rerun(words))).assert_success();
    }
}

fn an_unprivileged_user_learns_the_limits() -> Result<()> {
    const NOBODY: u32 = 65534;
    let scratch = ScratchDevice::new(testkit::Transport::Roce);
    let name = scratch.fabric().device;
    let node = format!("$(grep -lx {name} /sys/class/infiniband_verbs/*/ibdev | cut -d/ -f5)");
    shell(&format!("chmod 600 /dev/infiniband/{node}"));
    setrlimit(Resource::RLIMIT_MEMLOCK, 64 << 10, 64 << 10).unwrap();
    // SAFETY: it takes no pointer. Root stays the saved user, to remove the device afterwards.
    assert_eq!(unsafe { libc::seteuid(NOBODY) }, 0);
    let forbidden = Device::open_by_name(name);
    let pinned = [Fabric::roce(), Fabric::iwarp()].map(|fabric| Buffer::new(&Host::new(fabric)?.pd, 1 << 20));
    // SAFETY: as above.
    assert_eq!(unsafe { libc::seteuid(0) }, 0);

    assert_fails(forbidden, ErrorKind::PermissionDenied, "no permission for /dev/infiniband/uverbs");
    for outcome in pinned {
        assert_fails(outcome, ErrorKind::ResourceExhausted, "limited to 64 KiB");
    }
    Ok(())
}

on_both!(guest: the_kernel_names_the_driver);
on_roce!(guest: the_driver_is_known_without_netlink);

fn the_kernel_names_the_driver(fabric: Fabric) -> Result<()> {
    let expected = if fabric.is_iwarp() { "siw" } else { "rxe" };
    assert_eq!(Device::open_by_name(fabric.device)?.driver(), Some(expected));
    Ok(())
}

/// As an unknown one, Soft-RoCE would hold up each destroy with a wait for a flush that never comes.
fn the_driver_is_known_without_netlink(fabric: Fabric) -> Result<()> {
    if role().is_some() {
        return the_kernel_names_the_driver(fabric);
    }
    run(rerun("sandboxed").env("LD_PRELOAD", c_program("forbid_netlink.so").get_program())).assert_success();
    Ok(())
}

fn a_child_lists_devices_though_a_thread_of_its_parent_was_at_it(_: Fabric) -> Result<()> {
    let (devices, is_over) = (Device::list()?, AtomicBool::new(false));
    let list_in_child = || {
        // SAFETY: the call touches no memory. Its signal ends a child that hangs.
        unsafe { libc::alarm(30) };
        Device::list().is_ok_and(|listed| listed == devices)
    };
    let all_have_listed = thread::scope(|scope| {
        scope.spawn(|| {
            while !is_over.load(Ordering::Relaxed) && Device::list().is_ok() {
                thread::sleep(Duration::from_micros(200));
            }
        });
        let outcome = (0..20).all(|_| testkit::holds_after_fork(list_in_child));
        is_over.store(true, Ordering::Relaxed);
        outcome
    });
    assert!(all_have_listed);
    Ok(())
}
