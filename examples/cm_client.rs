//! A client on the connection manager itself, step by step. It lets `cm_server` read and write its
//! memory: `cm_client 192.0.2.1:7471 hello`.

use std::error::Error;
use std::time::{Duration, Instant};

use ucma::Address;
use ucma::ErrorKind;
use ucma::cm::{EventChannel, EventKind, Params, PortSpace};
use ucma::verbs::{
    Access, CompletionChannel, CompletionQueue, Device, ProtectionDomain, QueuePair, Region, RemoteRegion,
    Work,
};

const TIMEOUT: Duration = Duration::from_secs(30);

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [server, text] = &arguments[..] else { return Err("usage: cm_client ADDRESS:PORT TEXT".into()) };

    let channel = EventChannel::open()?;
    let id = channel.id_builder(PortSpace::Tcp).resolve_addr(None, server.parse::<Address>()?, TIMEOUT)?;
    channel.next()?.require(EventKind::AddressResolved)?;
    id.resolve_route(TIMEOUT)?;
    channel.next()?.require(EventKind::RouteResolved)?;

    // Resolving chose the device.
    let device = Device::open(id.device()?)?;
    let pd = ProtectionDomain::new(&device)?;
    let notifications = CompletionChannel::new(&device)?;
    let cq = CompletionQueue::with_channel(&notifications, 64)?;
    let qp = QueuePair::builder(&pd, &cq).send_depth(32).build()?;
    let region = Region::new(&pd, text.len(), Access::REMOTE_READ | Access::REMOTE_WRITE)?;
    region.write_at(0, text.as_bytes())?;

    // Posted before connecting, so that the server's message cannot come too early.
    id.prepare(&qp)?;
    qp.post_receive(0, ())?;
    cq.arm()?;
    id.connect(&qp, &Params::new().private_data(&region.remote().to_bytes()))?;
    channel.next_timeout(TIMEOUT)?.require(EventKind::ConnectResponse)?;
    id.establish(&qp)?;

    // Empty messages say "begin" and "done".
    qp.post(Work::send(()).unsignalled())?;
    let start = Instant::now();
    while let Err(error) = notifications.next_timeout(Duration::from_secs(1)) {
        if error.kind() != ErrorKind::TimedOut || start.elapsed() > TIMEOUT {
            return Err(error.into());
        }
        // Soft-iWARP overlooks a message that arrives during the server's accept, until more follows.
        qp.post(Work::write((), RemoteRegion::new(0, 0, 0)).unsignalled())?;
    }
    cq.poll()?.ok_or("a notification came without a completion")?.result()?;

    let mut answer = vec![0; text.len()];
    region.read_at(0, &mut answer)?;
    println!("{}", answer.escape_ascii());
    Ok(id.disconnect(&qp)?)
}
