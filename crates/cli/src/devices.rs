//! `ucma devices`.

use serde_json::{Value, json};
use ucma::cm::{self, Interface};
use ucma::internal::sysfs::KernelDevice;
use ucma::verbs::Device;

use crate::endpoint::ip_with_zone;
use crate::failure::{Exit, Failure, Result};
use crate::inventory::{self, Port};
use crate::output::{BAD, BOLD, GOOD, Output};

pub fn run(output: Output) -> Result {
    let devices: Vec<_> = KernelDevice::all().collect();
    if devices.is_empty() {
        return Err(
            Failure::new(Exit::Host, "this host has no RDMA device").hint("`ucma doctor` says what to do")
        );
    }
    // Without the connection manager the devices are still worth listing.
    let interfaces = cm::interfaces();
    let mut usable = 0;
    for KernelDevice { name } in &devices {
        let (fields, text) = match describe(name, interfaces.as_deref().unwrap_or_default()) {
            Ok(description) => {
                usable += 1;
                description
            }
            Err(error) => (
                json!({ "name": name, "guid": null, "ports": [], "error": error.to_string() }),
                format!("  {BAD}unusable:{BAD:#} {error}"),
            ),
        };
        output.record("device", fields, format!("{BOLD}{name}{BOLD:#}{text}"));
    }
    interfaces?;
    match usable {
        0 => Err(Failure::new(Exit::Host, "no device can be used").hint("`ucma doctor` says what to do")),
        _ => Ok(()),
    }
}

fn describe(name: &str, interfaces: &[Interface]) -> ucma::Result<(Value, String)> {
    let device = Device::open_by_name(name)?;
    let guid =
        [48, 32, 16, 0].map(|shift| format!("{:04x}", (device.info().guid() >> shift) as u16)).join(":");
    let served = inventory::served_by(&device, interfaces);
    let (ports, text): (Vec<Value>, String) =
        inventory::ports(&device)?.iter().map(|port| describe_port(&device, port, &served)).unzip();
    Ok((json!({ "name": name, "guid": guid, "ports": ports, "error": null }), format!("  GUID {guid}{text}")))
}

fn describe_port(device: &Device, port: &Port, served: &[&Interface]) -> (Value, String) {
    let (number, transport, state, mtu) =
        (port.number, port.transport(device), port.state(), port.attributes.mtu);
    let style = if port.is_active() { GOOD } else { BAD };
    let mut text = format!("\n  port {number}  {transport}  {style}{state}{style:#}  MTU {mtu}");
    text.extend(port.interface.iter().map(|name| format!("  on {name}")));
    let mut addresses = Vec::new();
    for interface in served.iter().filter(|interface| interface.device.port() == number) {
        let address = ip_with_zone(interface.address);
        text += &format!("\n    {}  {address}", interface.name);
        addresses.push(json!({ "interface": interface.name, "address": address }));
    }
    if addresses.is_empty() {
        text += "\n    no usable address";
    }
    let fields = json!({
        "number": number,
        "transport": transport.to_lowercase(),
        "state": state,
        "mtu": mtu,
        "interface": port.interface,
        "addresses": addresses,
    });
    (fields, text)
}
