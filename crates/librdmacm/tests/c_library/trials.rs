//! The hazards of `docs/c-library.md`, and whatever else only our library does. Each is a function
//! in a C program.

use std::process::Command;
use std::time::Duration;

use testkit::{Fabric, ScratchDevice, WithoutRoce, c_program, in_guest, on_both, on_roce};

use crate::library::Library::Ours;

fn trial(program: &str, name: &str, fabric: Fabric) -> Command {
    let mut command = c_program(program);
    command.args([name, &fabric.v4(0).ip().to_string()]);
    command
}

macro_rules! trials {
    ($on:ident, $program:literal: $($name:ident)*) => {
        $on!($($name),*);
        $(fn $name(fabric: Fabric) {
            Ours.run(&mut trial($program, stringify!($name), fabric)).assert_success();
        })*
    };
}

trials! { on_both, "rdmacm_misuse":
    accept_with_nothing handshake_calls_on_a_connection synchronous_disconnect_twice no_descriptors_for_an_id
    no_descriptors_for_a_request destroy_listener_before_its_request destroy_request_before_its_ack
    migrate_listener_with_a_request nowait
}
trials! { on_roce, "rdmacm_misuse":
    route_before_address calls_without_a_device request_without_listening null_arguments destroy_absent_queues
    id_outlives_its_channel synchronous_leave destroy_attached_qp
}
trials! { on_roce, "rdmacm_threads":
    destroy_waits_for_the_ack migrate_waits_for_the_ack destroy_id_during_a_fetch migrate_during_a_fetch
    destroy_qp_during_a_fetch destroy_channel_under_readers destroy_listener_under_a_reader
    migrate_events_to_a_reader migrate_events_to_a_poller cancel_a_fetch cancel_a_command signal_a_fetch
}
trials! { on_both, "rdmacm_process": clean_up_after_fork }
trials! { on_roce, "rdmacm_process": fork_with_threads user_events address_events }

on_roce!(a_long_wait_is_reported);
on_roce!(guest: chroot_is_no_removal);
on_both!(guest: a_removed_device_is_released_with_its_last_id);

fn a_long_wait_is_reported(fabric: Fabric) {
    let mut program = Ours.spawn(&mut trial("rdmacm_threads", "long_wait", fabric));
    let report = program.wait_for_line("has waited");
    let culprit = format!("RDMA_CM_EVENT_ADDR_RESOLVED, fetched by thread {};", program.id());
    assert!(report.contains("rdma_destroy_id(") && report.contains(&culprit), "{report}");
    program.send_line("");
    assert_eq!(program.wait().success().stderr.trim_end(), report);
}

in_guest!(events_are_raised_on_a_host_with_only_iwarp);

fn events_are_raised_on_a_host_with_only_iwarp() {
    let _only_iwarp = WithoutRoce::new();
    for (program, name) in [
        ("rdmacm_process", "user_events"),
        ("rdmacm_process", "address_events"),
        ("rdmacm_threads", "destroy_channel_under_readers"),
        ("rdmacm_threads", "destroy_listener_under_a_reader"),
        ("rdmacm_threads", "migrate_events_to_a_reader"),
        ("rdmacm_threads", "migrate_events_to_a_poller"),
    ] {
        Ours.run(&mut trial(program, name, Fabric::iwarp())).assert_success();
    }
}

fn chroot_is_no_removal(fabric: Fabric) {
    Ours.run(&mut trial("rdmacm_process", "chroot_is_no_removal", fabric)).assert_success();
}

fn a_removed_device_is_released_with_its_last_id(fabric: Fabric) {
    let device = ScratchDevice::new(fabric.transport);
    let mut program = Ours.spawn(&mut trial("rdmacm_process", "device_removal", device.fabric()));
    program.wait_for_line("bound");
    // This waits until the program, which keeps running, has let go of the device.
    device.delete();
    program.wait_for_line("released");
    device.add();
    program.send_line("");
    program.wait().assert_success();
}

mod long {
    use super::*;

    trials! { on_roce, "rdmacm_misuse": many_ids }
    on_both!(valgrind_finds_nothing_in_a_thousand_connections);
    on_roce!(guest: valgrind_finds_nothing_in_any_function);

    fn valgrind(program: Command) {
        let mut valgrind = Command::new("valgrind");
        valgrind
            .args(["--leak-check=full", "--error-exitcode=9"])
            .arg(program.get_program())
            .args(program.get_args());
        let ended =
            Ours.spawn(&mut valgrind).end(|child| child.with_patience(Duration::from_secs(1100)).wait());
        let report = ended.success().stderr;
        assert!(report.contains("ERROR SUMMARY: 0 errors"), "{report}");
    }

    fn valgrind_finds_nothing_in_a_thousand_connections(fabric: Fabric) {
        valgrind(trial("rdmacm_misuse", "a_thousand_connections", fabric));
    }

    fn valgrind_finds_nothing_in_any_function(fabric: Fabric) {
        let mut parity = c_program("rdmacm_parity");
        parity.arg(fabric.v4(0).ip().to_string());
        valgrind(parity);
        valgrind(trial("rdmacm_misuse", "nowait", fabric));
        valgrind(trial("rdmacm_process", "address_events", fabric));
    }
}
