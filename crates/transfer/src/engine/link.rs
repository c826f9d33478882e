//! One connection of a rail: its queue pair, and the memory that it needs for itself.

use std::ptr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ucma::cm::{Identifier, Params};
use ucma::verbs::{
    Access, Batch, Buffer, Completion, CompletionQueue, Local, QueuePair, Region, RemoteRegion, Work,
};
use ucma::{Error, ErrorKind, Result};

use crate::proto::{CREDITS, FRAME_LEN, LinkFacts, READS_IN_A_SLICE, Read, Room};
use crate::registry::{Backing, Domain, Pinned};

/// The places in the send queue for frames, and the buffers for those that are too long to be inline.
const FRAME_PLACES: u32 = 48;
const FRAME_BUFFERS: usize = 16;
/// One inline frame in so many asks for a completion, which frees the places of them all.
const SIGNAL_EVERY: u32 = 16;
/// Enough for the request of a small transfer, or else for its verdicts.
const INLINE_SIZES: [u32; 2] = [128, 48];

const ROOM: Room = Room { slices: 16, reads: 256, slice_len: 1 << 20 };
/// Each slice has a part of the staging region.
const IWARP_ROOM: Room = Room { slices: 8, reads: 128, slice_len: 64 << 10 };

/// The token of a frame that was sent is the number of places that it frees.
const RECEIVE: u64 = u64::MAX;
const SLICE: u64 = u64::MAX - 1;

/// What a completion means to the session.
#[derive(Debug)]
pub enum Arrival {
    Frame(Buffer),
    Slice,
    Nothing,
}

/// Where reads land on iWARP. A peer can write any memory that it has answered a read into, then and later. So that
/// must not be a block, which is lent as a slice.
#[derive(Debug)]
struct Staging {
    region: Region,
    /// For each slice that can be in flight, the address and length of the places that its bytes go to.
    targets: Vec<Vec<(u64, usize)>>,
    posted: usize,
    landed: usize,
}

#[derive(Debug)]
pub struct Queues {
    pub qp: QueuePair,
    pub domain: Arc<Domain>,
    room: Room,
    /// Soft-RoCE can report a read as a success, with bytes missing, when lost or reordered answers make it fail the
    /// queue pair (`COMPST_ERROR` in `rxe_completer`). Later work is then flushed, so each slice ends by reading
    /// one of its bytes again. An empty write would not do: it makes the peer refuse reads that are repeated.
    needs_witness: bool,
    buffers: Vec<Buffer>,
    batches: Vec<Batch>,
    staging: Option<Staging>,
    frames_posted: u32,
    unsignalled: u32,
}

#[derive(Debug)]
pub struct Link {
    pub queues: Queues,
    pub id: Identifier,
}

/// Soft-RoCE takes a retry count of 7 to mean without end.
pub fn params(private_data: &[u8]) -> Params<'_> {
    Params::new().retry_count(6).rnr_delay(Duration::from_micros(640)).private_data(private_data)
}

impl Queues {
    /// Ready for the handshake of `id`, with the receives posted.
    pub fn new(domain: Arc<Domain>, id: &Identifier) -> Result<Self> {
        let (pd, device) = (&domain.pd, domain.pd.device());
        // On iWARP, a very short read can take two places.
        let (mut room, places) = if domain.is_iwarp() { (IWARP_ROOM, 2) } else { (ROOM, 1) };
        let others = FRAME_PLACES + room.slices as u32;
        let most = device.limits().queue_depth.saturating_sub(others) / places;
        room.reads = room.reads.min(most as usize).max(READS_IN_A_SLICE);
        let depth = room.reads as u32 * places + others;

        let cq = CompletionQueue::with_channel(&domain.channel, depth + u32::from(CREDITS))?;
        let builder = QueuePair::builder(pd, &cq).send_depth(depth).receive_depth(CREDITS.into());
        // Devices do not publish their limit, and an unknown driver is relied on for nothing.
        let mut sizes = INLINE_SIZES.into_iter().filter(|_| device.driver().is_some());
        let qp = sizes
            .find_map(|len| builder.clone().max_inline(len).build().ok())
            .map_or_else(|| builder.build(), Ok)?;
        id.prepare(&qp)?;
        let mut buffers = Buffer::many(pd, FRAME_BUFFERS + usize::from(CREDITS), FRAME_LEN)?;
        qp.post_receives(RECEIVE, &mut buffers.split_off(FRAME_BUFFERS))?;
        cq.arm()?;

        let staging = (domain.is_iwarp() && domain.has_memory).then(|| {
            let region = Region::new(pd, room.slices * room.slice_len as usize, Access::READ_SINK)?;
            Ok::<_, Error>(Staging { region, targets: vec![Vec::new(); room.slices], posted: 0, landed: 0 })
        });
        let (staging, batches) = (staging.transpose()?, Vec::new());
        let needs_witness = !domain.is_iwarp() && device.driver().is_none_or(|driver| driver == "rxe");
        Ok(Self {
            qp,
            domain,
            room,
            needs_witness,
            buffers,
            batches,
            staging,
            frames_posted: 0,
            unsignalled: 0,
        })
    }

    pub fn facts(&self, peer_domain: u32) -> LinkFacts {
        LinkFacts { domain: self.domain.name(), peer_domain, room: self.room }
    }

    pub fn has_room_for_frame(&self) -> bool {
        self.frames_posted < FRAME_PLACES && !self.buffers.is_empty()
    }

    pub fn post_frame(&mut self, frame: &[u8]) -> Result<()> {
        (self.frames_posted, self.unsignalled) = (self.frames_posted + 1, self.unsignalled + 1);
        let work = match self.buffers.pop_if(|_| frame.len() > self.qp.max_inline()) {
            Some(mut buffer) => {
                buffer.clear();
                buffer.extend_from_slice(frame)?;
                Work::send(buffer)
            }
            None if self.unsignalled < SIGNAL_EVERY => {
                return Ok(self.qp.post(Work::send(frame).unsignalled())?);
            }
            None => Work::send(frame),
        };
        Ok(self.qp.post(work.token(std::mem::take(&mut self.unsignalled).into()))?)
    }

    /// Posts the reads as one chain, which gives one completion.
    ///
    /// # Safety
    /// Each read's local bytes must be within its one of the `memories`. They must stay valid, with no reference to
    /// them, until [`take`](Self::take) has given this slice or the queues are gone.
    pub unsafe fn post_slice(&mut self, reads: &[Read], memories: &[Arc<Pinned>]) -> Result<()> {
        let mut staging = self.staging.as_mut().map(|staging| {
            let index = staging.posted % self.room.slices;
            staging.posted += 1;
            let start = staging.region.remote().address() + index as u64 * u64::from(self.room.slice_len);
            (start, staging.region.local_key(), &mut staging.targets[index])
        });
        let mut last_key = None;
        let mut work_for = |read: &Read| -> Result<Work<'static>> {
            let memory = &memories[usize::from(read.memory)];
            let (address, key) = match (&mut staging, &memory.backing, last_key) {
                (Some((next, key, targets)), Backing::Mapped(_), _) => {
                    targets.push((read.local_address, read.len as usize));
                    (std::mem::replace(next, *next + u64::from(read.len)), *key)
                }
                (.., Some((index, key))) if index == read.memory => (read.local_address, key),
                _ => {
                    let removed = || Error::new(ErrorKind::DeviceRemoved, "read", "the device was removed");
                    let (key, _) = memory.keys(self.domain.number).ok_or_else(removed)?;
                    last_key = Some((read.memory, key));
                    (read.local_address, key)
                }
            };
            // SAFETY: the caller's promise, or else a part of the staging region, which outlives the queue pair.
            let sink = unsafe { Local::from_raw_parts(address, read.len, key) };
            Ok(Work::read(sink, RemoteRegion::new(read.remote_address, read.len.into(), read.remote_key)))
        };
        if let ([read], false) = (reads, self.needs_witness) {
            return Ok(self.qp.post(work_for(read)?.token(SLICE))?);
        }
        let capacity = if self.domain.is_iwarp() { 2 * READS_IN_A_SLICE } else { READS_IN_A_SLICE + 1 };
        let mut batch = self.batches.pop().map_or_else(|| Batch::new(&self.qp, capacity), Ok)?;
        for read in reads {
            batch.push(work_for(read)?)?;
        }
        if let (Some(&read), true) = (reads.last(), self.needs_witness) {
            batch.push(work_for(&Read { len: 1, ..read })?)?;
        }
        Ok(self.qp.post_batch(SLICE, batch)?)
    }

    /// Takes all completions that are there. Later ones raise a notification.
    pub fn poll(&self, completions: &mut Vec<Completion>) -> Result<()> {
        let cq = self.qp.send_cq();
        cq.arm()?;
        cq.poll_into(completions, cq.capacity() as usize).map(drop)
    }

    pub fn take(&mut self, mut completion: Completion) -> Result<Arrival> {
        completion.result()?;
        match completion.token() {
            RECEIVE => return Ok(completion.into_buffer().map_or(Arrival::Nothing, Arrival::Frame)),
            SLICE => {}
            places => {
                self.frames_posted -= places as u32;
                self.buffers.extend(completion.into_buffer());
                return Ok(Arrival::Nothing);
            }
        }
        if let Some(mut batch) = completion.take_batch() {
            batch.clear();
            self.batches.push(batch);
        }
        if let Some(staging) = &mut self.staging {
            let index = staging.landed % self.room.slices;
            let mut offset = index * self.room.slice_len as usize;
            staging.landed += 1;
            for (address, len) in staging.targets[index].drain(..) {
                // SAFETY: the promise to `post_slice`. `Owner::new` has exposed the memory's provenance.
                let target = unsafe {
                    std::slice::from_raw_parts_mut(ptr::with_exposed_provenance_mut(address as usize), len)
                };
                staging.region.read_at(offset, target)?;
                offset += len;
            }
        }
        Ok(Arrival::Slice)
    }

    pub fn repost(&self, buffer: Buffer) -> Result<()> {
        Ok(self.qp.post_receive(RECEIVE, buffer)?)
    }
}

impl Link {
    /// Destroys the queue pair, after which the device neither fills nor serves a read of this link. Gives the rest,
    /// which can be slow to drop.
    pub fn fence(self) -> impl Send + 'static {
        let Queues { qp, domain, buffers, staging, .. } = self.queues;
        let cq = qp.send_cq().clone();
        // Its receives come back only from a destroy that has succeeded.
        let receives = qp.into_buffers();
        // A device that is being removed refuses every call, the destroy included, and the kernel destroys its objects
        // soon after. The channel goes after the queue pairs that report to it, and then fails to be read.
        if receives.is_empty() && domain.pd.device().port(domain.port.port()).is_err() {
            let deadline = Instant::now() + Duration::from_millis(100);
            while domain.channel.next_timeout(deadline.saturating_duration_since(Instant::now())).is_ok() {}
        }
        (self.id, cq, receives, buffers, staging)
    }
}
