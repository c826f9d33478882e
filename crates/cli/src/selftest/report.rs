//! What a bug report needs: the host, its devices, and a verdict for each scenario.

use std::time::Duration;
use std::{env, fs};

use serde_json::json;
use ucma::internal::sysfs::{KernelDevice, attribute};
use ucma::verbs::Device;
use ucma_transfer::RailStats;

use super::rails;
use super::scenarios::Scenario;
use crate::failure::{Exit, Failure, Result};
use crate::output::{BAD, BOLD, DIM, GOOD, Output};
use crate::{inventory, units};

pub struct Report {
    output: Output,
    passed: u64,
    skipped: u64,
    /// Whether a scenario has run and found nothing to judge.
    has_run: bool,
    /// With what each says where it happened.
    failures: Vec<Failure>,
}

impl Report {
    /// Describes the host. libibverbs must be loaded.
    pub fn start(output: Output) -> Self {
        let (ucma, architecture) = (env!("CARGO_PKG_VERSION"), env::consts::ARCH);
        let (kernel, libibverbs) = (attribute("/proc/sys/kernel/osrelease"), libibverbs_version());
        let text = format!(
            "ucma {ucma}, Linux {} on {architecture}, libibverbs {}",
            or_unknown(kernel.as_deref()),
            or_unknown(libibverbs.as_deref())
        );
        let fields =
            json!({ "ucma": ucma, "kernel": kernel, "architecture": architecture, "libibverbs": libibverbs });
        output.record("host", fields, text);
        Self { output, passed: 0, skipped: 0, has_run: false, failures: Vec::new() }
    }

    pub fn describe(&self, device: &Device) -> Result {
        let (name, driver, firmware) = (device.name(), device.driver(), device.firmware());
        let model = attribute(KernelDevice { name: name.into() }.folder().join("device/modalias"));
        let ports = inventory::ports(device)?;
        let transport = ports.first().map(|port| port.transport(device));
        let limits = device.limits();
        let fields = json!({
            "name": name,
            "driver": driver,
            "firmware": firmware,
            "model": model,
            "transport": transport.map(str::to_lowercase),
            "limits": {
                "queue_pairs": limits.queue_pairs,
                "queue_depth": limits.queue_depth,
                "shared_queue_depth": limits.shared_queue_depth,
                "ranges": limits.ranges,
                "completions": limits.completions,
                "registrations": limits.registrations,
                "registration_bytes": limits.registration_len,
                "initiator_depth": limits.read_depths.initiator,
                "responder_depth": limits.read_depths.responder,
                "atomics": limits.atomics,
            },
        });
        let (transport, driver) = (or_unknown(transport), or_unknown(driver));
        let text = format!("{BOLD}{name}{BOLD:#}  {transport}, driver {driver}, firmware {firmware}");
        self.output.record("adapter", fields, text);
        Ok(())
    }

    /// `subject` is a port of this host, or the peer.
    pub fn verdict(&mut self, subject: &str, scenario: Scenario, outcome: Result, time: Duration) {
        match outcome {
            Ok(()) => {
                self.passed += 1;
                self.print(subject, scenario, "ok", None, Some(time));
            }
            Err(failure) => {
                self.print(subject, scenario, "failed", Some(&failure.message), Some(time));
                let message = format!("{} on {subject}: {}", scenario.name(), failure.message);
                self.failures.push(Failure { message, ..failure });
            }
        }
    }

    /// The details of the verdict before.
    pub fn list_rails(&self, all: &[RailStats]) {
        for rail in all {
            let (local, peer, cause) = (rail.local.to_string(), rail.peer.to_string(), rails::fault(rail));
            let status = match cause {
                None => "ok",
                Some(_) if rails::is_needed(rail, all) => "failed",
                Some(_) => "skipped",
            };
            let text = format!("          {local} to {peer}: {}", cause.as_deref().unwrap_or(status));
            self.output.record(
                "rail",
                json!({ "local": local, "peer": peer, "status": status, "cause": cause }),
                text,
            );
        }
    }

    /// For a scenario that has run, and does not apply to the device.
    pub fn excuse(&mut self, subject: &str, scenario: Scenario, reason: &str) {
        self.has_run = true;
        self.skip(subject, scenario, reason);
    }

    pub fn skip(&mut self, subject: &str, scenario: Scenario, reason: &str) {
        self.skipped += 1;
        self.print(subject, scenario, "skipped", Some(reason), None);
    }

    fn print(
        &self,
        subject: &str,
        scenario: Scenario,
        status: &str,
        cause: Option<&str>,
        time: Option<Duration>,
    ) {
        let name = scenario.name();
        let fields = json!({
            "subject": subject,
            "scenario": name,
            "status": status,
            "cause": cause,
            "elapsed_us": time.map(units::micros),
        });
        let style = match status {
            "ok" => GOOD,
            "failed" => BAD,
            _ => DIM,
        };
        let detail = cause.map(String::from).or(time.map(units::time)).unwrap_or_default();
        let text = format!("  {style}{status:<8}{style:#}{subject}  {name:<17} {detail}");
        self.output.record("scenario", fields, text);
    }

    /// Fails as the first scenario did, or if none has run.
    pub fn finish(self) -> Result {
        let (passed, failed, skipped) = (self.passed, self.failures.len(), self.skipped);
        let fields = json!({ "ok": passed, "failed": failed, "skipped": skipped });
        let text = format!("{passed} ok, {failed} failed, {skipped} skipped");
        self.output.record("selftest_summary", fields, text);
        match self.failures.into_iter().next() {
            Some(first) => Err(first),
            None if passed == 0 && !self.has_run => {
                Err(Failure::new(Exit::Host, "no port is active and has an address")
                    .hint("`ucma doctor` says what to do"))
            }
            None => Ok(()),
        }
    }
}

fn or_unknown(text: Option<&str>) -> &str {
    text.unwrap_or("unknown")
}

/// The library has no call for it, but its file is named like `libibverbs.so.1.14.44.0`.
fn libibverbs_version() -> Option<String> {
    let maps = fs::read_to_string("/proc/self/maps").ok()?;
    maps.lines().find_map(|line| Some(line.split_once("/libibverbs.so.")?.1.to_owned()))
}
