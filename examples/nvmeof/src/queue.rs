//! The connection under one NVMe queue, at either end.

use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use ucma::Address;
use ucma::cm::{EventChannel, EventKind, Identifier, Params, PortSpace, Request};
use ucma::verbs::{
    Buffer, Completion, CompletionChannel, CompletionQueue, Device, ProtectionDomain, QueuePair,
};

use crate::wire::RESPONSE_LEN;

/// The entries of a queue. A host keeps one of them empty.
pub const DEPTH: usize = 32;

/// How long a peer may take to answer.
pub const TIMEOUT: Duration = Duration::from_secs(30);

const GONE: &str = "the peer closed the connection, or is gone";

pub struct Queue {
    pub qp: QueuePair,
    notifications: CompletionChannel,
    id: Identifier,
    events: EventChannel,
}

impl Queue {
    /// Connects, with a receive of `receive_len` bytes posted for each entry.
    pub fn connect(target: Address, private_data: &[u8], receive_len: usize) -> Result<Self> {
        let events = EventChannel::open()?;
        let id = events.id_builder(PortSpace::Tcp).resolve_addr(None, target, Duration::from_secs(2))?;
        events.next()?.require(EventKind::AddressResolved)?;
        id.resolve_route(TIMEOUT)?;
        events.next()?.require(EventKind::RouteResolved)?;

        let (qp, notifications) = equip(&id, receive_len)?;
        id.connect(&qp, &Params::new().private_data(private_data))?;
        events.next_timeout(TIMEOUT)?.require(EventKind::ConnectResponse)?;
        id.establish(&qp)?;
        Ok(Self { qp, notifications, id, events })
    }

    /// Accepts likewise. The connection's events leave the listener's channel for one of its own.
    pub fn accept(mut request: Request, private_data: &[u8], receive_len: usize) -> Result<Self> {
        let events = EventChannel::open()?;
        request.migrate(&events)?;
        let (qp, notifications) = equip(request.id(), receive_len)?;
        let id = request.accept(&qp, &Params::new().private_data(private_data)).map_err(ucma::Error::from)?;
        Ok(Self { qp, notifications, id, events })
    }

    /// The next successful completion, or `None` after `timeout`.
    pub fn next(&self, timeout: Duration) -> Result<Option<Completion>> {
        let deadline = Instant::now() + timeout;
        let (mut is_armed, mut has_peer_left) = (false, false);
        loop {
            if let Some(completion) = self.qp.send_cq().poll()? {
                return match completion.result() {
                    Ok(()) => Ok(Some(completion)),
                    Err(error) if completion.is_flushed() => Err(error).context(GONE),
                    Err(error) => Err(error.into()),
                };
            }
            // Only now, so that what it answered before it left is not lost.
            if has_peer_left {
                bail!(GONE);
            }
            // A completion that came before the queue was armed raises no notification, so poll once more.
            if !is_armed {
                self.qp.send_cq().arm()?;
                is_armed = true;
                continue;
            }
            if !self.sleep(deadline)? {
                return Ok(None);
            }
            is_armed = self.notifications.try_next()?.is_none();
            if let Some(event) = self.events.try_next()? {
                has_peer_left = event.kind() == EventKind::Disconnected;
                event.error().filter(|_| !has_peer_left).map_or(Ok(()), Err)?;
            }
        }
    }

    /// Waits for a notification or an event. Gives `false` at the deadline.
    fn sleep(&self, deadline: Instant) -> Result<bool> {
        let timeout = deadline.saturating_duration_since(Instant::now());
        let mut sources =
            [self.notifications.as_fd(), self.events.as_fd()].map(|fd| PollFd::new(fd, PollFlags::POLLIN));
        match poll(&mut sources, PollTimeout::try_from(timeout).unwrap_or(PollTimeout::MAX)) {
            Err(Errno::EINTR) => Ok(true),
            ready => Ok(ready? > 0),
        }
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        // It fails if the connection is gone already.
        self.id.disconnect(&self.qp).ok();
    }
}

/// Each connection has a protection domain of its own, so that no peer can reach another's data.
fn equip(id: &Identifier, receive_len: usize) -> Result<(QueuePair, CompletionChannel)> {
    let device = Device::open(id.device()?)?;
    let pd = ProtectionDomain::new(&device)?;
    let notifications = CompletionChannel::new(&device)?;
    // For each entry: a receive, a transfer and a send.
    let cq = CompletionQueue::with_channel(&notifications, 3 * DEPTH as u32)?;
    let builder = QueuePair::builder(&pd, &cq).send_depth(2 * DEPTH as u32).receive_depth(DEPTH as u32);
    let qp = builder.max_inline(RESPONSE_LEN as u32).build()?;
    id.prepare(&qp)?;
    qp.post_receives(0, &mut Buffer::many(&pd, DEPTH, receive_len)?)?;
    Ok((qp, notifications))
}
