//! Finding this machine's own RDMA devices.

use std::fs::{self, File};
use std::net::IpAddr;
use std::process::Command;

use serde_json::Value;

use crate::paths;
use crate::process::Run;

/// An active RoCE or iWARP port whose interface has an IPv4 address.
#[derive(Debug)]
pub struct Device {
    /// `roce` or `iwarp`.
    pub transport: &'static str,
    /// The kernel's name for the device.
    pub name: String,
    /// Its network interface.
    pub interface: String,
    /// The interface's IPv4 address.
    pub ipv4: IpAddr,
    /// The interface's global IPv6 address.
    pub ipv6: Option<IpAddr>,
}

impl Device {
    /// The environment variable that describes this device to the testkit.
    pub fn variable(&self) -> (String, String) {
        let ipv6 = self.ipv6.map(|address| address.to_string()).unwrap_or_default();
        let value = format!("{} {} {} {ipv6}", self.name, self.interface, self.ipv4);
        (format!("UCMA_TEST_{}", self.transport.to_uppercase()), value)
    }
}

/// The first device of each transport that this user can connect through.
pub fn usable() -> Vec<Device> {
    if File::options().write(true).open("/dev/infiniband/rdma_cm").is_err() {
        return Vec::new();
    }
    let mut devices: Vec<_> = list("rdma", &["link", "show"]).iter().filter_map(device).collect();
    devices.sort_by_key(|device| device.transport == "iwarp");
    devices.dedup_by_key(|device| device.transport);
    devices
}

fn device(link: &Value) -> Option<Device> {
    let (name, interface) = (link["ifname"].as_str()?, link["netdev"].as_str()?);
    let attribute = |path: &str| fs::read_to_string(format!("/sys/class/infiniband/{name}/{path}")).ok();
    if link["state"] != "ACTIVE"
        || attribute(&format!("ports/{}/link_layer", link["port"]))?.trim() != "Ethernet"
    {
        return None;
    }
    let listing = list("ip", &["address", "show", "dev", interface, "scope", "global"]);
    let entries = listing.first()?["addr_info"].as_array()?;
    let addresses = entries.iter().filter_map(|entry| entry["local"].as_str()?.parse::<IpAddr>().ok());
    Some(Device {
        transport: if attribute("node_type")?.contains("RNIC") { "iwarp" } else { "roce" },
        name: name.into(),
        interface: interface.into(),
        ipv4: addresses.clone().find(IpAddr::is_ipv4)?,
        ipv6: addresses.clone().find(IpAddr::is_ipv6),
    })
}

/// What an iproute2 command lists; nothing if it cannot run.
fn list(program: &str, args: &[&str]) -> Vec<Value> {
    let output = Command::new(program).arg("-j").args(args).env("PATH", paths::search_path()).read();
    output.ok().and_then(|json| serde_json::from_str(&json).ok()).unwrap_or_default()
}
