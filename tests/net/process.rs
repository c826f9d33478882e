//! What connections cost the process, and what happens when it or its devices change.

use std::thread;
use std::time::Duration;

use testkit::{
    CountingAllocator, Fabric, Netem, ScratchDevice, eventually_eq, on_both, on_roce, open_descriptors,
};
use ucma::ErrorKind;
use ucma::net::{Connection, Listener};
use ucma::verbs::{Buffer, Work};

use crate::support::{assert_fails, assert_nothing_is_left};

on_both!(
    waiting_takes_no_cpu_and_messages_take_no_allocation,
    a_forked_child_starts_afresh_and_harms_nothing
);
on_both!(guest: a_removed_device_ends_its_connections_and_a_new_one_works);
on_roce!(forgetting_an_operation_leaves_its_buffer_with_the_connection);
on_roce!(
    guest: after_setuid_an_old_listener_says_so_and_a_new_one_works,
    a_neighbour_that_answers_late_is_found_by_a_later_try,
);

fn connect(listener: &Listener) -> (Connection, Connection) {
    thread::scope(|scope| {
        let server = scope.spawn(|| listener.accept().unwrap());
        (Connection::connect(listener.local_addr()).unwrap(), server.join().unwrap())
    })
}

fn pass(from: &Connection, to: &Connection) {
    from.send(&[7; 1000]).unwrap();
    assert_eq!(*to.recv().unwrap(), [7; 1000]);
    from.flush().unwrap();
}

fn context_switches() -> i64 {
    // SAFETY: all zeros is a valid `rusage`, and the call fills it.
    unsafe {
        let mut usage = std::mem::zeroed();
        libc::getrusage(libc::RUSAGE_SELF, &mut usage);
        usage.ru_nvcsw
    }
}

fn waiting_takes_no_cpu_and_messages_take_no_allocation(fabric: Fabric) {
    let (descriptors, threads) =
        (open_descriptors(), || std::fs::read_dir("/proc/self/task").unwrap().count());
    let threads_before = threads();
    thread::spawn(move || {
        let (client, server) = connect(&Listener::bind(fabric.v4(0)).unwrap());
        pass(&client, &server);
        let before = context_switches();
        assert_fails(client.recv_timeout(Duration::from_millis(500)), ErrorKind::TimedOut, "timed out");
        // A spinning thread never yields of its own accord, and one that naps does so often.
        assert!((1..20).contains(&(context_switches() - before)));

        assert!(server.recv_timeout(Duration::from_millis(20)).is_err());
        let ((), allocations) = CountingAllocator::measure(|| (0..50).for_each(|_| pass(&client, &server)));
        assert_eq!(allocations.count, 0);
    })
    .join()
    .unwrap();
    eventually_eq(|| (open_descriptors(), threads()), (descriptors, threads_before));
}

fn a_forked_child_starts_afresh_and_harms_nothing(fabric: Fabric) {
    let listener = Listener::bind(fabric.v4(0)).unwrap();
    let (client, server) = connect(&listener);
    pass(&client, &server);
    // SAFETY: the child uses only this library and the allocator, and ends without unwinding.
    let child = unsafe { libc::fork() };
    if child == 0 {
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(move || {
            assert_fails(client.send(b"mine?"), ErrorKind::ProcessChanged, "fork");
            assert_fails(server.close(), ErrorKind::ProcessChanged, "fork");
            assert_fails(listener.next(), ErrorKind::ProcessChanged, "fork");
            drop((client, server, listener));
            let (client, server) = connect(&Listener::bind(fabric.v4(0)).unwrap());
            pass(&client, &server);
        }));
        // SAFETY: it only ends the process.
        unsafe { libc::_exit(outcome.is_err().into()) }
    }
    let mut status = -1;
    // SAFETY: the call fills the one integer.
    assert_eq!((unsafe { libc::waitpid(child, &mut status, 0) }, status), (child, 0));
    pass(&server, &client);
    let (client, server) = connect(&listener);
    pass(&client, &server);
}

fn a_removed_device_ends_its_connections_and_a_new_one_works(fabric: Fabric) {
    let device = ScratchDevice::new(fabric.transport);
    let listener = Listener::bind(device.fabric().v4(0)).unwrap();
    let (client, server) = connect(&listener);
    pass(&client, &server);
    thread::scope(|scope| {
        scope.spawn(|| device.delete());
        assert_fails(listener.next(), ErrorKind::DeviceRemoved, "removed");
        assert!(client.recv().is_err() && server.recv().is_err());
        drop((client, server, listener));
    });
    device.add();
    let (client, server) = connect(&Listener::bind(device.fabric().v4(0)).unwrap());
    pass(&client, &server);
}

fn forgetting_an_operation_leaves_its_buffer_with_the_connection(fabric: Fabric) {
    let (client, server) = connect(&Listener::bind(fabric.v4(0)).unwrap());
    for forget in [false, true] {
        let mut buffer = Buffer::new(client.protection_domain(), 8).unwrap();
        buffer.extend_from_slice(b"orphan").unwrap();
        let operation = client.start(Work::send(buffer)).unwrap();
        if forget {
            std::mem::forget(operation)
        } else {
            drop(operation)
        }
        assert_eq!(&*server.recv().unwrap(), b"orphan");
    }
    drop(client);
    assert_fails(server.recv(), ErrorKind::Disconnected, "the peer closed");
}

fn after_setuid_an_old_listener_says_so_and_a_new_one_works(fabric: Fabric) {
    let old = Listener::bind(fabric.v4(0)).unwrap();
    // SAFETY: the call touches no memory.
    assert_eq!(unsafe { libc::setuid(65534) }, 0);
    let (client, server) = connect(&Listener::bind(fabric.v4(0)).unwrap());
    pass(&client, &server);

    let address = old.local_addr();
    let dialler = thread::spawn(move || Connection::connect(address));
    assert_fails(old.next(), ErrorKind::ProcessChanged, "setuid");
    drop((old, client, server));
    assert!(dialler.join().unwrap().is_err());
    assert_nothing_is_left();
}

fn a_neighbour_that_answers_late_is_found_by_a_later_try(fabric: Fabric) {
    let listener = Listener::bind(fabric.v4(0)).unwrap();
    let cut = Netem::new("loss 100%");
    testkit::shell(&format!("ip -4 neighbour flush dev {}", Fabric::roce_peer().interface.name));
    let (client, server) = thread::scope(|scope| {
        let pair = scope.spawn(|| connect(&listener));
        thread::sleep(Duration::from_millis(600));
        assert!(!pair.is_finished());
        drop(cut);
        pair.join().unwrap()
    });
    pass(&client, &server);
}
