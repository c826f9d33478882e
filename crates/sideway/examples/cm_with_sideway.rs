//! `ucma::cm` connects two of sideway's queue pairs, and one sends the other a message.
//!
//! Give it the IP address of a local RDMA device: `cm_with_sideway 192.0.2.1`.

use std::error::Error;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{env, thread};

use ucma::cm::{EventChannel, EventKind, Identifier, Params, PortSpace};
use ucma_sideway::bridge::{device_context, drive};
use ucma_sideway::ibverbs::AccessFlags;
use ucma_sideway::ibverbs::completion::{
    BasicCompletionQueue, PollCompletionQueueError, WorkCompletionStatus,
};
use ucma_sideway::ibverbs::device_context::DeviceContext;
use ucma_sideway::ibverbs::memory_region::MemoryRegion;
use ucma_sideway::ibverbs::queue_pair::{
    BasicQueuePair, PostSendGuard, QueuePair, SetScatterGatherEntry, WorkRequestFlags,
};

type Result<T = ()> = std::result::Result<T, Box<dyn Error>>;

const TIMEOUT: Duration = Duration::from_secs(30);
const MESSAGE: &[u8] = b"hello from a sideway queue pair";

fn main() -> Result {
    let ip: IpAddr = env::args().nth(1).ok_or("usage: cm_with_sideway LOCAL_IP")?.parse()?;
    let (client_events, server_events) = (EventChannel::open()?, EventChannel::open()?);
    let listener = server_events.create_id(PortSpace::Tcp)?;
    listener.bind((ip, 0))?;
    listener.listen(1)?;

    let client = client_events.create_id(PortSpace::Tcp)?;
    client.resolve_addr(None, listener.local_addr()?, TIMEOUT)?;
    client_events.next()?.require(EventKind::AddressResolved)?;
    client.resolve_route(TIMEOUT)?;
    client_events.next()?.require(EventKind::RouteResolved)?;
    let mut sender = Verbs::new(&client, MESSAGE.to_vec())?;
    client.connect(drive(&mut sender.qp, &sender.device), &Params::new())?;

    // The receive is posted before the client is accepted, so the first message finds it.
    let request = server_events.next_timeout(TIMEOUT)?.into_request().ok_or("expected a request")?;
    let mut receiver = Verbs::new(request.id(), vec![0; MESSAGE.len()])?;
    request.id().prepare(drive(&mut receiver.qp, &receiver.device))?;
    receiver.post_receive()?;
    let server = request.accept(drive(&mut receiver.qp, &receiver.device), &Params::new())?;

    client_events.next_timeout(TIMEOUT)?.require(EventKind::ConnectResponse)?;
    client.establish(drive(&mut sender.qp, &sender.device))?;
    server_events.next_timeout(TIMEOUT)?.require(EventKind::Established)?;

    sender.post_send()?;
    sender.wait()?;
    receiver.wait()?;
    println!("{} sent: {}", server.peer_addr()?, receiver.buffer.escape_ascii());
    Ok(client.disconnect(drive(&mut sender.qp, &sender.device))?)
}

/// Plain sideway, except for where the device comes from. The buffer is dropped last.
struct Verbs {
    qp: BasicQueuePair,
    cq: Arc<BasicCompletionQueue>,
    region: Arc<MemoryRegion>,
    device: Arc<DeviceContext>,
    buffer: Vec<u8>,
}

impl Verbs {
    fn new(id: &Identifier, mut buffer: Vec<u8>) -> Result<Self> {
        let device = device_context(id.device()?)?;
        let (pd, cq) = (device.alloc_pd()?, device.create_cq_builder().setup_cqe(4).build()?);
        let mut builder = pd.create_qp_builder();
        let qp =
            builder.setup_send_cq(cq.clone()).setup_recv_cq(cq.clone()).setup_max_inline_data(0).build()?;
        let start = buffer.as_mut_ptr().expose_provenance();
        // SAFETY: the buffer is never reallocated, and outlives the region.
        let region = unsafe { pd.reg_mr(start, buffer.len(), AccessFlags::LocalWrite) }?;
        Ok(Self { qp, cq, region, device, buffer })
    }

    fn post_receive(&mut self) -> Result {
        let mut guard = self.qp.start_post_recv();
        whole_region(guard.construct_wr(0), &self.region);
        Ok(guard.post()?)
    }

    fn post_send(&mut self) -> Result {
        let mut guard = self.qp.start_post_send();
        whole_region(guard.construct_wr(0, WorkRequestFlags::Signaled).setup_send(), &self.region);
        Ok(guard.post()?)
    }

    fn wait(&self) -> Result {
        let start = Instant::now();
        while start.elapsed() < TIMEOUT {
            match self.cq.start_poll().map(|mut batch| batch.next().map(|done| done.status().into())) {
                Ok(Some(WorkCompletionStatus::Success)) => return Ok(()),
                Ok(Some(failure)) => return Err(format!("the work failed: {failure:?}").into()),
                Ok(None) | Err(PollCompletionQueueError::CompletionQueueEmpty) => thread::yield_now(),
                Err(error) => return Err(error.into()),
            }
        }
        Err("the work did not complete".into())
    }
}

fn whole_region(work: impl SetScatterGatherEntry, region: &MemoryRegion) {
    // SAFETY: the region outlives the queue pair, and its buffer is left alone until the completion.
    unsafe { work.setup_sge(region.lkey(), region.get_ptr() as u64, region.region_len() as u32) }
}
