//! Our target and our host, against the kernel's.

mod peers;

use std::fs::{self, File};
use std::net::SocketAddr;
use std::os::unix::fs::FileExt;

use anyhow::Result;
use nvmeof::Host;
use peers::{Image, KernelHost, KernelTarget, our_target};
use testkit::{Fabric, on_both, rng};

const MIB: usize = 1 << 20;

on_both!(guest: the_kernels_host_uses_our_target, our_host_uses_the_kernels_target);

fn the_kernels_host_uses_our_target(fabric: Fabric) -> Result<()> {
    let disk = Image::random("disk", MIB / 2);
    let (mut expected, (mut target, address)) = (disk.bytes(), our_target(fabric, &disk));
    let host = KernelHost::connect(address);
    assert!(fs::read(&host.device)? == expected);

    let written = &mut expected[70_000..300_000];
    rng().fill(written);
    let device = File::options().write(true).open(&host.device)?;
    device.write_all_at(written, 70_000)?;
    device.sync_all()?;
    assert!(disk.bytes() == expected);
    drop((device, host));
    target.wait_for_line("has ended: the peer closed");
    Ok(())
}

fn our_host_uses_the_kernels_target(fabric: Fabric) -> Result<()> {
    let disk = Image::random("disk", 4 * MIB);
    verify_random_workload(KernelTarget::serve(fabric, &disk).address, &disk, 80)
}

/// Keeps the queue full of reads and writes that do not overlap, and compares every byte with a model.
fn verify_random_workload(target: SocketAddr, disk: &Image, commands: usize) -> Result<()> {
    let (mut host, mut model, mut rng) = (Host::connect(target.into())?, disk.bytes(), rng());
    assert_eq!(host.size(), model.len() as u64);
    let (block, mut started, mut busy) = (host.block_size(), 0, Vec::<std::ops::Range<usize>>::new());
    while started < commands || !busy.is_empty() {
        let len = block * rng.usize(1..=host.max_transfer() / block);
        let start = block * rng.usize(..=(model.len() - len) / block);
        let is_free = busy.iter().all(|other| other.end <= start || start + len <= other.start);
        if started < commands && is_free && !host.is_full() {
            if rng.bool() {
                rng.fill(&mut model[start..start + len]);
                host.start_write(start as u64, &model[start..start + len])?;
            } else {
                host.start_read(start as u64, len)?;
            }
            busy.push(start..start + len);
            started += 1;
        } else if let Some(finished) = host.finish()? {
            let start = finished.offset as usize;
            assert!(model[start..].starts_with(&finished.data), "the read at {start}");
            busy.retain(|range| range.start != start);
        }
    }
    host.flush()?;
    assert!(disk.bytes() == model);

    host.start_read(host.size(), block)?;
    // Out of range, or as Linux says of a file, capacity exceeded.
    let error = host.finish().unwrap_err().to_string();
    assert!(error.ends_with("status 0x80") || error.ends_with("status 0x81"), "{error}");
    Ok(())
}

mod long {
    use std::process::Command;

    use nvmeof::MAX_TRANSFER;
    use testkit::{Child, KernelLog, eventually, on_roce, run, shell};

    use super::peers::ours;
    use super::*;

    on_both!(guest: fio_verifies_our_target, a_file_system_survives_a_remount);
    on_both!(guest: our_host_verifies_both_targets, our_program_copies_an_image_there_and_back);
    on_both!(guest: killing_our_target_loses_nothing_that_the_kernel_wrote);
    on_both!(guest: removing_the_kernels_host_loses_nothing_and_our_target_says_so);
    on_both!(guest: killing_either_of_our_ends_loses_nothing);
    // On Soft-iWARP, Linux's target can crash when a connection ends mid-write, with Linux's own host too.
    on_roce!(guest: stopping_the_kernels_target_loses_nothing_that_we_wrote);
    on_roce!(guest: killing_our_host_loses_nothing_and_the_kernels_target_serves_on);

    fn fio_verifies_our_target(fabric: Fabric) {
        let disk = Image::blank("disk", 32 * MIB);
        let (_target, address) = our_target(fabric, &disk);
        let host = KernelHost::connect(address);
        let mut log = KernelLog::mark();
        let report = shell(&format!(
            "fio --name=verify --filename={} --direct=1 --ioengine=libaio --iodepth=32 --rw=randwrite \
             --bsrange=512-256k --verify=crc32c --verify_fatal=1 --verify_state_save=0 \
             --numjobs=2 --size=16m --offset_increment=16m --group_reporting",
            host.device.display()
        ));
        println!("{report}");
        assert!(report.contains("err= 0") && report.contains("READ:"));
        log.assert_clean();
    }

    fn a_file_system_survives_a_remount(fabric: Fabric) {
        let (disk, file) = (Image::blank("disk", 32 * MIB), Image::random("file", 5 * MIB));
        let file = file.0.display();
        // Each step has a new target and a new controller, so no cache can help.
        for step in [
            format!("mkfs.ext4 -q $DEVICE; mount $DEVICE $FOLDER; cp {file} $FOLDER/file; umount $FOLDER"),
            format!("e2fsck -fn $DEVICE; mount $DEVICE $FOLDER; cmp {file} $FOLDER/file; umount $FOLDER"),
        ] {
            let (_target, address) = our_target(fabric, &disk);
            let host = KernelHost::connect(address);
            shell(&format!(
                "modprobe -a ext4 crc32c_generic; DEVICE={}; FOLDER=$(mktemp -d); {step}",
                host.device.display()
            ));
        }
    }

    fn our_host_verifies_both_targets(fabric: Fabric) -> Result<()> {
        let disk = Image::random("disk", 16 * MIB);
        verify_random_workload(KernelTarget::serve(fabric, &disk).address, &disk, 2000)?;
        let (_target, address) = our_target(fabric, &disk);
        verify_random_workload(address, &disk, 500)
    }

    fn our_program_copies_an_image_there_and_back(fabric: Fabric) {
        let size = 3 * MIB + 4096;
        let (disk, image, copy) =
            (Image::blank("disk", size), Image::random("image", size), Image::blank("copy", 0));
        let target = KernelTarget::serve(fabric, &disk);
        run(&mut ours("write", target.address, &image)).assert_success();
        run(&mut ours("read", target.address, &copy)).assert_success();
        assert!(copy.bytes() == image.bytes());
    }

    fn killing_our_target_loses_nothing_that_the_kernel_wrote(fabric: Fabric) {
        interrupt_the_kernels_writes(fabric, |target, _| drop(target.kill()));
    }

    fn removing_the_kernels_host_loses_nothing_and_our_target_says_so(fabric: Fabric) {
        interrupt_the_kernels_writes(fabric, |mut target, host| {
            host.remove();
            println!("{}", target.wait_for_line("queue 1 of"));
        });
    }

    fn interrupt_the_kernels_writes(fabric: Fabric, interrupt: fn(Child, &KernelHost)) {
        let (disk, image) = (Image::blank("disk", 48 * MIB), Image::random("image", 48 * MIB));
        let (target, address) = our_target(fabric, &disk);
        let host = KernelHost::connect(address);
        let [source, sink] = [&image.0, &host.device].map(|path| path.display());
        let copy = format!("if={source} of={sink} bs=256K oflag=direct");
        let dd = Child::spawn(Command::new("dd").args(copy.split(' ')));
        eventually("some is written", || {
            let mut probe = [0; 16];
            File::open(&disk.0).unwrap().read_exact_at(&mut probe, MIB as u64).unwrap();
            probe != [0; 16]
        });
        interrupt(target, &host);

        let report = dd.wait().stderr;
        assert!(report.contains("dd: error writing"), "{report}");
        let copied = report.lines().find_map(|line| line.split_once(" bytes")).expect("dd counts its bytes");
        let acknowledged: usize = copied.0.parse().unwrap();
        assert!(acknowledged > 0 && disk.bytes()[..acknowledged] == image.bytes()[..acknowledged]);
    }

    /// Checks each write that `nvmeof write` has reported, and that it did not get to the end.
    fn assert_acknowledged_writes_arrived(report: &str, image: &Image, disk: &Image) {
        let (sent, stored) = (image.bytes(), disk.bytes());
        let offsets: Vec<usize> =
            report.lines().filter_map(|line| line.strip_prefix("written at ")?.parse().ok()).collect();
        assert!((1..sent.len() / MAX_TRANSFER).contains(&offsets.len()), "{} writes", offsets.len());
        for offset in offsets {
            assert!(
                stored[offset..][..MAX_TRANSFER] == sent[offset..][..MAX_TRANSFER],
                "the write at {offset}"
            );
        }
    }

    fn start_writing(target: SocketAddr, image: &Image) -> Child {
        let mut host = Child::spawn(&mut ours("write", target, image));
        host.wait_for_line(&format!("written at {MIB}"));
        host
    }

    fn stopping_the_kernels_target_loses_nothing_that_we_wrote(fabric: Fabric) {
        let (disk, image) = (Image::blank("disk", 48 * MIB), Image::random("image", 48 * MIB));
        let target = KernelTarget::serve(fabric, &disk);
        let host = start_writing(target.address, &image);
        target.stop();
        assert_host_says_why(host, &image, &disk);
    }

    fn assert_host_says_why(host: Child, image: &Image, disk: &Image) {
        let output = host.wait();
        println!("{}", output.stderr);
        let causes = [
            "the peer closed",
            "disconnected",
            "does not answer",
            "the connection broke",
            "not connected",
            "gone with its process",
        ];
        assert!(causes.iter().any(|cause| output.stderr.contains(cause)), "{}", output.stderr);
        assert_acknowledged_writes_arrived(&output.stdout, image, disk);
    }

    fn killing_our_host_loses_nothing_and_the_kernels_target_serves_on(fabric: Fabric) -> Result<()> {
        let (disk, image) = (Image::blank("disk", 48 * MIB), Image::random("image", 48 * MIB));
        let target = KernelTarget::serve(fabric, &disk);
        assert_acknowledged_writes_arrived(
            &start_writing(target.address, &image).kill().stdout,
            &image,
            &disk,
        );
        Host::connect(target.address.into())?.flush()
    }

    fn killing_either_of_our_ends_loses_nothing(fabric: Fabric) {
        let (disk, image) = (Image::blank("disk", 48 * MIB), Image::random("image", 48 * MIB));
        let (mut target, address) = our_target(fabric, &disk);
        assert_acknowledged_writes_arrived(&start_writing(address, &image).kill().stdout, &image, &disk);
        println!("{}", target.wait_for_line("queue 1 of"));

        // The target serves on.
        let image = Image::random("other", 48 * MIB);
        let host = start_writing(address, &image);
        drop(target.kill());
        assert_host_says_why(host, &image, &disk);
    }
}
