//! Multicast: joins a group, and sends or receives ten datagrams.
//!
//! Run `multicast receive 192.0.2.1 239.1.2.3`, then `multicast send 192.0.2.2 239.1.2.3`, each with
//! an address of its own host. Either end can be rdma-core's `mckey`.

use std::error::Error;
use std::net::IpAddr;
use std::time::Duration;

use ucma::cm::{EventChannel, EventKind, Membership, PortSpace};
use ucma::verbs::{
    AddressHandle, Buffer, Completion, CompletionChannel, CompletionQueue, Device, GRH_LEN, ProtectionDomain,
    QueuePair, Work,
};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const COUNT: usize = 10;
const SIZE: usize = 100;
const TIMEOUT: Duration = Duration::from_secs(30);

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let (membership, local, group) = match &arguments[..] {
        [role, local, group] if role == "send" => (Membership::SendOnly, local, group),
        [role, local, group] if role == "receive" => (Membership::Full, local, group),
        _ => return Err("usage: multicast send|receive LOCAL_IP GROUP_IP".into()),
    };
    let parse = |text: &str| text.parse::<IpAddr>().map_err(|_| format!("{text:?} is not an IP address"));
    let (local, group) = (parse(local)?, parse(group)?);

    let channel = EventChannel::open()?;
    let id = channel.create_id(PortSpace::Udp)?;
    id.bind((local, 0))?;
    id.join_multicast((group, 0), membership)?;
    let joined = channel.next_timeout(TIMEOUT)?.require(EventKind::MulticastJoined)?;
    let members = joined.destination().ok_or("the join gave no destination")?;

    let device = Device::open(id.device()?)?;
    let pd = ProtectionDomain::new(&device)?;
    let notifications = CompletionChannel::new(&device)?;
    let cq = CompletionQueue::with_channel(&notifications, 32)?;
    let qp = QueuePair::builder(&pd, &cq).datagram().build()?;
    id.prepare(&qp)?;

    let buffers = Buffer::many(&pd, COUNT, GRH_LEN + SIZE)?;
    if membership == Membership::SendOnly {
        let path = AddressHandle::new(&pd, &members.address)?;
        for (number, mut buffer) in buffers.into_iter().enumerate() {
            buffer.extend_from_slice(format!("message {number}").as_bytes())?;
            qp.post(Work::send_to(buffer, &path, members.qp_number, members.qkey))?;
            complete(&cq, &notifications)?;
        }
    } else {
        buffers.into_iter().try_for_each(|buffer| qp.post_receive(0, buffer))?;
        qp.attach_multicast(&members)?;
        println!("joined {group}");
        for _ in 0..COUNT {
            let received = complete(&cq, &notifications)?;
            let message = received.buffer().and_then(|buffer| buffer.get(GRH_LEN..)).unwrap_or_default();
            println!("received {} bytes: {}", message.len(), message.escape_ascii());
        }
        qp.detach_multicast(&members)?;
    }
    Ok(id.leave_multicast((group, 0))?)
}

fn complete(cq: &CompletionQueue, notifications: &CompletionChannel) -> Result<Completion> {
    loop {
        cq.arm()?;
        if let Some(completion) = cq.poll()? {
            completion.result()?;
            return Ok(completion);
        }
        notifications.wait(TIMEOUT)?.ok_or("nothing came")?;
    }
}
