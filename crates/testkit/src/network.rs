//! Changes to the guest's network and devices that are undone when dropped.

use std::net::{Ipv4Addr, Ipv6Addr};
use std::path::Path;
use std::process::Command;
use std::time::Duration;
use std::{fs, io};

use crate::wait::poll;
use crate::{Fabric, Interface, Transport, require_guest, shell};

/// Impairs the packets between the two RoCE devices, in both directions.
///
/// A client that binds to its server's own address does not cross that link.
#[derive(Debug)]
#[must_use = "the link heals when this is dropped"]
pub struct Netem(());

impl Netem {
    /// Applies settings in the words of `tc netem`, such as `loss 100%` or `delay 20ms`.
    #[track_caller]
    pub fn new(settings: &str) -> Self {
        require_guest();
        let netem = Self(());
        netem.change(settings);
        netem
    }

    /// Replaces the settings.
    #[track_caller]
    pub fn change(&self, settings: &str) {
        shell(&on_both_ends(settings));
    }
}

impl Drop for Netem {
    fn drop(&mut self) {
        // The discipline stays. Removing it drops packets with an error, and if one is of a disconnect, Soft-RoCE
        // finishes no more handshakes. A panic here could abort the test and hide its own failure.
        let _ = Command::new("sh").args(["-c", &on_both_ends("")]).status();
    }
}

fn on_both_ends(settings: &str) -> String {
    let ends = [Fabric::roce(), Fabric::roce_peer()];
    ends.map(|end| format!("tc qdisc replace dev {} root netem {settings}\n", end.interface.name)).concat()
}

/// Makes the link between the two RoCE devices keep packets in order, as a cable does.
///
/// A veth receives on the CPU that sent, so packets sent from two CPUs can otherwise overtake each other.
#[derive(Debug)]
#[must_use = "it ends when this is dropped"]
pub struct OrderedLink(());

impl OrderedLink {
    /// Steers all its packets to the first CPU.
    #[track_caller]
    #[expect(clippy::new_without_default, reason = "it changes the guest")]
    pub fn new() -> Self {
        require_guest();
        steer_to_cpus("1").expect("the kernel can steer packets");
        Self(())
    }
}

impl Drop for OrderedLink {
    fn drop(&mut self) {
        let _ = steer_to_cpus("0");
    }
}

fn steer_to_cpus(mask: &str) -> io::Result<()> {
    [Fabric::roce(), Fabric::roce_peer()].iter().try_for_each(|end| {
        fs::write(format!("/sys/class/net/{}/queues/rx-0/rps_cpus", end.interface.name), mask)
    })
}

/// Impairs the packets between two ends on this host, on either transport, for as long as it lives.
#[derive(Debug)]
#[must_use = "the link heals when this is dropped"]
pub struct Impairment(Option<Netem>);

impl Impairment {
    /// Applies settings in the words of `tc netem`. Soft-iWARP reaches its own address through `lo`.
    #[track_caller]
    pub fn new(fabric: Fabric, settings: &str) -> Self {
        let impairment = Self((!fabric.is_iwarp()).then(|| Netem::new(settings)));
        if fabric.is_iwarp() {
            impairment.change(settings);
        }
        impairment
    }

    /// Gives `lo` the MTU that the RoCE link has, so that TCP's window holds only kilobytes at first.
    #[track_caller]
    pub fn with_ethernet_mtu(self) -> Self {
        if self.0.is_none() {
            shell("ip link set lo mtu 1500");
        }
        self
    }

    /// Replaces the settings.
    #[track_caller]
    pub fn change(&self, settings: &str) {
        match &self.0 {
            Some(netem) => netem.change(settings),
            None => drop(shell(&format!("tc qdisc replace dev lo root netem {settings}"))),
        }
    }
}

impl Drop for Impairment {
    fn drop(&mut self) {
        if self.0.is_none() {
            let _ = Command::new("sh")
                .args(["-c", "tc qdisc delete dev lo root; ip link set lo mtu 65536"])
                .status();
        }
    }
}

/// A soft device on an interface of its own, which a test may remove without harming the others.
#[derive(Debug)]
pub struct ScratchDevice(Fabric);

impl ScratchDevice {
    /// Creates the interface and the device.
    #[track_caller]
    pub fn new(transport: Transport) -> Self {
        require_guest();
        let is_free = |number: &u8| !Path::new(&format!("/sys/class/net/scratch{number}")).exists();
        let number = (0..=u8::MAX).find(is_free).expect("a free name");
        let name = &*format!("scratch{number}").leak();
        let ipv4 = Ipv4Addr::new(198, 18, number, 1).into();
        let ipv6 = Ipv6Addr::new(0x2001, 0xdb8, 0x100 + u16::from(number), 0, 0, 0, 0, 1).into();
        shell(&format!(
            "ip -batch - <<END\nlink add {name} up type dummy\n\
             address add {ipv4}/24 dev {name}\naddress add {ipv6}/64 dev {name} nodad\nEND"
        ));
        let device = format!("{}_{name}", driver(transport)).leak();
        let scratch =
            Self(Fabric { transport, device, interface: Interface { name, ipv4, ipv6: Some(ipv6) } });
        scratch.add();
        scratch
    }

    /// Its names and addresses.
    pub fn fabric(&self) -> Fabric {
        self.0
    }

    /// Runs `rdma link delete`, which may wait until the device's users have closed it.
    #[track_caller]
    pub fn delete(&self) {
        shell(&format!("rdma link delete {}", self.0.device));
    }

    /// Brings the device back after [`delete`](Self::delete).
    #[track_caller]
    pub fn add(&self) {
        let Fabric { transport, device, interface } = self.0;
        shell(&format!("rdma link add {device} type {} netdev {}", driver(transport), interface.name));
    }
}

impl Drop for ScratchDevice {
    fn drop(&mut self) {
        // Removal waits for the device's users, and this process may still be one. In that case the
        // commands, in a session of their own, finish once it has exited.
        let Fabric { device, interface, .. } = self.0;
        let script = format!("rdma link delete {device} 2>/dev/null; ip link delete {}", interface.name);
        if let Ok(mut removal) = Command::new("setsid").args(["sh", "-c", &script]).spawn() {
            poll(Duration::from_secs(10), || removal.try_wait().transpose());
        }
    }
}

/// Makes the guest a host with only iWARP. No device may be open when this is made or dropped.
#[derive(Debug)]
#[must_use = "the RoCE devices return when this is dropped"]
pub struct WithoutRoce(());

impl WithoutRoce {
    /// Removes both RoCE devices.
    #[track_caller]
    #[expect(clippy::new_without_default, reason = "it changes the guest")]
    pub fn new() -> Self {
        require_guest();
        let change = Self(());
        for fabric in [Fabric::roce(), Fabric::roce_peer()] {
            shell(&format!("rdma link delete {}", fabric.device));
        }
        change
    }
}

impl Drop for WithoutRoce {
    fn drop(&mut self) {
        // The kernel gives loopback addresses to its oldest device, so the iWARP one is added anew, last.
        let mut script = format!("rdma link delete {}\n", Fabric::iwarp().device);
        for Fabric { transport, device, interface } in [Fabric::roce(), Fabric::roce_peer(), Fabric::iwarp()]
        {
            script +=
                &format!("rdma link add {device} type {} netdev {}\n", driver(transport), interface.name);
        }
        let _ = Command::new("sh").args(["-c", &script]).status();
    }
}

fn driver(transport: Transport) -> &'static str {
    match transport {
        Transport::Roce => "rxe",
        Transport::Iwarp => "siw",
    }
}
