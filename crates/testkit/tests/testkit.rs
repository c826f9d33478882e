//! The testkit and the guest, checked with stock programs.

use std::hint::black_box;
use std::net::SocketAddr;
use std::process::Command;
use std::time::Duration;

use testkit::*;

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;

on_both!(stock_programs_connect, resources_are_counted);
on_both!(guest: a_scratch_device_comes_and_goes);
on_roce!(guest: netem_cuts_only_crossing_traffic);
in_guest!(hidden_things_are_missing, the_plain_interface_has_no_device, the_kernel_log_is_read_from_the_mark);

fn rping(side: &str, address: SocketAddr) -> Command {
    let mut command = Command::new("rping");
    command.args([side, "-C1", "-V", "-a", &address.ip().to_string(), "-p", &address.port().to_string()]);
    command
}

fn ping(address: SocketAddr, client_options: &[&str]) {
    let mut server = Child::spawn(&mut rping("-s", address));
    server.wait_until_listening(address.port());
    let client = run(rping("-c", address).arg("-v").args(client_options)).success();
    assert!(client.stdout.contains("ping data"), "{client:?}");
}

fn stock_programs_connect(fabric: Fabric) {
    for address in [fabric.v4(free_port()), fabric.v6(free_port())] {
        ping(address, &[]);
    }
}

fn resources_are_counted(fabric: Fabric) {
    let address = fabric.v4(free_port());
    let mut holder = Child::spawn(
        c_program("testkit_holder").args([address.ip().to_string(), address.port().to_string()]),
    );
    holder.wait_until_listening(address.port());
    let held = Resources::of(holder.id());
    // librdmacm has a protection domain of its own.
    assert_eq!(held, Resources { cm_ids: 1, qps: 1, cqs: 1, mrs: 1, pds: 2 });
    assert_eq!(Resources::current(), Resources::default());

    holder.send_line("");
    holder.wait_for_line("the thread has ended");
    assert_eq!(Resources::of(holder.id()), held);
    holder.wait().assert_success();
    eventually_eq(Resources::current, Resources::default());
}

fn a_scratch_device_comes_and_goes(fabric: Fabric) {
    let scratch = ScratchDevice::new(fabric.transport);
    let exists = || shell("rdma link").contains(scratch.fabric().device);
    assert!(exists());
    scratch.delete();
    assert!(!exists());
    scratch.add();
    ping(scratch.fabric().v6(free_port()), &[]);
    drop(scratch);
    assert!(!shell("rdma link; ip link").contains("scratch"));
}

fn netem_cuts_only_crossing_traffic(fabric: Fabric) {
    let cut = Netem::new("loss 100%");
    for address in [fabric.v4(free_port()), fabric.v6(free_port())] {
        ping(address, &["-I", &address.ip().to_string()]);
    }
    // Nobody listens, so only the cut keeps the refusal from coming at once.
    let mut client = Child::spawn(&mut rping("-c", fabric.v4(free_port())));
    std::thread::sleep(Duration::from_millis(700));
    assert!(client.is_running());
    drop((client, cut));
    ping(Fabric::roce_peer().v4(free_port()), &[]);
}

fn hidden_things_are_missing() {
    let complaint = |hidden, program| {
        let output = run(&mut hiding(&[hidden], &Command::new(program)));
        assert!(!output.status.success(), "{output:?}");
        output.stderr
    };
    assert!(complaint(Hidden::Librdmacm, "rping").contains("librdmacm.so.1: cannot open"));
    assert!(complaint(Hidden::Libibverbs, "ibv_devinfo").contains("libibverbs.so.1: cannot open"));
    assert!(complaint(Hidden::Providers, "ibv_devinfo").contains("No IB devices"));
    let nodes =
        run(&mut hiding(&[Hidden::CmNode], Command::new("ls").arg("/dev/infiniband"))).success().stdout;
    assert!(nodes.contains("uverbs0") && !nodes.contains("rdma_cm"), "{nodes}");
    run(&mut hiding(&[Hidden::CmNode, Hidden::Librdmacm], &Command::new("ibv_devinfo"))).assert_success();
    assert!(shell("ls /dev/infiniband").contains("rdma_cm"));
}

fn the_plain_interface_has_no_device() {
    let output = run(&mut rping("-s", Interface::without_rdma().v4(free_port())));
    assert!(output.stderr.contains("No such device"), "{output:?}");
}

fn the_kernel_log_is_read_from_the_mark() {
    shell("echo before the mark >/dev/kmsg");
    let mut log = KernelLog::mark();
    shell("echo after the mark >/dev/kmsg");
    let messages = log.messages().join("\n");
    assert!(messages.contains("after the mark") && !messages.contains("before the mark"), "{messages}");
}

#[test]
fn a_test_reruns_itself_in_a_role() {
    if let Some(role) = role() {
        println!("first {role}\nsecond {role}");
        return;
    }
    let mut child = Child::spawn(&mut rerun("understudy"));
    assert_eq!(child.wait_for_line("understudy"), "first understudy");
    assert_eq!(child.wait_for_line("understudy"), "second understudy");
    child.wait().assert_success();
}

#[test]
#[should_panic(expected = "did not end within")]
fn a_child_has_a_deadline() {
    let _ = Child::spawn(Command::new("sleep").arg("1000")).with_patience(Duration::from_millis(20)).wait();
}

#[test]
fn allocations_are_counted() {
    let (_, made) = CountingAllocator::measure(|| black_box(vec![1_u8; 100]));
    assert_eq!(made, Allocations { count: 1, bytes: 100 });
}
