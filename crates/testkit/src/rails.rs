//! Several links between two ends in the guest.

use std::fs;
use std::net::{IpAddr, Ipv4Addr};
use std::process::Command;
use std::time::Duration;

use crate::wait::poll;
use crate::{Transport, require_guest, shell};

/// Pairs of soft devices, each pair on a veth and a subnet of its own. Rails and their two ends count from 0.
#[derive(Debug)]
#[must_use = "the rails go when this is dropped"]
pub struct Rails {
    driver: &'static str,
    count: u8,
}

impl Rails {
    /// Runs the guest's `/dev/rails add`.
    #[track_caller]
    pub fn new(transport: Transport, count: u8) -> Self {
        require_guest();
        let rails = Self { driver: if transport == Transport::Roce { "rxe" } else { "siw" }, count };
        shell(&format!("/dev/rails add {count} {}", rails.driver));
        rails
    }

    /// The address of each rail at one end.
    pub fn addresses(&self, end: u8) -> Vec<IpAddr> {
        (0..self.count).map(|rail| Ipv4Addr::new(198, 19, rail, 1 + end).into()).collect()
    }

    /// The interface at one end of a rail.
    pub fn interface(&self, rail: u8, end: u8) -> String {
        format!("rail{rail}{}", char::from(b'a' + end))
    }

    /// The device at one end of a rail.
    pub fn device(&self, rail: u8, end: u8) -> String {
        format!("{}_{}", self.driver, self.interface(rail, end))
    }

    /// Applies settings in the words of `tc netem`, such as `rate 12mbit` or `loss 100%`, in both directions.
    #[track_caller]
    pub fn impair(&self, rail: u8, settings: &str) {
        (0..2).for_each(|end| self.impair_from(rail, end, settings));
    }

    /// The same for what one end sends. All earlier settings there are replaced.
    #[track_caller]
    pub fn impair_from(&self, rail: u8, end: u8, settings: &str) {
        // Unlike the others, a rate stays until it is named again.
        let rate = if settings.contains("rate") { "" } else { "rate 0bit" };
        shell(&format!("tc qdisc replace dev {} root netem {rate} {settings}", self.interface(rail, end)));
    }

    /// What has really left one end of a rail. On one host, a wrong address would take a short cut.
    #[track_caller]
    pub fn bytes_sent(&self, rail: u8, end: u8) -> u64 {
        let counter = format!("/sys/class/net/{}/statistics/tx_bytes", self.interface(rail, end));
        fs::read_to_string(counter).expect("the rail exists").trim().parse().expect("a number")
    }
}

impl Drop for Rails {
    fn drop(&mut self) {
        // Removal waits for the devices' users. If this process is still one, it finishes once that has exited.
        if let Ok(mut removal) = Command::new("setsid").args(["/dev/rails", "delete"]).spawn() {
            poll(Duration::from_secs(20), || removal.try_wait().transpose());
        }
    }
}
