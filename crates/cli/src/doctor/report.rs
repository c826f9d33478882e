//! Findings, and what they add up to.

use serde_json::json;

use crate::endpoint::Endpoint;
use crate::failure::{Exit, Failure, Result};
use crate::output::{BAD, BOLD, DIM, GOOD, Output, WARNING};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Check {
    Module,
    Abi,
    Node,
    Libibverbs,
    Device,
    Provider,
    Port,
    Address,
    Memlock,
    Loopback,
    Route,
}

impl Check {
    fn name(self) -> &'static str {
        match self {
            Self::Module => "module",
            Self::Abi => "abi",
            Self::Node => "node",
            Self::Libibverbs => "libibverbs",
            Self::Device => "device",
            Self::Provider => "provider",
            Self::Port => "port",
            Self::Address => "address",
            Self::Memlock => "memlock",
            Self::Loopback => "loopback",
            Self::Route => "route",
        }
    }
}

/// What one check found out about one thing.
pub struct Finding<T = ()> {
    subject: Option<String>,
    detail: String,
    /// What later checks build on, or whose fault it is that there is nothing.
    outcome: Result<T, Exit>,
    fix: Option<String>,
    container_fix: Option<String>,
}

impl<T> Finding<T> {
    pub fn good(value: T, detail: impl Into<String>) -> Self {
        Self { subject: None, detail: detail.into(), outcome: Ok(value), fix: None, container_fix: None }
    }

    pub fn bad(detail: impl Into<String>, fix: impl Into<String>) -> Self {
        let (detail, fix) = (detail.into(), Some(fix.into()));
        Self { subject: None, detail, outcome: Err(Exit::Host), fix, container_fix: None }
    }

    /// Works, but is worth fixing.
    pub fn tolerable(self, value: T) -> Self {
        Self { outcome: Ok(value), ..self }
    }

    pub fn blaming(self, exit: Exit) -> Self {
        Self { outcome: self.outcome.map_err(|_| exit), ..self }
    }

    pub fn about(self, subject: impl Into<String>) -> Self {
        Self { subject: Some(subject.into()), ..self }
    }

    pub fn in_container(self, fix: impl Into<String>) -> Self {
        Self { container_fix: Some(fix.into()), ..self }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Status {
    Ok,
    Warning,
    Failed,
    Skipped,
}

pub struct Report {
    output: Output,
    statuses: Vec<Status>,
    failures: Vec<(Check, Exit)>,
}

impl Report {
    pub fn new(output: Output) -> Self {
        Self { output, statuses: Vec::new(), failures: Vec::new() }
    }

    pub fn one<T>(&mut self, check: Check, finding: Option<Finding<T>>) -> Option<T> {
        self.each(check, finding).pop()
    }

    /// Reports on alternatives, such as devices, and gives those that work. The check fails only if none does.
    pub fn each<T>(&mut self, check: Check, findings: impl IntoIterator<Item = Finding<T>>) -> Vec<T> {
        let findings: Vec<_> = findings.into_iter().collect();
        if findings.is_empty() {
            self.skip(check, None);
        }
        let one_works = findings.iter().any(|finding| finding.outcome.is_ok());
        for finding in &findings {
            let status = match finding.outcome {
                Err(exit) if !one_works => {
                    self.failures.push((check, exit));
                    Status::Failed
                }
                _ if finding.fix.is_some() => Status::Warning,
                _ => Status::Ok,
            };
            self.print(check, status, finding);
        }
        findings.into_iter().filter_map(|finding| finding.outcome.ok()).collect()
    }

    pub fn route(&mut self, host: &Endpoint, routes: Vec<Finding>) {
        if !self.each(Check::Route, routes).is_empty() {
            let next =
                format!("to try a connection, run `ucma ping --listen` there and `ucma ping {host}` here");
            self.output.text(format!("{:20}{DIM}{next}{DIM:#}", ""));
        }
    }

    pub fn skip(&mut self, check: Check, subject: Option<String>) {
        self.print(check, Status::Skipped, &Finding { subject, ..Finding::good((), "needs a fix above") });
    }

    fn print<T>(&mut self, check: Check, status: Status, finding: &Finding<T>) {
        let Finding { subject, detail, fix, container_fix, .. } = finding;
        self.statuses.push(status);
        let (status, style) = match status {
            Status::Ok => ("ok", GOOD),
            Status::Warning => ("warning", WARNING),
            Status::Failed => ("failed", BAD),
            Status::Skipped => ("skipped", DIM),
        };
        let about = subject.as_ref().map(|subject| format!("{subject}: ")).unwrap_or_default();
        let mut text = format!("{style}{status:<8}{style:#}{:<12}{about}{detail}", check.name());
        for (label, fix) in [("fix", fix), ("in a container", container_fix)] {
            text.extend(fix.iter().map(|fix| format!("\n{:20}{label}: {BOLD}{fix}{BOLD:#}", "")));
        }
        let fields = json!({
            "check": check.name(),
            "status": status,
            "subject": subject,
            "detail": detail,
            "fix": fix,
            "container_fix": container_fix,
        });
        self.output.record("check", fields, text);
    }

    pub fn finish(mut self) -> Result {
        let [ok, warning, failed, skipped] = [Status::Ok, Status::Warning, Status::Failed, Status::Skipped]
            .map(|wanted| self.statuses.iter().filter(|status| **status == wanted).count());
        self.output.record(
            "doctor_summary",
            json!({ "ok": ok, "warning": warning, "failed": failed, "skipped": skipped }),
            format!("\n{ok} ok, {warning} to look at, {failed} failed, {skipped} skipped"),
        );
        self.failures.dedup_by_key(|(check, _)| *check);
        let Some(&(_, exit)) = self.failures.first() else { return Ok(()) };
        let names: Vec<_> = self.failures.iter().map(|(check, _)| check.name()).collect();
        Err(Failure::new(exit, format!("failed checks: {}", names.join(", "))))
    }
}
