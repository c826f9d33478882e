//! A machine or a process that is not as it should be: the error says which, and the fix.

use std::path::Path;

use testkit::{Fabric, Hidden, hiding, in_guest, on_both, rerun, role, run};
use ucma::ErrorKind;
use ucma::cm::{EventChannel, PortSpace};
use ucma::internal::sysfs;
use ucma::verbs::{Buffer, Device, ProtectionDomain};

use crate::pair::Pair;
use crate::support::*;

const NODE: &str = "/dev/infiniband/rdma_cm";

on_both!(a_forked_child_is_told_and_spoils_nothing);
in_guest!(
    what_is_missing_is_named,
    an_unprivileged_process_is_told_what_it_lacks,
    the_module_is_loaded_on_demand_or_named,
);

fn a_forked_child_is_told_and_spoils_nothing(fabric: Fabric) {
    let (server, pair) = Pair::on(fabric);
    // SAFETY: the test is alone in its process, and the child never returns to the harness.
    let child = unsafe { libc::fork() };
    if child == 0 {
        let checks = std::panic::AssertUnwindSafe(|| {
            let words = ["fork", "open a new one"];
            assert_fails(server.channel.try_next(), ErrorKind::ProcessChanged, &words);
            assert_fails(server.channel.create_id(PortSpace::Tcp), ErrorKind::ProcessChanged, &words);
            assert_fails(pair.client.id.disconnect_manual(), ErrorKind::ProcessChanged, &words);
            assert_fails(pair.client.id.establish_manual(), ErrorKind::ProcessChanged, &words);
            server.channel.shutdown();
            drop((server, pair));
            Pair::on(fabric).1.exchange();
        });
        let failed = std::panic::catch_unwind(checks).is_err();
        // SAFETY: it ends the process.
        unsafe { libc::_exit(failed.into()) };
    }
    let mut status = -1;
    // SAFETY: the pointer is to an int.
    assert_eq!((unsafe { libc::waitpid(child, &mut status, 0) }, status), (child, 0));
    pair.exchange();
    Pair::to(&server).exchange();
}

fn what_is_missing_is_named() {
    let open_device = || Device::open(Server::new(Fabric::roce().v4(0)).listener.device().unwrap());
    match role().as_deref() {
        Some("node") => {
            assert_fails(EventChannel::open(), ErrorKind::NotInstalled, &[NODE, "missing", "mknod"])
        }
        Some("provider") => assert_fails(open_device(), ErrorKind::NotInstalled, &["ibverbs-providers"]),
        Some("library") => assert_fails(open_device(), ErrorKind::NotInstalled, &["install libibverbs1"]),
        _ => {
            let cases =
                [("node", Hidden::CmNode), ("provider", Hidden::Providers), ("library", Hidden::Libibverbs)];
            for (role, hidden) in cases {
                run(&mut hiding(&[hidden], &rerun(role))).assert_success();
            }
        }
    }
}

fn become_nobody() {
    // SAFETY: the call touches no memory.
    assert_eq!(unsafe { libc::setuid(65_534) }, 0);
}

fn an_unprivileged_process_is_told_what_it_lacks() {
    use nix::sys::resource::{Resource, setrlimit};
    let fabric = Fabric::roce();
    match role().as_deref() {
        Some("no permission") => {
            become_nobody();
            assert_fails(
                EventChannel::open(),
                ErrorKind::PermissionDenied,
                &["no permission", NODE, "chmod"],
            );
        }
        Some("setuid") => {
            let old = channel();
            let id = old.create_id(PortSpace::Tcp).unwrap();
            setrlimit(Resource::RLIMIT_MEMLOCK, 64 << 10, 64 << 10).unwrap();
            become_nobody();
            let words = ["setuid", "open a new one"];
            assert_fails(old.try_next(), ErrorKind::ProcessChanged, &words);
            assert_fails(old.create_id(PortSpace::Tcp), ErrorKind::ProcessChanged, &words);
            assert_fails(id.bind(fabric.v4(0)), ErrorKind::ProcessChanged, &words);

            let id = channel().create_id(PortSpace::Tcp).unwrap();
            assert_fails(id.bind(fabric.v4(80)), ErrorKind::PermissionDenied, &["CAP_NET_BIND_SERVICE"]);
            Pair::on(fabric).1.exchange();

            let pd = ProtectionDomain::new(&Device::open_by_name(fabric.device).unwrap()).unwrap();
            let words = ["locked memory", "64 KiB", "ulimit -l"];
            assert_fails(Buffer::new(&pd, 1 << 20), ErrorKind::ResourceExhausted, &words);

            setrlimit(Resource::RLIMIT_NOFILE, 0, 0).unwrap();
            assert_fails(EventChannel::open(), ErrorKind::ResourceExhausted, &["ulimit -n"]);
        }
        _ => {
            run(&mut rerun("setuid")).assert_success();
            let _private = Change::new(&format!("chmod 600 {NODE}"), &format!("chmod 666 {NODE}"));
            run(&mut rerun("no permission")).assert_success();
        }
    }
}

fn the_module_is_loaded_on_demand_or_named() {
    let _unloaded = Change::new("rmmod rdma_ucm", "modprobe rdma_ucm");
    assert_fails(EventChannel::open(), ErrorKind::NotInstalled, &["not loaded", "modprobe rdma_ucm"]);

    // The guest's kernel finds no modules by itself. It runs its loader outside our root, `/host`.
    let _loader = Change::new(
        r#"printf '#!/bin/busybox sh\nexec /bin/chroot /host /sbin/modprobe %s "$@"\n' "$MODPROBE_OPTIONS" \
               >/run/loader
           chmod +x /run/loader
           echo /host/run/loader >/proc/sys/kernel/modprobe"#,
        "echo /sbin/modprobe >/proc/sys/kernel/modprobe",
    );
    assert!(!Path::new(sysfs::CM).exists());
    Server::new(Fabric::roce().v4(0));
    assert!(Path::new(sysfs::CM).exists());
}
