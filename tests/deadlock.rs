//! Both halves of the deadlock example.

use std::fs;

use testkit::{Child, Fabric, c_program, eventually, example, on_roce, run};

on_roce!(librdmacm_waits_for_itself, the_same_steps_end_in_rust);

fn librdmacm_waits_for_itself(fabric: Fabric) {
    let mut program = Child::spawn(c_program("deadlock").arg(fabric.v4(0).ip().to_string()));
    program.wait_for_line("holding RDMA_CM_EVENT_ADDR_RESOLVED");
    // A process's only thread that waits on a futex has nobody to wake it.
    let folder = format!("/proc/{}", program.id());
    eventually("it waits on a futex", || {
        let call = fs::read_to_string(format!("{folder}/syscall")).unwrap();
        call.starts_with(&format!("{} ", libc::SYS_futex))
    });
    assert_eq!(fs::read_dir(format!("{folder}/task")).unwrap().count(), 1);
    assert!(!program.kill().stdout.contains("done"));
}

fn the_same_steps_end_in_rust(fabric: Fabric) {
    let output = run(example("deadlock").arg(fabric.v4(0).ip().to_string())).success().stdout;
    assert!(output.contains("holding \"address resolved\"") && output.contains("done"), "{output}");
}
