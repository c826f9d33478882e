//! Unreliable datagrams: a client looks up a service, sends ten messages and gets ten back.
//!
//! Run `datagram serve 192.0.2.1:7174`, then `datagram ask 192.0.2.1:7174`. On that port, either end
//! can be rdma-core's `udaddy`.

mod unreliable;

use ucma::Address;
use ucma::cm::{EventChannel, EventKind, Params, PortSpace};
use ucma::verbs::{AddressHandle, Buffer, Completion, QueuePair, Work};
use unreliable::{COUNT, Result, SIZE, TIMEOUT, complete, message, queue_pair};

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    match &arguments[..] {
        [role, address] if role == "serve" => serve(address.parse()?),
        [role, address] if role == "ask" => ask(address.parse()?),
        _ => Err("usage: datagram serve|ask ADDRESS:PORT".into()),
    }
}

fn serve(address: Address) -> Result<()> {
    let channel = EventChannel::open()?;
    let listener = channel.create_id(PortSpace::Udp)?;
    listener.bind(address)?;
    listener.listen(16)?;
    println!("listening on {}", listener.local_addr()?);

    let request = channel.next()?.into_request().ok_or("the listener failed")?;
    let qp = queue_pair(request.id())?;
    let id = request.accept(&qp, &Params::new())?;

    // A lookup tells the server nothing of the client's queue pair. Its datagrams do.
    let last = receive(&qp)?;
    let path = AddressHandle::for_reply(qp.protection_domain(), id.device()?.port(), &last)?;
    send(&qp, &path, last.source_qp_number(), qp.query()?.qkey, "answer")
}

fn ask(server: Address) -> Result<()> {
    let channel = EventChannel::open()?;
    let id = channel.id_builder(PortSpace::Udp).resolve_addr(None, server, TIMEOUT)?;
    channel.next()?.require(EventKind::AddressResolved)?;
    id.resolve_route(TIMEOUT)?;
    channel.next()?.require(EventKind::RouteResolved)?;

    let qp = queue_pair(&id)?;
    id.connect(&qp, &Params::new())?;
    let found = channel.next_timeout(TIMEOUT)?.require(EventKind::Established)?;
    let service = found.destination().ok_or("the lookup gave no destination")?;

    let path = AddressHandle::new(qp.protection_domain(), &service.address)?;
    send(&qp, &path, service.qp_number, service.qkey, "question")?;
    receive(&qp).map(drop)
}

fn send(qp: &QueuePair, path: &AddressHandle, qp_number: u32, qkey: u32, text: &str) -> Result<()> {
    for mut buffer in Buffer::many(qp.protection_domain(), COUNT, SIZE)? {
        buffer.extend_from_slice(text.as_bytes())?;
        // `udaddy` takes the number to reply to from the immediate data.
        qp.post(Work::send_to(buffer, path, qp_number, qkey).immediate(qp.number()))?;
        complete(qp.send_cq())?;
    }
    Ok(())
}

/// Takes all the datagrams, and gives the last.
fn receive(qp: &QueuePair) -> Result<Completion> {
    let mut last = complete(qp.receive_cq())?;
    for _ in 1..COUNT {
        last = complete(qp.receive_cq())?;
    }
    let message = message(&last);
    println!("received {COUNT} datagrams, the last of {} bytes: {}", message.len(), message.escape_ascii());
    Ok(last)
}
