//! The examples, as two processes.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, process};

use testkit::{Child, Fabric, Rails, eventually, example, offsets, on_both, run};

on_both!(copy_needs_only_an_address);
mod long {
    use super::*;
    on_both!(guest: copy_survives_a_cut_but_not_a_death, kv_cache_finds_no_late_byte);
}

fn folder() -> PathBuf {
    let folder = env::temp_dir().join(format!("ucma-copy-{}", process::id()));
    fs::create_dir_all(&folder).unwrap();
    folder
}

fn names(folder: &Path) -> Vec<String> {
    let names = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap());
    names.collect::<std::collections::BTreeSet<_>>().into_iter().collect()
}

/// With the address that it listens on.
fn listen(command: &mut Command) -> (Child, String) {
    let mut child = Child::spawn(command);
    let address = child.wait_for_line("listening on").rsplit(' ').next().unwrap().trim().to_owned();
    (child, address)
}

fn rails_flag(rails: &Rails, end: u8) -> String {
    format!("--rails={:?}", rails.addresses(end))
}

fn copy_needs_only_an_address(fabric: Fabric) {
    let folder = folder();
    let (from, to) = (folder.join("from"), folder.join("to"));
    for len in [0, (2 << 20) + 1] {
        fs::write(&from, offsets(1, 0..len)).unwrap();
        let (receiver, address) =
            listen(example("copy").args(["receive", &fabric.v4(0).to_string()]).arg(&to));
        let sender = run(example("copy").arg("send").arg(&from).arg(address)).success();
        assert!(sender.stdout.contains(&format!("sent {len} bytes")), "{sender:?}");
        assert!(fs::read(&to).unwrap() == offsets(1, 0..len));
        receiver.wait().assert_success();
    }
    assert_eq!(names(&folder), ["from", "to"]);
    let wrong = run(example("copy").args(["send", "file", "host:1", "--rails", "eth0"]));
    assert!(!wrong.status.success() && wrong.stderr.contains("\"eth0\" is not an IP address"), "{wrong:?}");
    fs::remove_dir_all(folder).unwrap();
}

fn copy_survives_a_cut_but_not_a_death(fabric: Fabric) {
    const LEN: usize = 3 << 20;
    let (rails, folder) = (Rails::new(fabric.transport, 2), folder());
    let (from, to) = (folder.join("from"), folder.join("to"));
    fs::write(&from, offsets(1, 0..LEN)).unwrap();
    let begin = || {
        (0..2).for_each(|rail| rails.impair(rail, "rate 6mbit"));
        let before = [0, 1].map(|rail| rails.bytes_sent(rail, 0));
        let (receiver, address) =
            listen(example("copy").args(["receive", "198.19.0.2:0"]).arg(&to).arg(rails_flag(&rails, 1)));
        let sender =
            Child::spawn(example("copy").arg("send").arg(&from).arg(address).arg(rails_flag(&rails, 0)));
        eventually("both rails carry it", || {
            (0..2).all(|rail| rails.bytes_sent(rail, 0) > before[usize::from(rail)] + 50_000)
        });
        (sender, receiver)
    };

    let (sender, receiver) = begin();
    drop(sender.kill());
    let receiver = receiver.wait();
    assert!(!receiver.status.success() && receiver.stderr.contains("no rail is left"), "{receiver:?}");
    assert_eq!(names(&folder), ["from"]);

    let (sender, receiver) = begin();
    rails.impair(0, "loss 100%");
    let sender = sender.wait().success();
    assert!(sender.stderr.contains("198.19.0.1 to 198.19.0.2 down"), "{sender:?}");
    receiver.wait().assert_success();
    assert!(fs::read(&to).unwrap() == offsets(1, 0..LEN));
    fs::remove_dir_all(folder).unwrap();
}

fn kv_cache_finds_no_late_byte(fabric: Fabric) {
    let rails = Rails::new(fabric.transport, 2);
    rails.impair(0, "delay 5ms");
    rails.impair(1, "delay 20ms loss 0.1%");
    let (prefill, address) =
        listen(example("kv_cache").args(["prefill", "198.19.0.2:0", &rails_flag(&rails, 1)]));
    let decode = run(example("kv_cache").args(["decode", &address, "--requests=60", &rails_flag(&rails, 0)]));
    for worker in [decode.success(), prefill.wait().success()] {
        let counts: Vec<u32> =
            worker.stdout.split_whitespace().filter_map(|word| word.parse().ok()).collect();
        assert!(counts[0] > 10 && counts[1] > 0 && worker.stdout.contains("no byte was late"), "{worker:?}");
    }
}
