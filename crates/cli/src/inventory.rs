//! The ports of a device, with their interfaces and addresses.

use std::path::Path;

use ucma::cm::{Interface, Transport};
use ucma::internal::sysfs::{KernelDevice, attribute, entries};
use ucma::verbs::{self, Device, LinkLayer, PortState};

pub struct Port {
    pub number: u8,
    pub attributes: verbs::Port,
    /// The network interface that it runs on.
    pub interface: Option<String>,
}

pub fn ports(device: &Device) -> ucma::Result<Vec<Port>> {
    let port =
        |number| Ok(Port { number, attributes: device.port(number)?, interface: interface(device, number) });
    (1..=device.limits().ports).map(port).collect()
}

/// Those of `interfaces` that lead to the device.
pub fn served_by<'a>(device: &Device, interfaces: &'a [Interface]) -> Vec<&'a Interface> {
    let is_served =
        |interface: &&Interface| Device::open(interface.device).is_ok_and(|other| other == *device);
    interfaces.iter().filter(is_served).collect()
}

impl Port {
    pub fn is_active(&self) -> bool {
        matches!(self.attributes.state, PortState::Active | PortState::ActiveDeferred)
    }

    pub fn state(&self) -> &'static str {
        match self.attributes.state {
            _ if self.is_active() => "active",
            PortState::Init => "init",
            PortState::Armed => "armed",
            _ => "down",
        }
    }

    pub fn transport(&self, device: &Device) -> &'static str {
        match (device.transport(), self.attributes.link_layer) {
            (Transport::Iwarp, _) => "iWARP",
            (_, LinkLayer::Ethernet) => "RoCE",
            _ => "InfiniBand",
        }
    }
}

fn interface(device: &Device, port: u8) -> Option<String> {
    let folder = KernelDevice { name: device.name().into() }.folder();
    let named_by_first_gid = attribute(folder.join(format!("ports/{port}/gid_attrs/ndevs/0")));
    let of_same_adapter = || interface_with(&folder.join("device/net"), "dev_port", &(port - 1).to_string());
    // Older kernels name none for Soft-iWARP, but an iWARP port's GID starts with its MAC address.
    let with_same_mac = || {
        let (_, gid) = *device.gids(port).ok()?.first().filter(|_| device.transport() == Transport::Iwarp)?;
        let mac: Vec<_> = gid[..6].iter().map(|byte| format!("{byte:02x}")).collect();
        interface_with(Path::new("/sys/class/net"), "address", &mac.join(":"))
    };
    named_by_first_gid.or_else(of_same_adapter).or_else(with_same_mac)
}

fn interface_with(folder: &Path, name: &str, value: &str) -> Option<String> {
    let has_it = |interface: &String| attribute(folder.join(interface).join(name)).as_deref() == Some(value);
    entries(folder).into_iter().find(has_it)
}
