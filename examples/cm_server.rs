//! A server on the connection manager itself: one event loop, any number of clients, any transport.
//!
//! Each client names a region of its memory in its request. The server reads it, turns it to upper
//! case and writes it back. Run `cm_server 192.0.2.1:7471`, then `cm_client`.

use std::collections::HashMap;
use std::error::Error;
use std::time::Duration;

use ucma::Address;
use ucma::cm::{EventChannel, EventKind, Identifier, Params, PortSpace, Request};
use ucma::verbs::{
    Access, CompletionChannel, CompletionQueue, Device, ProtectionDomain, QueuePair, Region, RemoteRegion,
    Work,
};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const LONGEST_TEXT: u64 = 4096;
const TIMEOUT: Duration = Duration::from_secs(30);

struct Client {
    qp: QueuePair,
    notifications: CompletionChannel,
    text: RemoteRegion,
    id: Identifier,
}

fn main() -> Result<()> {
    let address: Address = std::env::args().nth(1).ok_or("usage: cm_server ADDRESS:PORT")?.parse()?;
    let channel = EventChannel::open()?;
    let listener = channel.create_id(PortSpace::Tcp)?;
    listener.bind(address)?;
    listener.listen(1024)?;
    println!("listening on {}", listener.local_addr()?);

    let mut clients = HashMap::new();
    loop {
        let event = channel.next()?;
        let key = event.key();
        let outcome = match (event.kind(), event.error()) {
            (_, Some(error)) if key == listener.key() => return Err(error.into()),
            (_, Some(error)) => Err(error.into()),
            (EventKind::Established, _) => clients.get(&key).map_or(Ok(()), serve),
            (EventKind::Disconnected, _) => {
                // The event is still held, and the id can be dropped all the same.
                clients.remove(&key);
                println!("client {key} left");
                Ok(())
            }
            _ => event.into_request().map_or(Ok(()), |request| {
                let client = accept(request)?;
                clients.insert(client.id.key(), client);
                Ok(())
            }),
        };
        if let Err(error) = outcome {
            eprintln!("{error}");
            clients.remove(&key);
        }
    }
}

/// Any early return drops the request, which rejects the client.
fn accept(request: Request) -> Result<Client> {
    let text = RemoteRegion::from_bytes(request.private_data())?;
    if text.len() > LONGEST_TEXT {
        request.reject(b"the text is too long")?;
        return Err(format!("turned down a text of {} bytes", text.len()).into());
    }
    let device = Device::open(request.id().device()?)?;
    let notifications = CompletionChannel::new(&device)?;
    let cq = CompletionQueue::with_channel(&notifications, 32)?;
    let qp = QueuePair::builder(&ProtectionDomain::new(&device)?, &cq).build()?;
    request.id().prepare(&qp)?;
    qp.post_receive(0, ())?;

    let id = request.accept(&qp, &Params::new())?;
    println!("client {} is {}", id.key(), id.peer_addr()?);
    Ok(Client { qp, notifications, text, id })
}

/// This waits inside the event loop, for brevity. A real server would poll the descriptors of the
/// event channel and of the completion channels together.
fn serve(client: &Client) -> Result<()> {
    // On iWARP the client has to speak first.
    client.complete()?;

    let mut text = vec![0; client.text.len() as usize];
    let copy = Region::new(client.qp.protection_domain(), text.len(), Access::READ_SINK)?;
    client.qp.post(Work::read(copy.slice(..)?, client.text))?;
    client.complete()?;

    copy.read_at(0, &mut text)?;
    copy.write_at(0, &text.to_ascii_uppercase())?;
    client.qp.post(Work::write(copy.slice(..)?, client.text).unsignalled())?;
    client.qp.post(Work::send(()).unsignalled())?;
    Ok(())
}

impl Client {
    fn complete(&self) -> Result<()> {
        loop {
            self.qp.send_cq().arm()?;
            if let Some(completion) = self.qp.send_cq().poll()? {
                return Ok(completion.result()?);
            }
            self.notifications.next_timeout(TIMEOUT)?;
        }
    }
}
