//! What connections cost the process, and what happens when it or its devices change.

use std::io::Read;
use std::thread;
use std::time::Duration;

use testkit::{
    CountingAllocator, Fabric, Netem, PATIENCE, Rails, ScratchDevice, eventually_eq, on_both, on_roce,
    open_descriptors,
};
use ucma::ErrorKind;
use ucma::net::{Config, Connection, Listener, Stream, StreamListener};
use ucma::verbs::{Buffer, Work};

use crate::runtime::{LOG, Recorder};
use crate::support::{assert_fails, assert_nothing_is_left};

on_both!(
    waiting_takes_no_cpu_and_messages_take_no_allocation,
    a_forked_child_starts_afresh_and_harms_nothing,
    the_device_stays_open_between_connections_and_then_closes
);
on_both!(
    guest: a_removed_device_ends_its_connections_and_a_new_one_works,
    a_connection_that_dies_of_its_own_port_names_it,
    after_setuid_an_old_listener_carries_on_and_a_new_one_works,
    after_setuid_an_old_connection_never_hangs,
);
on_roce!(forgetting_an_operation_leaves_its_buffer_with_the_connection);
on_roce!(
    guest: a_listener_listens_again_after_a_failover,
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
        let mut message = Vec::new();
        let mut pass = |_| {
            client
                .send(&[7; 1000])
                .and_then(|()| server.recv_into(&mut message))
                .and_then(|()| client.flush())
                .unwrap();
            assert_eq!(message, [7; 1000]);
        };
        (0..20).for_each(&mut pass);
        let ((), allocations) = CountingAllocator::measure(|| (0..50).for_each(pass));
        // A few lists may still grow to their working size.
        assert!(allocations.count < 5, "{allocations:?}");
    })
    .join()
    .unwrap();
    eventually_eq(|| (open_descriptors(), threads()), (descriptors, threads_before));
}

fn a_forked_child_starts_afresh_and_harms_nothing(fabric: Fabric) {
    let listener = Listener::bind(fabric.v4(0)).unwrap();
    let (client, server) = connect(&listener);
    pass(&client, &server);
    client.send(b"kept").unwrap();
    let kept = server.recv().unwrap();
    // SAFETY: the child uses only this library and the allocator, and ends without unwinding.
    let child = unsafe { libc::fork() };
    if child == 0 {
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(move || {
            assert_eq!(&*kept, b"kept");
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

/// The way that a daemon starts: it binds, drops root, and accepts.
fn after_setuid_an_old_listener_carries_on_and_a_new_one_works(fabric: Fabric) {
    if testkit::role().is_some() {
        std::io::stdin().lines().next();
        let dial = || Connection::connect(std::env::var("SERVER").unwrap());
        assert_fails(dial(), ErrorKind::Rejected, "not yet");
        for client in [dial().unwrap(), dial().unwrap()] {
            client.send(b"ping").unwrap();
            assert_eq!(&*client.recv().unwrap(), b"ping");
            assert!(client.next_message().unwrap().is_none());
        }
        return;
    }
    let old = Listener::bind(fabric.v4(0)).unwrap();
    let mut client =
        testkit::Child::spawn(testkit::rerun("client").env("SERVER", old.local_addr().to_string()));
    // SAFETY: the call touches no memory.
    assert_eq!(unsafe { libc::setuid(65534) }, 0);

    client.send_line("go");
    old.next().unwrap().reject(b"not yet").unwrap();
    for server in [old.accept().unwrap(), old.accept().unwrap()] {
        server.send(&server.recv().unwrap()).unwrap();
        server.close().unwrap();
    }
    client.wait().assert_success();

    let (client, server) = connect(&Listener::bind(fabric.v4(0)).unwrap());
    pass(&client, &server);
    drop((old, client, server));
    assert_nothing_is_left();
}

/// A soft device refuses the doorbell from then on, where an adapter would carry on.
fn after_setuid_an_old_connection_never_hangs(fabric: Fabric) {
    let mut server = testkit::Child::spawn(testkit::example("echo_server").arg(fabric.v4(0).to_string()));
    let address = server.wait_for_line("listening on ").replace("listening on ", "");
    let [sender, reader] = [(); 2].map(|()| Connection::connect(&address).unwrap());
    // Keeps the right to kill the server.
    // SAFETY: the call touches no memory.
    assert_eq!(unsafe { libc::setgid(65534) }, 0);

    let echo = sender.send(b"ping").and_then(|()| sender.recv_timeout(PATIENCE));
    assert!(
        echo.as_ref().map_or_else(|error| error.kind() != ErrorKind::TimedOut, |echo| &**echo == b"ping"),
        "{echo:?}"
    );
    // The old ones still hold the device open.
    let new = Connection::connect(&address).unwrap();
    new.send(b"ping").unwrap();
    assert_eq!(&*new.recv().unwrap(), b"ping");
    drop(server.kill());
    assert_ne!(reader.recv_timeout(PATIENCE).unwrap_err().kind(), ErrorKind::TimedOut);
}

fn a_connection_that_dies_of_its_own_port_names_it(fabric: Fabric) {
    let rails = Rails::new(fabric.transport, 1);
    let (far_end, impatient) = ((rails.addresses(1)[0], 0), Config::new().keep_alive(Duration::from_secs(1)));
    let (listener, stream_listener) =
        (Listener::bind(far_end).unwrap(), StreamListener::bind(far_end).unwrap());
    let (client, server) = thread::scope(|scope| {
        let server = scope.spawn(|| listener.accept().unwrap());
        (Connection::connect_with(listener.local_addr(), &impatient).unwrap(), server.join().unwrap())
    });
    pass(&client, &server);
    let mut stream = Stream::connect_with(stream_listener.local_addr(), &impatient).unwrap();
    let _its_server = stream_listener.accept().unwrap();
    stream.set_read_timeout(Some(PATIENCE)).unwrap();

    testkit::shell(&format!("ip link set {} down", rails.interface(0, 0)));
    let words = format!("port 1 of {} is down", rails.device(0, 0));
    assert_fails(client.recv_timeout(PATIENCE), ErrorKind::ConnectionReset, &words);
    let error = stream.read(&mut [0]).unwrap_err();
    assert!(error.to_string().contains(&words), "{error}");
}

/// The bond takes the hardware address of its active port, so a failover changes that.
fn a_listener_listens_again_after_a_failover(_: Fabric) {
    testkit::shell(
        "modprobe bonding max_bonds=0; ip -batch - <<END
         link add failover type bond mode active-backup fail_over_mac active
         link add port0 master failover type dummy
         link add port1 master failover type dummy
         link set failover up
         address add 198.19.0.1/24 dev failover\nEND
         rdma link add rxe_failover type rxe netdev failover",
    );
    let listening_id =
        || testkit::shell("rdma resource show cm_id | grep LISTEN | grep -o 'cm-idn [0-9]*' || true");
    let listener = Listener::bind("198.19.0.1:0").unwrap();
    let before = listening_id();
    testkit::shell("ip link set failover type bond active_slave port1");
    testkit::eventually("another id listens", || ![String::new(), before.clone()].contains(&listening_id()));
    let (client, server) = connect(&listener);
    pass(&client, &server);

    // This time the address is not there at first.
    tracing::subscriber::set_global_default(Recorder).unwrap();
    testkit::shell(
        "ip address delete 198.19.0.1/24 dev failover; ip link set failover type bond active_slave port0",
    );
    testkit::eventually("no id listens", || listening_id().is_empty());
    thread::sleep(Duration::from_millis(500));
    testkit::shell("ip address add 198.19.0.1/24 dev failover");
    testkit::eventually("an id listens", || !listening_id().is_empty());
    assert_eq!(LOG.lock().unwrap().matches("a listener waits to bind again").count(), 1);
    drop((client, server));
    let (client, server) = connect(&listener);
    pass(&client, &server);

    drop((client, server, listener));
    assert_nothing_is_left();
    testkit::shell(
        "rdma link delete rxe_failover; for link in failover port0 port1; do ip link delete $link; done",
    );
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

fn the_device_stays_open_between_connections_and_then_closes(fabric: Fabric) {
    let devices = || {
        let targets =
            std::fs::read_dir("/proc/self/fd").unwrap().filter_map(|fd| fd.unwrap().path().read_link().ok());
        targets.filter(|target| target.to_string_lossy().starts_with("/dev/infiniband/uverbs")).count()
    };
    let listener = Listener::bind(fabric.v4(0)).unwrap();
    // A busy machine may take longer than the device is kept.
    testkit::eventually("it is open after a connection", || {
        let (client, server) = connect(&listener);
        // It is kept from the end of a connection, however long that has lasted.
        thread::sleep(Duration::from_millis(1200));
        client.close().and_then(|()| server.close()).unwrap();
        drop((client, server));
        // Until their objects are gone, which would also keep it open.
        thread::sleep(Duration::from_millis(300));
        devices() > 0
    });
    eventually_eq(devices, 0);
}
