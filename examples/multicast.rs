//! Multicast: joins a group, and sends or receives ten datagrams.
//!
//! Run `multicast receive 192.0.2.1 239.1.2.3`, then `multicast send 192.0.2.2 239.1.2.3`, each with
//! an address of its own host. Either end can be rdma-core's `mckey`.

mod unreliable;

use std::net::IpAddr;

use ucma::cm::{EventChannel, EventKind, Membership, PortSpace};
use ucma::verbs::{AddressHandle, Buffer, Work};
use unreliable::{COUNT, Result, SIZE, TIMEOUT, complete, message, queue_pair};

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

    let qp = queue_pair(&id)?;
    if membership == Membership::SendOnly {
        let pd = qp.protection_domain();
        let path = AddressHandle::new(pd, &members.address)?;
        for (number, mut buffer) in Buffer::many(pd, COUNT, SIZE)?.into_iter().enumerate() {
            buffer.extend_from_slice(format!("message {number}").as_bytes())?;
            qp.post(Work::send_to(buffer, &path, members.qp_number, members.qkey))?;
            complete(qp.send_cq())?;
        }
    } else {
        qp.attach_multicast(&members)?;
        println!("joined {group}");
        for _ in 0..COUNT {
            let received = complete(qp.receive_cq())?;
            let message = message(&received);
            println!("received {} bytes: {}", message.len(), message.escape_ascii());
        }
        qp.detach_multicast(&members)?;
    }
    Ok(id.leave_multicast((group, 0))?)
}
