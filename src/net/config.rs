//! Settings of listeners and connections.

use std::fmt;
use std::time::Duration;

use super::pool::Pool;
use super::proto::rsocket::Settings;
use crate::cm::{
    Ece, EventChannel, Identifier, IdentifierBuilder, Params, PathRecord, PortSpace, ReadDepths, Transport,
};
use crate::verbs::{ProtectionDomain, QueuePair, Resending};
use crate::{Address, Error, ErrorKind, Result};

pub(super) const SHORTEST_KEEP_ALIVE: Duration = Duration::from_millis(1);

const DEFAULT_RECEIVE_BUFFERS: (u32, usize) = (16, 4096);
/// With their trailers and the ring for sends, these fill a page.
const SMALL_RECEIVE_BUFFERS: (u32, usize) = (6, 508);
/// Soft-RoCE takes 7 to mean without end.
const DEFAULT_RETRIES: u8 = 6;
/// About a second. With the retries, a busy connection then outlasts a link that is renegotiated.
const LEAST_ACK_TIMEOUT: u8 = 18;
const DEFAULT_QUEUE_DEPTH: u32 = 16;
const DEFAULT_MAX_MESSAGE_SIZE: usize = 64 << 20;
const DEFAULT_MAX_UNREAD: usize = 4 << 20;

/// What the two ends of a [`Connection`](super::Connection) speak.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Protocol {
    /// This crate's own, which two of its ends agree on in the handshake. It has flow control, messages of any
    /// size, an orderly end and keep-alive.
    Ucma,
    /// Nothing but RDMA sends, for any other peer. A message must fit the receiver's buffer, on iWARP it must
    /// find one posted, and a close looks the same as a crash.
    Plain,
}

/// Settings for listening, connecting and accepting.
///
/// ```
/// use std::time::Duration;
/// use ucma::net::Config;
///
/// let config = Config::new().receive_buffers(64, 64 * 1024).keep_alive(Duration::from_secs(5));
/// ```
#[derive(Clone)]
#[must_use]
pub struct Config {
    pub(super) connect_timeout: Duration,
    /// Whether a connect asks again when the kernel gives up before `connect_timeout`.
    pub(super) outlasts_kernel: bool,
    pub(super) close_timeout: Duration,
    pub(super) io_timeout: Option<Duration>,
    pub(super) keep_alive: Option<Duration>,
    pub(super) busy_poll: Duration,
    pub(super) protocol: Option<Protocol>,
    receive_buffers: Option<(u32, usize)>,
    max_message_size: Option<usize>,
    max_unread: Option<usize>,
    pub(super) queue_depth: Option<u32>,
    pub(super) max_inline: u32,
    pub(super) stream: Settings,
    has_read_depths: bool,
    pub(super) domains: Vec<ProtectionDomain>,
    pub(super) pool: Option<Pool>,
    pub(super) shares_queues: bool,
    pub(super) private_data: Vec<u8>,
    pub(super) params: Params<'static>,
    port_space: PortSpace,
    pub(super) local_addr: Option<Address>,
    pub(super) path: Option<Box<PathRecord>>,
    type_of_service: Option<u8>,
    pub(super) ack_timeout: Option<u8>,
    retry_count: Option<u8>,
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
            outlasts_kernel: true,
            close_timeout: Duration::from_secs(5),
            io_timeout: None,
            keep_alive: None,
            busy_poll: Duration::ZERO,
            protocol: None,
            receive_buffers: None,
            max_message_size: None,
            max_unread: None,
            queue_depth: None,
            max_inline: 64,
            stream: Settings::default(),
            has_read_depths: false,
            domains: Vec::new(),
            pool: None,
            shares_queues: false,
            private_data: Vec::new(),
            params: Params::new().retry_count(DEFAULT_RETRIES).rnr_delay(Duration::from_micros(640)),
            port_space: PortSpace::Tcp,
            local_addr: None,
            path: None,
            type_of_service: None,
            ack_timeout: None,
            retry_count: None,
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

    /// The time that a close, a drop or the process's exit has to deliver what was sent. The default is 5 s.
    pub fn close_timeout(self, close_timeout: Duration) -> Self {
        Self { close_timeout, ..self }
    }

    /// The longest that a call on a connection or a stream waits without progress, before it fails with
    /// [`TimedOut`](crate::ErrorKind::TimedOut). The connection stays usable. By default there is no limit.
    pub fn io_timeout(self, timeout: Duration) -> Self {
        Self { io_timeout: Some(timeout), ..self }
    }

    /// Probes a silent peer at this interval, with an RDMA operation that its program never sees, and ends the
    /// connection if its host is gone. That takes up to six intervals and some seconds. `Duration::MAX` turns it off.
    ///
    /// The default is 10 s. A [plain](Protocol::Plain) peer may forbid the operation, so it is probed only if
    /// you call this.
    pub fn keep_alive(self, interval: Duration) -> Self {
        Self { keep_alive: Some(interval.max(SHORTEST_KEEP_ALIVE)), ..self }
    }

    /// Polls for this long before a wait goes to sleep, trading a core for latency. The default is 0.
    pub fn busy_poll(self, busy_poll: Duration) -> Self {
        Self { busy_poll, ..self }
    }

    /// Insists on a protocol. By default it is [`Ucma`](Protocol::Ucma) if the peer agrees, and else
    /// [`Plain`](Protocol::Plain).
    ///
    /// Agreeing takes room behind the [private data](Self::private_data), and [`receive_buffers`] at both ends.
    /// If `Ucma` is not to be had, a connect fails and a listener rejects the client.
    ///
    /// [`receive_buffers`]: Self::receive_buffers
    pub fn protocol(self, protocol: Protocol) -> Self {
        Self { protocol: Some(protocol), ..self }
    }

    /// Keeps `count` receives of `size` bytes posted, from before the handshake on. The default is 16 of
    /// 4096 bytes. They are locked in memory.
    ///
    /// A message that fits one, up to 64 KiB, travels as one send. From a [plain](Protocol::Plain) peer every message must
    /// fit, and on iWARP no more than `count` may come at once.
    ///
    /// With a count of 0 the connection is plain, and you post buffers of your own with `start_recv`.
    pub fn receive_buffers(self, count: u32, size: usize) -> Self {
        Self { receive_buffers: Some((count, size)), ..self }
    }

    /// The longest message that the peer may send. Its `send` refuses a longer one, and the connection lives on.
    /// The default is 64 MiB, and the most is 2 GiB.
    pub fn max_message_size(self, len: usize) -> Self {
        Self { max_message_size: Some(len), ..self }
    }

    /// How many bytes of messages may wait for `recv`, beyond the receive buffers, before the peer has to wait.
    /// A message that `recv` is waiting for may be longer. The default is 4 MiB.
    ///
    /// All connections together hold at most four times the largest of this, `max_message_size` and 64 MiB, plus one
    /// message that is waited for.
    pub fn max_unread(self, len: usize) -> Self {
        Self { max_unread: Some(len), ..self }
    }

    /// How many operations may be in flight, and how many receives that you post yourself.
    /// The default is 16. For a [`Stream`](super::Stream) it is 384, and at least 16.
    pub fn queue_depth(self, queue_depth: u32) -> Self {
        Self { queue_depth: Some(queue_depth), ..self }
    }

    /// Messages up to this size travel inside their request, which is faster. The default is 64, or as much
    /// as the device allows.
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

    /// Makes connections cheap to hold by the thousand. The default is `false`.
    ///
    /// Several hundred then share each completion queue and its descriptor. The event thread sleeps on that for
    /// them, which adds a hand-off to each wait. Each keeps its own protection domain and its own receives, so
    /// a peer that floods or stalls starves no other.
    ///
    /// Their default [`receive_buffers`](Self::receive_buffers) become 6 of 508 bytes, which lock one page, and
    /// longer messages arrive in parts. That is so for a server whose client speaks [`Protocol::Ucma`], and for a
    /// client that [insists](Self::protocol) on it.
    pub fn shared_queues(self, shares_queues: bool) -> Self {
        Self { shares_queues, ..self }
    }

    /// Bytes for the peer to see during the handshake. [`Params::private_data`] gives the limits.
    ///
    /// [`Protocol::Ucma`] leaves 40 in a connect and 180 in an accept, or 223 on iWARP. More fails the handshake,
    /// unless you choose [`Protocol::Plain`].
    pub fn private_data(self, data: impl Into<Vec<u8>>) -> Self {
        Self { private_data: data.into(), ..self }
    }

    /// See [`Params::read_depths`]. The default is 16 each.
    pub fn read_depths(self, depths: ReadDepths) -> Self {
        Self { params: self.params.read_depths(depths), has_read_depths: true, ..self }
    }

    /// See [`Params::retry_count`]. A server lowers its own end to this.
    ///
    /// The default is 6, because Soft-RoCE takes 7 to mean without end. It is 7 where [`keep_alive`](Self::keep_alive)
    /// notices a dead host instead, unless you set [`ack_timeout`](Self::ack_timeout).
    pub fn retry_count(self, count: u8) -> Self {
        Self { params: self.params.retry_count(count), retry_count: Some(count), ..self }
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

    /// How long InfiniBand and RoCE wait for an acknowledgement before they resend. It is rounded up to 4.096 µs times
    /// a power of two, and above two hours there is no limit. The default is the path's, and at least 1.07 s.
    pub fn ack_timeout(self, timeout: Duration) -> Self {
        let exponent = timeout.as_nanos().div_ceil(4096).max(2).next_power_of_two().ilog2();
        Self { ack_timeout: Some(if exponent > 31 { 0 } else { exponent as u8 }), ..self }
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

    pub(crate) fn giving_up_with_the_kernel(self) -> Self {
        Self { outlasts_kernel: false, ..self }
    }

    pub(crate) fn for_sockets(self, stream: Settings) -> Self {
        Self {
            stream,
            max_inline: stream.inline,
            keep_alive: self.keep_alive.or(Some(Duration::MAX)),
            ..self
        }
    }

    #[inline]
    fn receives(&self) -> (u32, usize) {
        let is_small = self.shares_queues && self.protocol == Some(Protocol::Ucma);
        self.receive_buffers.unwrap_or(if is_small { SMALL_RECEIVE_BUFFERS } else { DEFAULT_RECEIVE_BUFFERS })
    }

    #[inline]
    pub(super) fn receive_count(&self) -> u32 {
        self.receives().0
    }

    pub(super) fn receive_size(&self) -> usize {
        self.receives().1.max(1)
    }

    pub(super) fn message_limit(&self) -> usize {
        self.max_message_size.unwrap_or(DEFAULT_MAX_MESSAGE_SIZE)
    }

    pub(super) fn unread_limit(&self) -> usize {
        self.max_unread.unwrap_or(DEFAULT_MAX_UNREAD)
    }

    /// The bound on the unread and unfinished messages of the whole process.
    pub(super) fn heap_limit(&self) -> usize {
        self.message_limit().max(self.unread_limit()).max(DEFAULT_MAX_MESSAGE_SIZE).saturating_mul(4)
    }

    /// Whether probes, and not the device's count of retries, are to tell that the peer is gone. Soft-RoCE spends a
    /// retry on each packet that is out of order, and renews them only at the end of a post.
    pub(super) fn outlasts_retries(&self, is_probed: bool) -> bool {
        is_probed
            && self.keep_alive != Some(Duration::MAX)
            && self.retry_count.is_none()
            && self.ack_timeout.is_none()
    }

    /// The queue pair, as the handshake is to set it up.
    pub(super) fn resending<'a>(&self, qp: &'a QueuePair, is_probed: bool) -> Resending<'a> {
        let most = self.retry_count.unwrap_or(DEFAULT_RETRIES);
        let retries = if self.outlasts_retries(is_probed) { 7..=7 } else { 0..=most };
        Resending {
            qp,
            retries,
            least_timeout: if self.ack_timeout.is_none() { LEAST_ACK_TIMEOUT } else { 0 },
        }
    }

    pub(super) fn send_depth(&self) -> u32 {
        self.queue_depth.unwrap_or(DEFAULT_QUEUE_DEPTH).max(1)
    }

    /// Whether a size was chosen that a device may not allow.
    pub(super) fn has_sizes(&self) -> bool {
        self.queue_depth.is_some() || self.receive_buffers.is_some()
    }

    /// Refuses private data that no answer of this bound id could carry.
    pub(super) fn check_answer(&self, id: &Identifier) -> Result<()> {
        const ON_INFINIBAND: usize = 196;
        const ON_IWARP: usize = 251;
        let len = self.private_data.len();
        let is_infiniband = || id.transport().is_ok_and(|transport| transport == Transport::InfiniBand);
        let limit = if len > ON_INFINIBAND && is_infiniband() { ON_INFINIBAND } else { ON_IWARP };
        if len <= limit {
            return Ok(());
        }
        let cause = format!("the private data is {len} bytes, and the limit is {limit}");
        Err(Error::new(ErrorKind::TooLarge, "use the settings", cause).with_errno(libc::EINVAL))
    }

    /// Whether a connection offers the crate's protocol, or answers an offer.
    pub(super) fn negotiates(&self) -> bool {
        self.protocol != Some(Protocol::Plain) && self.receive_count() > 0
    }

    /// The name of a setting that was made, and that only a `Connection` has.
    pub(super) fn message_setting(&self) -> Option<&'static str> {
        let settings = [
            ("protocol", self.protocol.is_some()),
            ("receive_buffers", self.receive_buffers.is_some()),
            ("max_message_size", self.max_message_size.is_some()),
            ("max_unread", self.max_unread.is_some()),
            ("private_data", !self.private_data.is_empty()),
            ("read_depths", self.has_read_depths),
        ];
        settings.into_iter().find_map(|(name, is_set)| is_set.then_some(name))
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

/// Private data can be a secret, so only its length is shown.
impl fmt::Debug for Config {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Config")
            .field("connect_timeout", &self.connect_timeout)
            .field("close_timeout", &self.close_timeout)
            .field("io_timeout", &self.io_timeout)
            .field("keep_alive", &self.keep_alive)
            .field("busy_poll", &self.busy_poll)
            .field("protocol", &self.protocol)
            .field("receive_buffers", &self.receive_buffers)
            .field("max_message_size", &self.max_message_size)
            .field("max_unread", &self.max_unread)
            .field("queue_depth", &self.queue_depth)
            .field("max_inline", &self.max_inline)
            .field("stream", &self.stream)
            .field("domains", &self.domains)
            .field("pool", &self.pool)
            .field("shared_queues", &self.shares_queues)
            .field("private_data_len", &self.private_data.len())
            .field("params", &self.params)
            .field("port_space", &self.port_space)
            .field("local_addr", &self.local_addr)
            .field("path", &self.path)
            .field("type_of_service", &self.type_of_service)
            .field("ack_timeout", &self.ack_timeout)
            .field("reuse_address", &self.reuse_address)
            .field("only_v6", &self.only_v6)
            .field("backlog", &self.backlog)
            .field("max_pending", &self.max_pending)
            .finish()
    }
}

impl Default for Config {
    fn default() -> Self {
        Self::new()
    }
}
