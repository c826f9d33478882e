//! Where the time of a connect went.

use std::time::{Duration, Instant};

/// A step of a client's set-up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum SetupStep {
    /// Turning a host name into addresses.
    LookUp,
    /// Creating the id, and finding the local device and the next hop.
    ResolveAddress,
    /// Finding the path, which on InfiniBand asks the subnet administrator.
    ResolveRoute,
    /// Opening the device, making the queues and buffers or taking them from a pool, and posting receives.
    CreateQueues,
    /// From sending the request until the peer's answer, so it includes the peer's own set-up.
    Handshake,
    /// Making the queue pair ready to send, and confirming.
    Establish,
}

impl SetupStep {
    const ALL: [Self; 6] = [
        Self::LookUp,
        Self::ResolveAddress,
        Self::ResolveRoute,
        Self::CreateQueues,
        Self::Handshake,
        Self::Establish,
    ];

    /// A name for logs and metrics, such as `"resolve_route"`. It never changes.
    pub fn name(self) -> &'static str {
        match self {
            Self::LookUp => "look_up",
            Self::ResolveAddress => "resolve_address",
            Self::ResolveRoute => "resolve_route",
            Self::CreateQueues => "create_queues",
            Self::Handshake => "handshake",
            Self::Establish => "establish",
        }
    }
}

/// How long each step of a connect took, by the wall clock: waiting for a thread or a task's turn counts.
///
/// ```no_run
/// let connection = ucma::net::Connection::connect("storage-3:7471")?;
/// for (step, time) in connection.setup_times().into_iter().flat_map(|times| times.steps()) {
///     println!("{}: {time:?}", step.name());
/// }
/// # Ok::<(), ucma::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct SetupTimes {
    steps: [Duration; SetupStep::ALL.len()],
    total: Duration,
}

impl SetupTimes {
    /// The steps that led to this connection, in order.
    pub fn steps(&self) -> impl Iterator<Item = (SetupStep, Duration)> + use<> {
        SetupStep::ALL.into_iter().zip(self.steps)
    }

    /// The whole connect: those steps, and any time spent on addresses that failed.
    pub fn total(&self) -> Duration {
        self.total
    }
}

#[derive(Clone)]
pub(super) struct Stopwatch {
    start: Instant,
    step_start: Instant,
    steps: [Duration; SetupStep::ALL.len()],
}

impl Stopwatch {
    pub fn start() -> Self {
        let start = Instant::now();
        Self { start, step_start: start, steps: Default::default() }
    }

    /// A copy for trying one address, whose first step begins now.
    pub fn for_attempt(&self) -> Self {
        Self { step_start: Instant::now(), ..self.clone() }
    }

    pub fn finished(&mut self, step: SetupStep) {
        let now = Instant::now();
        self.steps[step as usize] = now - std::mem::replace(&mut self.step_start, now);
    }

    pub fn stop(self) -> SetupTimes {
        SetupTimes { steps: self.steps, total: self.step_start - self.start }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failed_address_counts_in_the_total_and_in_no_step() {
        const PAUSE: Duration = Duration::from_millis(2);
        let watch = Stopwatch::start();
        std::thread::sleep(PAUSE);
        let mut watch = watch.for_attempt();
        std::thread::sleep(PAUSE);
        watch.finished(SetupStep::Handshake);
        let times = watch.stop();
        for (step, time) in times.steps() {
            assert_eq!(time >= PAUSE, step == SetupStep::Handshake, "{step:?}");
            assert!(times.total() >= time + PAUSE);
        }
    }
}
