//! The data path that the examples `datagram` and `multicast` share.

use std::time::Duration;

use ucma::cm::Identifier;
use ucma::verbs::{
    Buffer, Completion, CompletionChannel, CompletionQueue, Device, GRH_LEN, ProtectionDomain, QueuePair,
};

pub type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

pub const COUNT: usize = 10;
pub const SIZE: usize = 100;
pub const TIMEOUT: Duration = Duration::from_secs(30);

/// A datagram that finds no receive is lost, so all are posted first.
pub fn queue_pair(id: &Identifier) -> Result<QueuePair> {
    let device = Device::open(id.device()?)?;
    let pd = ProtectionDomain::new(&device)?;
    let new_cq = || CompletionQueue::with_channel(&CompletionChannel::new(&device)?, 16);
    let qp = QueuePair::builder(&pd, &new_cq()?).receive_cq(&new_cq()?).datagram().build()?;
    id.prepare(&qp)?;
    for buffer in Buffer::many(&pd, COUNT, GRH_LEN + SIZE)? {
        qp.post_receive(0, buffer)?;
    }
    Ok(qp)
}

/// Sleeps until the queue has a completion, which must be a success.
pub fn complete(cq: &CompletionQueue) -> Result<Completion> {
    let notifications = cq.channel().ok_or("the queue has no channel")?;
    loop {
        cq.arm()?;
        if let Some(completion) = cq.poll()? {
            completion.result()?;
            return Ok(completion);
        }
        notifications.next_timeout(TIMEOUT)?;
    }
}

/// A datagram's bytes follow the room for its routing header.
pub fn message(received: &Completion) -> &[u8] {
    received.buffer().and_then(|buffer| buffer.get(GRH_LEN..)).unwrap_or_default()
}
