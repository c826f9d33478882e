//! Settings of listeners and connections.

use std::time::Duration;

use super::Pool;
use super::rsocket::Settings;
use crate::cm::{
    Ece, EventChannel, Identifier, IdentifierBuilder, Params, PathRecord, PortSpace, ReadDepths,
};
use crate::verbs::ProtectionDomain;
use crate::{Address, Error, ErrorKind, Result};

pub(super) const SHORTEST_KEEP_ALIVE: Duration = Duration::from_millis(1);

/// Settings for listening, connecting and accepting. The defaults suit messages of up to 4 KiB.
///
/// ```
/// use std::time::Duration;
/// use ucma::net::Config;
///
/// let config = Config::new().receive_buffers(64, 64 * 1024).keep_alive(Duration::from_secs(5));
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Config {
    pub(super) connect_timeout: Duration,
    pub(super) close_timeout: Duration,
    pub(super) io_timeout: Option<Duration>,
    pub(super) keep_alive: Option<Duration>,
    pub(super) busy_poll: Duration,
    pub(super) receive_count: u32,
    pub(super) receive_size: usize,
    pub(super) queue_depth: u32,
    pub(super) max_inline: u32,
    pub(super) stream: Settings,
    pub(super) domains: Vec<ProtectionDomain>,
    pub(super) pool: Option<Pool>,
    pub(super) private_data: Vec<u8>,
    pub(super) params: Params<'static>,
    port_space: PortSpace,
    pub(super) local_addr: Option<Address>,
    pub(super) path: Option<Box<PathRecord>>,
    type_of_service: Option<u8>,
    pub(super) ack_timeout: Option<u8>,
    reuse_address: bool,
    only_v6: Option<bool>,
    pub(super) backlog: u32,
    pub(super) max_pending: usize,
}

impl Config {
    /// The defaults, which each method states.
    pub fn new() -> Self {
        Self {
            connect_timeout: Duration::from_secs(30),
            close_timeout: Duration::from_secs(5),
            io_timeout: None,
            keep_alive: None,
            busy_poll: Duration::ZERO,
            receive_count: 16,
            receive_size: 4096,
            queue_depth: 16,
            max_inline: 64,
            stream: Settings::default(),
            domains: Vec::new(),
            pool: None,
            private_data: Vec::new(),
            params: Params::new().retry_count(6).rnr_delay(Duration::from_micros(640)),
            port_space: PortSpace::Tcp,
            local_addr: None,
            path: None,
            type_of_service: None,
            ack_timeout: None,
            reuse_address: false,
            only_v6: None,
            backlog: 0,
            max_pending: 4096,
        }
    }

    /// The time for a whole connect, from looking up the name to the last address, and for an accepted
    /// client to finish its handshake. The default is 30 s.
    pub fn connect_timeout(self, connect_timeout: Duration) -> Self {
        Self { connect_timeout, ..self }
    }

    /// The time for a close to flush and to get the peer's answer. The default is 5 s.
    pub fn close_timeout(self, close_timeout: Duration) -> Self {
        Self { close_timeout, ..self }
    }

    /// The longest that a call on a connection waits before it fails with
    /// [`TimedOut`](crate::ErrorKind::TimedOut). The connection stays usable. By default there is no limit.
    pub fn io_timeout(self, timeout: Duration) -> Self {
        Self { io_timeout: Some(timeout), ..self }
    }

    /// Probes an idle peer at this interval, with an empty RDMA operation that its program never sees, and
    /// ends the connection if its host is gone, some seconds after the probe. Off by default.
    pub fn keep_alive(self, interval: Duration) -> Self {
        Self { keep_alive: Some(interval.max(SHORTEST_KEEP_ALIVE)), ..self }
    }

    /// Polls for this long before a wait goes to sleep, trading a core for latency. The default is 0.
    pub fn busy_poll(self, busy_poll: Duration) -> Self {
        Self { busy_poll, ..self }
    }

    /// Keeps `count` receives of `size` bytes posted, from before the handshake on. The default is 16 of
    /// 4096 bytes. They are locked in memory.
    ///
    /// `size` is the longest message that the peer may send. `count` is how many it may send ahead of your
    /// reading: InfiniBand and RoCE then make it wait, but **iWARP ends the connection**.
    ///
    /// With a count of 0 you post buffers of your own, with `start_recv`.
    pub fn receive_buffers(self, count: u32, size: usize) -> Self {
        Self { receive_count: count, receive_size: size, ..self }
    }

    /// How many sends, writes and reads may be in flight, and how many receives that you post yourself.
    /// The default is 16.
    pub fn queue_depth(self, queue_depth: u32) -> Self {
        Self { queue_depth, ..self }
    }

    /// Messages up to this size travel inside their request, which is faster. The default is 64; a device
    /// that refuses the size gets 0.
    pub fn max_inline(self, max_inline: u32) -> Self {
        Self { max_inline, ..self }
    }

    /// The bytes that a [`Stream`](super::Stream) can have in flight, and that can wait for its reader. Each is
    /// brought between 4 KiB and 1 GiB, and locked in memory. The default is 128 KiB each.
    pub fn stream_buffers(self, send: usize, receive: usize) -> Self {
        let [send_buffer, receive_buffer] = [send, receive].map(|len| len.try_into().unwrap_or(u32::MAX));
        Self { stream: Settings { send_buffer, receive_buffer, ..self.stream }, ..self }
    }

    /// Puts connections in this domain, so that memory registered once serves them all, and each peer can
    /// reach every region in the domain. Call it once for each device that connections may use.
    ///
    /// By default each connection has a domain of its own.
    pub fn protection_domain(mut self, domain: &ProtectionDomain) -> Self {
        self.domains.retain(|other| other.device() != domain.device());
        self.domains.push(domain.clone());
        self
    }

    /// Takes queue pairs and buffers from this pool, and returns them to it.
    pub fn pool(self, pool: &Pool) -> Self {
        Self { pool: Some(pool.clone()), ..self }
    }

    /// Bytes for the peer to see during the handshake. [`Params::private_data`] gives the limits. A
    /// `Stream` sends its own, and ignores this.
    pub fn private_data(self, data: impl Into<Vec<u8>>) -> Self {
        Self { private_data: data.into(), ..self }
    }

    /// See [`Params::read_depths`]. The default is 16 each.
    pub fn read_depths(self, depths: ReadDepths) -> Self {
        Self { params: self.params.read_depths(depths), ..self }
    }

    /// See [`Params::retry_count`]. A server lowers its own end to this. The default here is 6, because
    /// Soft-RoCE takes 7 to mean without end, and would never notice a dead host.
    pub fn retry_count(self, count: u8) -> Self {
        Self { params: self.params.retry_count(count), ..self }
    }

    /// See [`Params::rnr_retry_count`]. The default is without end.
    pub fn rnr_retry_count(self, count: u8) -> Self {
        Self { params: self.params.rnr_retry_count(count), ..self }
    }

    /// See [`Params::rnr_delay`]. The default here is 640 µs.
    pub fn rnr_delay(self, delay: Duration) -> Self {
        Self { params: self.params.rnr_delay(delay), ..self }
    }

    /// See [`Params::flow_control`]. It is a hint between InfiniBand devices, and does not make an iWARP
    /// sender wait.
    pub fn device_flow_control(self, flow_control: bool) -> Self {
        Self { params: self.params.flow_control(flow_control), ..self }
    }

    /// See [`Params::ece`].
    pub fn ece(self, ece: Ece) -> Self {
        Self { params: self.params.ece(ece), ..self }
    }

    /// The port space, which both ends must agree on: [`Tcp`](PortSpace::Tcp), the default, or
    /// [`InfiniBand`](PortSpace::InfiniBand).
    pub fn port_space(self, port_space: PortSpace) -> Self {
        Self { port_space, ..self }
    }

    /// The address that a client connects from. By default the route decides.
    pub fn local_addr(self, address: impl Into<Address>) -> Self {
        Self { local_addr: Some(address.into()), ..self }
    }

    /// See [`Identifier::set_path`].
    pub fn path(self, path: PathRecord) -> Self {
        Self { path: Some(Box::new(path)), ..self }
    }

    /// See [`Identifier::set_type_of_service`].
    pub fn type_of_service(self, value: u8) -> Self {
        Self { type_of_service: Some(value), ..self }
    }

    /// See [`Identifier::set_ack_timeout`].
    pub fn ack_timeout(self, exponent: u8) -> Self {
        Self { ack_timeout: Some(exponent), ..self }
    }

    /// See [`Identifier::set_reuse_address`].
    pub fn reuse_address(self, reuse_address: bool) -> Self {
        Self { reuse_address, ..self }
    }

    /// See [`Identifier::set_only_v6`].
    pub fn only_v6(self, only: bool) -> Self {
        Self { only_v6: Some(only), ..self }
    }

    /// See [`Identifier::listen`]. The default is the kernel's maximum. The event thread keeps that queue
    /// empty, so [`max_pending`](Self::max_pending) is the limit that matters.
    ///
    /// For a [`StreamListener`](super::StreamListener) it is how many clients are connected ahead of `accept`,
    /// by default 128.
    pub fn backlog(self, backlog: u32) -> Self {
        Self { backlog, ..self }
    }

    /// How many requests a listener holds until you take them. More are rejected. The default is 4096.
    pub fn max_pending(self, max_pending: usize) -> Self {
        Self { max_pending, ..self }
    }

    pub(super) fn id_builder<'a>(&self, channel: &'a EventChannel) -> Result<IdentifierBuilder<'a>> {
        if matches!(self.port_space, PortSpace::Udp | PortSpace::IpOverIb) {
            let cause = format!("port space {:?} has datagrams, not connections", self.port_space);
            return Err(Error::new(ErrorKind::InvalidInput, "create an id", cause));
        }
        Ok(channel.id_builder(self.port_space))
    }

    pub(super) fn has_bind_options(&self) -> bool {
        self.reuse_address || self.only_v6.is_some()
    }

    /// The options that must precede a bind.
    pub(super) fn set_bind_options(&self, id: &Identifier) -> Result<()> {
        if self.reuse_address {
            id.set_reuse_address(true)?;
        }
        self.only_v6.map_or(Ok(()), |only| id.set_only_v6(only))
    }

    /// The options that must precede resolving the route, listening or accepting.
    pub(super) fn set_path_options(&self, id: &Identifier) -> Result<()> {
        self.type_of_service.map_or(Ok(()), |value| id.set_type_of_service(value))?;
        self.ack_timeout.map_or(Ok(()), |exponent| id.set_ack_timeout(exponent))
    }
}

impl Default for Config {
    fn default() -> Self {
        Self::new()
    }
}
