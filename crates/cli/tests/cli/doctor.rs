//! `ucma doctor` and `ucma devices`, on a healthy machine and on broken ones.

use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};
use testkit::{
    Fabric, Hidden, Interface, ScratchDevice, Transport, eventually, hiding, in_guest, run, shell,
};

use crate::support::{PROGRAM, Records, json, seemingly_contained, text, ucma};

in_guest!(
    a_healthy_machine_passes,
    devices_are_listed,
    no_node,
    no_permission,
    no_provider,
    no_libibverbs,
    no_device,
    link_down,
    no_address,
    low_memory_limit,
    the_root_of_a_user_namespace_is_limited,
    no_route,
    without_the_modules_it_asks_for_none,
);

const DOCTOR: &str = "doctor --device rxe0 --json";

fn checks<'a>(report: &'a Records, name: &str, status: &str) -> Vec<&'a Value> {
    report
        .all("check")
        .into_iter()
        .filter(|check| check["check"] == name && check["status"] == status)
        .collect()
}

/// Checks that `name` is the only check that failed, and gives its first failure.
#[track_caller]
fn diagnosis(report: impl Into<Records>, name: &str, detail: &str) -> Value {
    let report = report.into().exits(3);
    assert_eq!(report.one("error")["message"], format!("failed checks: {name}"), "{report:?}");
    let check = checks(&report, name, "failed")[0];
    assert!(text(&check["detail"]).contains(detail), "{check}");
    check.clone()
}

/// Runs a script in namespaces of its own, where `$0` is the program.
fn isolated(namespaces: &[&str], script: &str) -> testkit::Output {
    run(Command::new("unshare").args(namespaces).args(["sh", "-ec", script, PROGRAM]))
}

/// Whatever this machine has or lacks, the report is complete and each fault has a fix.
#[test]
fn it_runs_on_any_machine() {
    let report = json("doctor");
    for check in report.all("check") {
        assert_eq!(
            check["fix"].is_string(),
            matches!(text(&check["status"]), "failed" | "warning"),
            "{check}"
        );
    }
    assert_eq!(report.all("check").last().unwrap()["check"], "loopback");
    let has_failed = report.one("doctor_summary")["failed"] != 0;
    if !Path::new("/sys/class/infiniband").exists() {
        assert_eq!(checks(&report, "device", "failed").len(), 1);
        json("devices").fails(3, "no RDMA device");
    }
    report.exits(if has_failed { 3 } else { 0 });
}

fn a_healthy_machine_passes() {
    let report = json("doctor 192.0.2.2").exits(0);
    assert!(report.all("check").iter().all(|check| check["status"] == "ok"), "{report:?}");
    let connected: Vec<_> =
        checks(&report, "loopback", "ok").iter().map(|check| text(&check["subject"])).collect();
    assert_eq!(connected, ["rxe0/1", "rxe1/1", "siw0/1"]);
    assert_eq!(checks(&report, "route", "ok")[0]["detail"], "from 192.0.2.1 through rxe0/1");
}

fn devices_are_listed() {
    let listing = json("devices").exits(0);
    let summary = |device: &&Value| {
        let port = &device["ports"][0];
        json!([
            device["name"],
            port["transport"],
            port["state"],
            port["interface"],
            port["addresses"][0]["address"]
        ])
    };
    assert_eq!(
        listing.all("device").iter().map(summary).collect::<Value>(),
        json!([
            ["rxe0", "roce", "active", "v0", "192.0.2.1"],
            ["rxe1", "roce", "active", "v1", "192.0.2.2"],
            ["siw0", "iwarp", "active", "d0", "198.51.100.1"],
        ])
    );
    assert_eq!(listing.all("device")[0]["guid"], shell("cat /sys/class/infiniband/rxe0/node_guid").trim());
}

fn no_node() {
    let empty = "mount -t tmpfs none /dev/infiniband";
    let report = Records::from(isolated(&["--mount"], &format!("{empty}; $0 {DOCTOR}")));
    let fixes: Vec<_> = checks(&report, "node", "failed").iter().map(|check| text(&check["fix"])).collect();
    let fixes = fixes.join("\n").replace("sudo ", "");
    let check = diagnosis(report, "node", "/dev/infiniband/rdma_cm is missing");
    assert!(text(&check["container_fix"]).contains("--device /dev/infiniband"));
    Records::from(isolated(&["--mount"], &format!("{empty}\n{fixes}\n$0 {DOCTOR}"))).exits(0);
}

fn no_permission() {
    let private_copies = "copies=$(mktemp -d); cp -a /dev/infiniband/* $copies; chmod 755 $copies; \
                          mount -t tmpfs none /dev/infiniband; cp -a $copies/* /dev/infiniband";
    // Through a descriptor, because that user may not be able to reach the build folder.
    let as_nobody = "setpriv --reuid 65534 --regid 65534 --clear-groups /proc/self/fd/3";
    let script = format!("{private_copies}; chmod 600 /dev/infiniband/rdma_cm; {as_nobody} {DOCTOR} 3<$0");
    let check = diagnosis(isolated(&["--mount"], &script), "node", "no permission");
    assert_eq!(check["fix"], "sudo chmod 666 /dev/infiniband/rdma_cm");
}

fn no_provider() {
    let check =
        diagnosis(run(&mut hiding(&[Hidden::Providers], &ucma(DOCTOR))), "provider", "no provider for rxe0");
    assert_eq!(check["fix"], "sudo apt-get install ibverbs-providers");
    let listing = Records::from(run(&mut hiding(&[Hidden::Providers], &ucma("devices --json")))).exits(3);
    assert!(text(&listing.all("device")[0]["error"]).contains("no provider"));
}

fn no_libibverbs() {
    let check =
        diagnosis(run(&mut hiding(&[Hidden::Libibverbs], &ucma(DOCTOR))), "libibverbs", "libibverbs.so.1");
    assert_eq!(check["fix"], "sudo apt-get install libibverbs1");
}

/// While it lives, a new network namespace has no devices.
struct ExclusiveDevices;

impl ExclusiveDevices {
    fn new() -> Self {
        Self::set_mode("exclusive");
        Self
    }

    /// The kernel refuses until it has torn down every other namespace.
    fn set_mode(mode: &str) {
        let set = || run(Command::new("rdma").args(["system", "set", "netns", mode])).status.success();
        eventually("the namespace mode can be changed", set);
    }
}

impl Drop for ExclusiveDevices {
    fn drop(&mut self) {
        Self::set_mode("shared");
    }
}

fn no_device() {
    let _exclusive = ExclusiveDevices::new();
    let report = isolated(&["--mount", "--net"], "mount -t sysfs none /sys; $0 doctor --json");
    let check = diagnosis(report, "device", "no RDMA device");
    assert!(text(&check["fix"]).contains("rdma link add"));
}

fn link_down() {
    let scratch = ScratchDevice::new(Transport::Roce);
    let (device, interface) = (scratch.fabric().device, scratch.fabric().interface.name);
    shell(&format!("ip link set {interface} down"));
    let report = json(&format!("doctor --device {device}"));
    let check = diagnosis(report, "port", &format!("interface {interface} is down"));
    assert_eq!(checks(&json("doctor").exits(0), "port", "warning")[0]["subject"], format!("{device}/1"));

    shell(&text(&check["fix"]).replace("sudo ", ""));
    let is_active = |listed: &&Value| listed["name"] == device && listed["ports"][0]["state"] == "active";
    eventually("the fix has worked", || json("devices").all("device").iter().any(is_active));
}

fn no_address() {
    let check = diagnosis(isolated(&["--net"], &format!("$0 {DOCTOR}")), "address", "no IP address");
    assert!(text(&check["container_fix"]).contains("--network host"));
}

fn low_memory_limit() {
    let limited = |capability: &str| {
        let line = format!("ulimit -S -l 64; setpriv --bounding-set {capability} $0 {DOCTOR}");
        Records::from(run(Command::new("sh").args(["-c", &line, PROGRAM])))
    };
    let check = diagnosis(limited("-ipc_lock"), "memlock", "limited to 64 KiB");
    assert!(
        text(&check["fix"]).starts_with("ulimit -l") && text(&check["container_fix"]).contains("memlock")
    );
    assert_eq!(checks(&limited("+ipc_lock").exits(0), "memlock", "warning").len(), 1);
}

fn the_root_of_a_user_namespace_is_limited() {
    let line = format!("ulimit -S -l 64; exec $0 {DOCTOR}");
    let output = run(&mut seemingly_contained(Command::new("sh").args(["-c", &line, PROGRAM])));
    diagnosis(output, "memlock", "which is too little");
}

fn no_route() {
    let host = Interface::without_rdma().v4(0).ip();
    diagnosis(json(&format!("doctor {host} --device rxe0")), "route", "interface plain0");
    diagnosis(json("doctor 198.51.100.1 --device rxe0"), "route", "another device, siw0");
}

/// RDMA netlink is how the library and libibverbs make the kernel load a module.
fn without_the_modules_it_asks_for_none() {
    let script = "mount -t tmpfs none /sys/class; mount -t tmpfs none /dev/infiniband; \
                  strace -f -e trace=socket,openat $0 doctor 192.0.2.1 --json";
    let output = isolated(&["--mount"], script);
    assert!(output.stderr.contains("/sys/class/infiniband"), "{}", output.stderr);
    assert!(!output.stderr.contains("socket(") && !output.stderr.contains("/dev/inf"), "{}", output.stderr);
    let report = Records::from(output).fails(3, "module, device");
    let fixes: Vec<_> = checks(&report, "module", "failed").iter().map(|check| text(&check["fix"])).collect();
    assert_eq!(fixes, ["sudo modprobe rdma_ucm", "sudo modprobe ib_uverbs"]);
}

testkit::on_roce!(a_shortage_of_descriptors_is_not_blamed_on_the_installation);

fn a_shortage_of_descriptors_is_not_blamed_on_the_installation(fabric: Fabric) {
    let ping = format!("ping -c1 {}", fabric.v4(testkit::free_port()));
    for (limit, arguments) in [(4, "devices"), (7, "doctor"), (6, &ping), (7, &ping)] {
        let script = format!("exec 2>&1; ulimit -n {limit}; exec '{PROGRAM}' {arguments}");
        let said = testkit::run(Command::new("sh").args(["-c", &script])).stdout;
        assert!(said.contains("raise `ulimit -n`") && !said.contains("install"), "{script}: {said}");
    }
}
