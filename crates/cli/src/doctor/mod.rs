//! `ucma doctor`.
//!
//! Opening a channel loads rdma_ucm, and listing devices loads ib_uverbs. The doctor must change nothing, so
//! it does neither until sysfs has shown that the module is already there.

mod network;
mod report;
mod system;

use crate::endpoint::Endpoint;
use crate::failure::Result;
use crate::output::Output;
use report::{Check, Report};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Also check the route to this host. No connection is made to it, and a port is ignored
    #[arg(value_parser = Endpoint::parse_peer)]
    host: Option<Endpoint>,
    /// Check only this device. Otherwise the fault of a device is a warning while another one works
    #[arg(long, value_name = "NAME", value_parser = crate::units::parse_name)]
    device: Option<String>,
}

pub fn run(args: &Args, output: Output) -> Result {
    system::require_descriptors()?;
    let mut report = Report::new(output);
    let has_cm_module = report.one(Check::Module, Some(system::cm_module())).is_some();
    let has_verbs = report.one(Check::Module, Some(system::verbs_module())).is_some();
    let has_abi = report.one(Check::Abi, has_cm_module.then(system::abi)).is_some();
    let has_cm = report.one(Check::Node, has_abi.then(system::cm_node)).is_some();
    let has_library = report.one(Check::Libibverbs, Some(system::libibverbs())).is_some();

    let known = report.one(Check::Device, Some(system::devices(args.device.as_deref()))).unwrap_or_default();
    let reachable = report.each(Check::Node, known.into_iter().filter(|_| has_verbs).map(system::verbs_node));
    let devices =
        report.each(Check::Provider, reachable.iter().filter(|_| has_library).map(system::provider));
    let ports = report.each(Check::Port, devices.iter().flat_map(network::ports));
    let interfaces = (has_cm && !ports.is_empty()).then(ucma::cm::interfaces);
    let addresses = interfaces.iter().flat_map(|all| ports.iter().map(|port| network::address(port, all)));
    let addresses = report.each(Check::Address, addresses);

    report.one(Check::Memlock, Some(system::memlock()));
    report.each(Check::Loopback, addresses.iter().map(network::loopback));
    if let Some(host) = &args.host {
        match has_cm {
            true => report.route(host, network::routes(host, args.device.as_deref())),
            false => report.skip(Check::Route, Some(host.host())),
        }
    }
    report.finish()
}
