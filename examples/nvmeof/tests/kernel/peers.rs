//! The kernel's host and target, and ours. Each cleans up when it is dropped.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::Command;

use nvmeof::SUBSYSTEM;
use testkit::{Child, Fabric, OrderedLink, eventually, free_port, rng, shell};

/// A file in the guest's memory.
pub struct Image(pub PathBuf);

impl Image {
    pub fn blank(name: &str, size: usize) -> Self {
        let path = Path::new("/dev/shm").join(format!("{name}-{}", std::process::id()));
        File::create(&path).unwrap().set_len(size as u64).unwrap();
        Self(path)
    }

    pub fn random(name: &str, size: usize) -> Self {
        let (image, mut bytes) = (Self::blank(name, 0), vec![0; size]);
        rng().fill(&mut bytes);
        fs::write(&image.0, bytes).unwrap();
        image
    }

    pub fn bytes(&self) -> Vec<u8> {
        fs::read(&self.0).unwrap()
    }
}

impl Drop for Image {
    fn drop(&mut self) {
        fs::remove_file(&self.0).ok();
    }
}

pub fn ours(action: &str, address: SocketAddr, image: &Image) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_nvmeof"));
    command.arg(action).arg(address.to_string()).arg(&image.0);
    command
}

pub fn our_target(fabric: Fabric, disk: &Image) -> (Child, SocketAddr) {
    let address = fabric.v4(free_port());
    let mut target = Child::spawn(&mut ours("serve", address, disk));
    target.wait_for_line("serving");
    (target, address)
}

/// A controller of `nvme-rdma`.
pub struct KernelHost {
    controller: PathBuf,
    pub device: PathBuf,
    /// On Soft-RoCE a repeated read that arrives after the response finds its key invalidated, and ends the queue.
    _link: OrderedLink,
}

impl KernelHost {
    /// It fails its commands when the connection breaks, and does not reconnect.
    pub fn connect(target: SocketAddr) -> Self {
        let _link = OrderedLink::new();
        shell("modprobe nvme-rdma");
        let (ip, port) = (target.ip(), target.port());
        let options = format!(
            "transport=rdma,traddr={ip},trsvcid={port},nqn={SUBSYSTEM},ctrl_loss_tmo=0,keep_alive_tmo=30"
        );
        let mut fabrics = File::options().read(true).write(true).open("/dev/nvme-fabrics").unwrap();
        fabrics.write_all(options.as_bytes()).expect("the kernel connects");
        let mut answer = String::new();
        fabrics.read_to_string(&mut answer).unwrap();
        let instance = answer.strip_prefix("instance=").and_then(|rest| rest.split(',').next()).unwrap();

        let controller = PathBuf::from(format!("/sys/class/nvme/nvme{instance}"));
        let host = Self { controller, device: format!("/dev/nvme{instance}n1").into(), _link };
        eventually("the block device appears", || File::open(&host.device).is_ok());
        host
    }

    pub fn remove(&self) {
        fs::write(self.controller.join("delete_controller"), "1").ok();
    }
}

impl Drop for KernelHost {
    fn drop(&mut self) {
        self.remove();
        if !std::thread::panicking() {
            eventually("the controller is gone", || !self.controller.exists());
        }
    }
}

/// A subsystem and a port of `nvmet-rdma`.
pub struct KernelTarget {
    pub address: SocketAddr,
    /// Reordered packets can make Soft-RoCE stop its queue pair (a warning in `rxe_completer`), and it tells no host.
    _link: OrderedLink,
}

const NVMET: &str = "/sys/kernel/config/nvmet";

impl KernelTarget {
    pub fn serve(fabric: Fabric, disk: &Image) -> Self {
        let address = fabric.v4(free_port());
        let (ip, port, disk) = (address.ip(), address.port(), disk.0.display());
        let target = Self { address, _link: OrderedLink::new() };
        shell(&format!(
            "modprobe nvmet-rdma
            [ -d {NVMET} ] || mount -t configfs none /sys/kernel/config
            mkdir {NVMET}/subsystems/{SUBSYSTEM} {NVMET}/subsystems/{SUBSYSTEM}/namespaces/1 {NVMET}/ports/1
            cd {NVMET}/subsystems/{SUBSYSTEM}
            echo 1 >attr_allow_any_host
            echo 1 >namespaces/1/buffered_io
            echo {disk} >namespaces/1/device_path
            echo 1 >namespaces/1/enable
            cd {NVMET}/ports/1
            echo rdma >addr_trtype
            echo ipv4 >addr_adrfam
            echo {ip} >addr_traddr
            echo {port} >addr_trsvcid
            ln -s {NVMET}/subsystems/{SUBSYSTEM} subsystems/"
        ));
        target
    }

    /// Closes the port, which ends its connections.
    pub fn stop(&self) {
        fs::remove_file(format!("{NVMET}/ports/1/subsystems/{SUBSYSTEM}")).ok();
    }
}

impl Drop for KernelTarget {
    fn drop(&mut self) {
        self.stop();
        let subsystem = format!("{NVMET}/subsystems/{SUBSYSTEM}");
        for folder in [format!("{NVMET}/ports/1"), format!("{subsystem}/namespaces/1"), subsystem] {
            fs::remove_dir(folder).ok();
        }
    }
}
