//! A client and a server that use only sideway 0.4.3's API: `peer server|client ADDRESS`.
//!
//! The client asks for the server's memory, writes a pattern into it, reads that back, and says that it
//! is done. Each end checks every byte.

use std::error::Error;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;
use std::{env, thread};

use sideway::ibverbs::AccessFlags;
use sideway::ibverbs::completion::{BasicCompletionQueue, PollCompletionQueueError, WorkCompletionStatus};
use sideway::ibverbs::device::DeviceInfo;
use sideway::ibverbs::memory_region::MemoryRegion;
use sideway::ibverbs::queue_pair::{
    BasicQueuePair, PostSendGuard, QueuePair, QueuePairState, SetScatterGatherEntry, WorkRequestFlags,
};
use sideway::rdmacm::communication_manager::{
    ConnectionParameter, Event, EventChannel, EventType, Identifier, PortSpace,
};

pub type Result<T = ()> = std::result::Result<T, Box<dyn Error>>;

const TIMEOUT: Duration = Duration::from_secs(30);
const PATTERN: usize = 20_000;
const MESSAGE: usize = 12;

/// Offsets in each end's memory.
const INBOX: usize = 0;
const OUTBOX: usize = INBOX + MESSAGE;
const DATA: usize = OUTBOX + MESSAGE;
const COPY: usize = DATA + PATTERN;
const SIZE: usize = COPY + PATTERN;

pub fn main() -> Result {
    let arguments: Vec<_> = env::args().skip(1).collect();
    match arguments.as_slice() {
        [role, address] if role == "server" => server(address.parse()?)?,
        [role, address] if role == "client" => client(address.parse()?)?,
        _ => return Err("usage: peer server|client ADDRESS".into()),
    }
    println!("checked {PATTERN} bytes");
    Ok(())
}

fn server(address: SocketAddr) -> Result {
    let channel = EventChannel::new()?;
    let listener = channel.create_id(PortSpace::Tcp)?;
    listener.bind_addr(address)?;
    listener.listen(1)?;
    println!("listening");

    let id = expect(&channel, EventType::ConnectRequest)?.cm_id().ok_or("a request without an id")?;
    let mut end = End::new(&id)?;
    end.make_ready(&id)?;
    id.accept(end.parameter())?;
    expect(&channel, EventType::Established)?.ack()?;

    end.complete(1)?;
    check("the greeting", &end.memory[INBOX..OUTBOX], b"where is it?")?;
    end.receive()?;
    end.send(&[&end.address(DATA).to_be_bytes()[..], &end.region.rkey().to_be_bytes()].concat())?;
    end.complete(2)?;
    check("the farewell", &end.memory[INBOX..OUTBOX], b"it is there.")?;
    check("what was written", &end.memory[DATA..COPY], &pattern())?;

    expect(&channel, EventType::Disconnected)?.ack()?;
    Ok(id.disconnect()?)
}

fn client(address: SocketAddr) -> Result {
    let channel = EventChannel::new()?;
    let id = channel.create_id(PortSpace::Tcp)?;
    id.resolve_addr(None, address, TIMEOUT)?;
    expect(&channel, EventType::AddressResolved)?.ack()?;
    id.resolve_route(TIMEOUT)?;
    expect(&channel, EventType::RouteResolved)?.ack()?;

    let mut end = End::new(&id)?;
    id.connect(end.parameter())?;
    let answer = channel.get_cm_event()?.event_type();
    println!("answer: {answer:?}");
    match answer {
        EventType::ConnectResponse => {
            end.make_ready(&id)?;
            id.establish()?;
        }
        EventType::Established => {}
        _ => return Err("not connected".into()),
    }

    end.send(b"where is it?")?;
    end.complete(2)?;
    let (remote, key) = end.memory[INBOX..OUTBOX].split_at(8);
    let (remote, key) = (u64::from_be_bytes(remote.try_into()?), u32::from_be_bytes(key.try_into()?));
    end.memory[DATA..COPY].copy_from_slice(&pattern());
    end.post(Work::Write { remote, key }, DATA, PATTERN)?;
    end.post(Work::Read { remote, key }, COPY, PATTERN)?;
    end.complete(2)?;
    check("what was read back", &end.memory[COPY..], &pattern())?;
    end.send(b"it is there.")?;
    end.complete(1)?;

    id.disconnect()?;
    Ok(expect(&channel, EventType::Disconnected)?.ack()?)
}

fn expect(channel: &Arc<EventChannel>, expected: EventType) -> Result<Event> {
    let event = channel.get_cm_event()?;
    if event.event_type() != expected {
        return Err(format!("{:?} ({}) instead of {expected:?}", event.event_type(), event.status()).into());
    }
    Ok(event)
}

fn pattern() -> Vec<u8> {
    (0..PATTERN).map(|index| (index % 251) as u8).collect()
}

fn check(what: &str, found: &[u8], expected: &[u8]) -> Result {
    if found == expected { Ok(()) } else { Err(format!("{what} is wrong").into()) }
}

enum Work {
    Send,
    Write { remote: u64, key: u32 },
    Read { remote: u64, key: u32 },
}

/// The fields are dropped in this order, so the memory outlives all that uses it.
struct End {
    qp: BasicQueuePair,
    cq: Arc<BasicCompletionQueue>,
    region: Arc<MemoryRegion>,
    memory: Vec<u8>,
    unclaimed_completions: usize,
}

impl End {
    /// A queue pair in INIT, with one receive posted.
    fn new(id: &Identifier) -> Result<Self> {
        let device = id.get_device_context().ok_or("the id has no device")?;
        println!("device: {} port {}", device.name(), id.port());
        let (pd, cq) = (device.alloc_pd()?, device.create_cq_builder().setup_cqe(16).build()?);
        let mut memory = vec![0; SIZE];
        let access = AccessFlags::LocalWrite | AccessFlags::RemoteWrite | AccessFlags::RemoteRead;
        // SAFETY: the memory is never reallocated, and outlives the region.
        let region = unsafe { pd.reg_mr(memory.as_mut_ptr().expose_provenance(), SIZE, access) }?;
        let mut qp = pd
            .create_qp_builder()
            .setup_send_cq(cq.clone())
            .setup_recv_cq(cq.clone())
            .setup_max_inline_data(0)
            .build()?;
        qp.modify(&id.get_qp_attr(QueuePairState::Init)?)?;
        let mut end = Self { qp, cq, region, memory, unclaimed_completions: 0 };
        end.receive()?;
        Ok(end)
    }

    fn make_ready(&mut self, id: &Identifier) -> Result {
        for state in [QueuePairState::Init, QueuePairState::ReadyToReceive, QueuePairState::ReadyToSend] {
            self.qp.modify(&id.get_qp_attr(state)?)?;
        }
        Ok(())
    }

    fn parameter(&self) -> ConnectionParameter {
        let mut parameter = ConnectionParameter::default();
        parameter.setup_qp_number(self.qp.qp_number());
        parameter
    }

    fn address(&self, offset: usize) -> u64 {
        (self.region.get_ptr() + offset) as u64
    }

    fn receive(&mut self) -> Result {
        let (lkey, address) = (self.region.lkey(), self.address(INBOX));
        let mut guard = self.qp.start_post_recv();
        // SAFETY: the range lies in the region, and is read only after the completion.
        unsafe { guard.construct_wr(0).setup_sge(lkey, address, MESSAGE as u32) };
        Ok(guard.post()?)
    }

    fn send(&mut self, message: &[u8]) -> Result {
        self.memory[OUTBOX..DATA].copy_from_slice(message);
        self.post(Work::Send, OUTBOX, MESSAGE)
    }

    fn post(&mut self, work: Work, offset: usize, length: usize) -> Result {
        let (lkey, address) = (self.region.lkey(), self.address(offset));
        let mut guard = self.qp.start_post_send();
        let request = guard.construct_wr(0, WorkRequestFlags::Signaled);
        let buffer = match work {
            Work::Send => request.setup_send(),
            Work::Write { remote, key } => request.setup_write(key, remote),
            Work::Read { remote, key } => request.setup_read(key, remote),
        };
        // SAFETY: the range lies in the region, and is left alone until the completion.
        unsafe { buffer.setup_sge(lkey, address, length as u32) };
        Ok(guard.post()?)
    }

    /// Waits for `count` successful completions.
    fn complete(&mut self, count: usize) -> Result {
        while self.unclaimed_completions < count {
            match self.cq.start_poll() {
                Ok(completions) => {
                    for completion in completions {
                        match WorkCompletionStatus::from(completion.status()) {
                            WorkCompletionStatus::Success => self.unclaimed_completions += 1,
                            failure => return Err(format!("work failed: {failure:?}").into()),
                        }
                    }
                }
                Err(PollCompletionQueueError::CompletionQueueEmpty) => {
                    thread::sleep(Duration::from_millis(2))
                }
                Err(error) => return Err(error.into()),
            }
        }
        self.unclaimed_completions -= count;
        Ok(())
    }
}
