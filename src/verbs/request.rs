//! Checking work, and putting it as the device reads it. Providers check little, and some crash on bad work.
//!
//! The common path is inlined into its caller, where the kind of work is known and most checks fold away.

use std::ffi::c_int;

use super::held::{Extra, fill};
use super::ledger::Lease;
use super::local::{Extent, List, Memory};
use super::ops::Ops;
use super::sys::{self, Zeroed};
use super::work::Action;
use super::{Buffer, Opcode, ProtectionDomain, RemoteRegion, Work, diagnosis};
use crate::cm::Transport;
use crate::{Error, ErrorKind, Result};

const ATOMIC_LEN: usize = size_of::<u64>();

/// Before Linux commit aac27aa8c5cf, Soft-iWARP garbles what it sends from one range of at most this many bytes
/// that crosses a page boundary (`siw_try_1seg`).
const LONGEST_GARBLED: usize = 32;
const SMALLEST_PAGE: u64 = 4096;
const SMALLEST_MTU: usize = 256;
const CACHE_LINE: u64 = 64;

/// What a queue pair, or a shared receive queue, can take.
#[derive(Clone, Copy, Debug)]
pub struct Rules {
    /// The id of its protection domain.
    pub domain: usize,
    pub ops: Ops,
    pub max_inline: u32,
    pub send_ranges: u32,
    pub receive_ranges: u32,
    pub read_ranges: u32,
    pub longest_message: u32,
    pub has_atomics: bool,
    pub is_datagram: bool,
    pub is_iwarp: bool,
    pub needs_empty_element: bool,
    pub garbles_short_sends: bool,
    pub feigns_long_reads: bool,
    /// Sends and writes from this length on are signalled, wanted or not, so that a completion frees their memory.
    pub always_signalled: usize,
}

/// One piece of work for a send queue. Once filled it points into itself, and must not move.
pub struct Request {
    pub raw: sys::ibv_send_wr,
    pub elements: [sys::ibv_sge; 2],
}

/// What comes with a filled request.
pub(super) struct Prepared {
    /// The bytes that it moves.
    pub len: u32,
    /// The rest of a read that had to be split. It is next in the chain, and is to get the same id.
    pub second_half: Option<Box<Request>>,
}

/// The local side of a request.
pub(super) struct Place {
    pub elements: *mut sys::ibv_sge,
    pub count: c_int,
    /// It is one range, and short enough to be garbled.
    pub is_short: bool,
}

// SAFETY: it holds only integers and raw pointers.
unsafe impl Zeroed for Request {}

impl Request {
    /// Two elements take another path through the driver than the one that garbles.
    #[cold]
    fn split_source(&mut self) {
        if let Some(head) = bytes_before_boundary(self.elements[0].addr, self.elements[0].length) {
            self.elements = split(self.elements[0], head);
            self.raw.num_sge = 2;
        }
    }

    /// Leaves the last `tail` of the `len` bytes of a read, or all of its last element, to a second read, and gives that.
    #[cold]
    fn split_read(&mut self, address: u64, len: usize, tail: u32) -> Box<Self> {
        // SAFETY: a read of some bytes has elements, which are this request's or its list's.
        let last = unsafe { &mut *self.raw.sg_list.add(self.raw.num_sge as usize - 1) };
        let rest;
        [*last, rest] = split(*last, last.length.saturating_sub(tail));
        self.raw.num_sge -= c_int::from(last.length == 0);
        let mut half = Box::new(Self { raw: self.raw, elements: [rest; 2] });
        (half.raw.sg_list, half.raw.num_sge) = (half.elements.as_mut_ptr(), 1);
        half.raw.wr.rdma.remote_addr = address.wrapping_add(len as u64 - u64::from(rest.length));
        self.raw.next = &raw mut half.raw;
        half
    }
}

/// How many of `len` bytes at `address` come before a page boundary, if they cross one.
fn bytes_before_boundary(address: u64, len: u32) -> Option<u32> {
    let head = (SMALLEST_PAGE - address % SMALLEST_PAGE) as u32;
    (head < len).then_some(head)
}

fn split(whole: sys::ibv_sge, head: u32) -> [sys::ibv_sge; 2] {
    let tail =
        sys::ibv_sge { addr: whole.addr.wrapping_add(head.into()), length: whole.length - head, ..whole };
    [sys::ibv_sge { length: head, ..whole }, tail]
}

impl Rules {
    /// For one range at a time, and no inline data.
    pub fn new(pd: &ProtectionDomain) -> Self {
        let device = pd.device();
        Self {
            domain: pd.id(),
            ops: device.ops(),
            max_inline: 0,
            send_ranges: 1,
            receive_ranges: 1,
            read_ranges: device.limits().read_ranges,
            longest_message: device.longest_message(),
            has_atomics: device.limits().atomics,
            is_datagram: false,
            is_iwarp: device.transport() == Transport::Iwarp,
            needs_empty_element: device.capabilities().needs_empty_element,
            garbles_short_sends: device.capabilities().garbles_short_send_across_pages,
            feigns_long_reads: device.capabilities().feigns_long_reads,
            always_signalled: match device.capabilities().lends_unsignalled_pages {
                true => SMALLEST_PAGE as usize,
                false => usize::MAX,
            },
        }
    }

    /// The room left in a queue. A forked child has none, and must not touch the lock.
    #[inline]
    pub fn space(&self, queue: Lease) -> usize {
        if self.ops.is_inherited() { 0 } else { queue.page().space() }
    }

    /// The flag for work of `len` bytes whose completion is not wanted.
    #[inline]
    pub fn forced_signal(&self, len: u32) -> u32 {
        if len as usize >= self.always_signalled { sys::IBV_SEND_SIGNALED } else { 0 }
    }

    #[inline]
    fn needs_check(&self, work: &Work<'_>, len: usize) -> bool {
        work.is_checked && self.feigns_long_reads && len > SMALLEST_MTU
    }

    /// The most places that `work` takes in the queue.
    #[inline]
    pub fn places(&self, work: &Work<'_>) -> usize {
        let may_split = |len| (self.is_iwarp && len <= LONGEST_GARBLED) || self.needs_check(work, len);
        1 + usize::from(matches!(work.action, Action::Read(source) if may_split(source.len() as usize)))
    }

    /// Fills `request` with `work` for the send queue `queue`, but for its id and its successor.
    #[inline(always)]
    pub(super) fn prepare(
        &self,
        work: &mut Work<'_>,
        queue: Lease,
        request: &mut Request,
    ) -> Result<Prepared> {
        let opcode = work.action.opcode();
        let len = self.describe(work, &mut request.raw)?;
        let place =
            self.locate(opcode, &mut work.local, len, queue, &mut request.elements[0], &mut work.extra)?;
        (request.raw.sg_list, request.raw.num_sge) = (place.elements, place.count);
        let mut second_half = None;

        let (is_short, needs_check) = (place.is_short, self.needs_check(work, len));
        let is_inline = matches!(work.local, Memory::Inline(_));
        match (work.action, &mut work.local) {
            // The peer's driver sends the answer, and may be Soft-iWARP whatever this device is.
            (Action::Read(source), _) if is_short && self.is_iwarp => {
                second_half = bytes_before_boundary(source.address(), len as u32)
                    .map(|head| request.split_read(source.address(), len, len as u32 - head));
            }
            // The second is of one packet, and fails unless the first has really succeeded. No word is torn.
            (Action::Read(source), _) if needs_check => {
                let tail = source.address().wrapping_add(len as u64 - 1) % CACHE_LINE + 1;
                second_half = Some(request.split_read(source.address(), len, tail as u32));
            }
            (Action::Send | Action::Write(_), _) if is_short && self.garbles_short_sends && !is_inline => {
                request.split_source()
            }
            (Action::SendTo { path, .. }, Memory::List(list)) => list.path = Some(path.share()),
            (Action::SendTo { path, .. }, _) => fill(&mut work.extra, Some(Extra::Path(path.share()))),
            _ => {}
        }
        Ok(Prepared { len: len as u32, second_half })
    }

    /// Checks the first `len` bytes of `memory`, and says where they are. If they are one range, `single` is used.
    /// If they are to be filled in a region, the empty `claim` is set.
    #[inline(always)]
    pub(super) fn locate(
        &self,
        opcode: Opcode,
        memory: &mut Memory<'_>,
        len: usize,
        queue: Lease,
        single: &mut sys::ibv_sge,
        claim: &mut Option<Extra>,
    ) -> Result<Place> {
        let extent = memory.extent(opcode.fills());
        self.check_memory(opcode, memory, &extent, len)?;
        *single = sys::ibv_sge { addr: extent.address, length: len as u32, lkey: extent.key };
        match memory {
            Memory::Region(region, range) if opcode.fills() && len > 0 => {
                let filled = range.start..range.start + len;
                fill(
                    claim,
                    Some(Extra::Claim(region.claim_sink(opcode.operation(), filled, queue.number())?)),
                );
            }
            Memory::List(list) => match self.describe_list(opcode, list, len, queue)? {
                [] => {}
                [only] => *single = *only,
                all => {
                    return Ok(Place {
                        elements: all.as_mut_ptr(),
                        count: all.len() as c_int,
                        is_short: false,
                    });
                }
            },
            _ => {}
        }
        if len > LONGEST_GARBLED {
            return Ok(Place { elements: single, count: 1, is_short: false });
        }
        // On InfiniBand an element of length 0 can mean 2 GiB. An iWARP read tells the peer the key of its sink,
        // even if that is empty.
        let has_element = len > 0 || self.needs_empty_element || (self.is_iwarp && opcode == Opcode::Read);
        Ok(Place { elements: single, count: has_element.into(), is_short: true })
    }

    /// Checks `work`, fills in all but its local side, and gives the number of bytes that it moves.
    #[inline(always)]
    fn describe(&self, work: &Work<'_>, request: &mut sys::ibv_send_wr) -> Result<usize> {
        let opcode = work.action.opcode();
        let operation = opcode.operation();
        if let Some((kind, cause)) = self.objection(work) {
            return Err(Error::new(kind, operation, cause));
        }
        let mut len = work.local.extent(opcode.fills()).len;
        let with_immediate = |plain, with| if work.immediate.is_some() { with } else { plain };
        match work.action {
            Action::Send => request.opcode = with_immediate(sys::IBV_WR_SEND, sys::IBV_WR_SEND_WITH_IMM),
            Action::SendTo { path, qp_number, qkey } => {
                fits(operation, len as u64, path.mtu().into(), "one datagram on this port")?;
                request.opcode = with_immediate(sys::IBV_WR_SEND, sys::IBV_WR_SEND_WITH_IMM);
                request.wr.ud.ah = path.raw();
                (request.wr.ud.remote_qpn, request.wr.ud.remote_qkey) = (qp_number, qkey);
            }
            Action::Write(target) => {
                fits(operation, len as u64, target.len(), "the remote region")?;
                request.opcode = with_immediate(sys::IBV_WR_RDMA_WRITE, sys::IBV_WR_RDMA_WRITE_WITH_IMM);
                (request.wr.rdma.remote_addr, request.wr.rdma.rkey) = (target.address(), target.key());
            }
            Action::Read(source) => {
                fits(operation, source.len(), len as u64, "the local memory")?;
                len = source.len() as usize;
                request.opcode = sys::IBV_WR_RDMA_READ;
                (request.wr.rdma.remote_addr, request.wr.rdma.rkey) = (source.address(), source.key());
            }
            Action::FetchAdd { target, addend } => {
                request.opcode = sys::IBV_WR_ATOMIC_FETCH_AND_ADD;
                len = describe_atomic(request, len, target, addend, 0)?;
            }
            Action::CompareSwap { target, expected, new } => {
                request.opcode = sys::IBV_WR_ATOMIC_CMP_AND_SWP;
                len = describe_atomic(request, len, target, expected, new)?;
            }
        }
        fits(operation, len as u64, self.longest_message.into(), "one message on this device")?;
        let is_inline = matches!(work.local, Memory::Inline(_)) && !opcode.fills();
        if is_inline {
            fits(operation, len as u64, self.max_inline.into(), "the queue pair's inline size")?;
        }
        let flag = |is_set, flag| if is_set { flag } else { 0 };
        request.send_flags = flag(is_inline, sys::IBV_SEND_INLINE)
            | flag(work.solicited, sys::IBV_SEND_SOLICITED)
            | flag(work.fenced, sys::IBV_SEND_FENCE);
        if let Some(immediate) = work.immediate {
            request.__bindgen_anon_1.imm_data = immediate.to_be();
        }
        Ok(len)
    }

    /// Why the queue pair cannot do `work`.
    #[inline]
    fn objection(&self, work: &Work<'_>) -> Option<(ErrorKind, &'static str)> {
        use ErrorKind::{InvalidInput, Unsupported};
        let opcode = work.action.opcode();
        let path = if let Action::SendTo { path, .. } = work.action { Some(path) } else { None };
        let is_atomic = matches!(opcode, Opcode::FetchAdd | Opcode::CompareSwap);
        Some(if self.is_datagram && path.is_none() {
            (InvalidInput, "a datagram queue pair takes only `Work::send_to`")
        } else if !self.is_datagram && path.is_some() {
            (InvalidInput, "a connected queue pair sends only to its peer; use `Work::send`")
        } else if path.is_some_and(|path| path.protection_domain().id() != self.domain) {
            (InvalidInput, "the address handle belongs to another protection domain")
        } else if work.immediate.is_some() && opcode.fills() {
            (InvalidInput, "only sends and writes carry immediate data")
        } else if work.immediate.is_some() && self.is_iwarp {
            (Unsupported, "iWARP has no immediate data; put the value in a message")
        } else if work.fenced && opcode == Opcode::Read && self.is_iwarp {
            // Soft-iWARP would leave it at the head of the queue for ever.
            (Unsupported, "on iWARP a read cannot be fenced")
        } else if !work.signalled && (opcode.fills() || work.local.has_buffer()) {
            (InvalidInput, "only a completion returns a buffer or a result, so this cannot be unsignalled")
        } else if is_atomic && !self.has_atomics {
            (Unsupported, "the device has no atomic operations")
        } else {
            return None;
        })
    }

    /// Checks `len` bytes of any work's local side, or of one part of a list.
    #[inline]
    fn check_memory(
        &self,
        opcode: Opcode,
        memory: &Memory<'_>,
        extent: &Extent<'_>,
        len: usize,
    ) -> Result<()> {
        use ErrorKind::{InvalidInput, Unsupported};
        let lacks =
            |access| extent.registration.is_some_and(|registration| registration.access & access == 0);
        if let Some(registration) = extent.registration {
            registration.check_domain(opcode.operation(), self.domain)?;
        }
        let (kind, cause) = if opcode.fills() && matches!(memory, Memory::Inline(_)) {
            (InvalidInput, "borrowed bytes can only be sent; give a `Buffer` or a slice of a `Region`")
        } else if opcode.fills() && matches!(memory, Memory::Region(..)) && lacks(sys::IBV_ACCESS_LOCAL_WRITE)
        {
            (InvalidInput, "the region is read-only")
        } else if opcode.fills()
            && !opcode.is_receive()
            && self.is_iwarp
            && lacks(sys::IBV_ACCESS_REMOTE_WRITE)
        {
            (
                Unsupported,
                "on iWARP the peer writes the result; read into a `Region` with `Access::READ_SINK`",
            )
        } else if !opcode.is_receive() || matches!(memory, Memory::Buffer(_)) {
            return Ok(());
        } else if extent.registration.is_some_and(|registration| !registration.is_mapped()) {
            // mlx5's provider copies a short message to its address with the processor (`mlx5_copy_to_recv_wqe`). It
            // does so for reads only if the queue pair signals all work (`configure_requester_scat_cqe`), as none does.
            (Unsupported, "a dma-buf cannot take a receive; read into it, or let the peer write to it")
        } else {
            return fits(opcode.operation(), len as u64, Buffer::MAX_CAPACITY as u64, "one message");
        };
        Err(Error::new(kind, opcode.operation(), cause))
    }

    /// Makes the elements and claims for the first `len` bytes of `list`, and gives the elements.
    #[inline(never)]
    fn describe_list<'a>(
        &self,
        opcode: Opcode,
        list: &'a mut List,
        len: usize,
        queue: Lease,
    ) -> Result<&'a mut [sys::ibv_sge]> {
        let operation = opcode.operation();
        self.ops.check(operation)?;
        let mut left = len;
        for part in &list.parts {
            if let Memory::Inline(_) = part {
                let cause = "a list takes buffers and slices of regions, not borrowed bytes";
                return Err(Error::new(ErrorKind::InvalidInput, operation, cause));
            }
            let extent = part.extent(opcode.fills());
            let used = extent.len.min(left);
            self.check_memory(opcode, part, &extent, used)?;
            if used == 0 {
                continue;
            }
            left -= used;
            list.elements.push(sys::ibv_sge { addr: extent.address, length: used as u32, lkey: extent.key });
            if let Memory::Region(region, range) = part {
                let used = range.start..range.start + used;
                list.claims.push(match opcode.fills() {
                    true => region.claim_sink(operation, used, queue.number())?,
                    false => region.claim_source(extent.address, used.len() as u32),
                });
            }
        }

        let (most, limit) = match opcode {
            Opcode::Receive => (self.receive_ranges, "the queue's `receive_ranges`"),
            Opcode::FetchAdd | Opcode::CompareSwap => (1, "the limit for an atomic operation"),
            Opcode::Read if self.read_ranges < self.send_ranges => {
                (self.read_ranges, "the device's limit for a read")
            }
            _ => (self.send_ranges, "the queue pair's `send_ranges`"),
        };
        if list.elements.len() > most as usize {
            let cause = format!("the list has {} ranges, and {limit} is {most}", list.elements.len());
            return Err(Error::new(ErrorKind::TooLarge, operation, cause));
        }
        Ok(&mut list.elements)
    }
}

/// Gives the length of the result.
#[inline]
fn describe_atomic(
    request: &mut sys::ibv_send_wr,
    room: usize,
    target: RemoteRegion,
    compare_add: u64,
    swap: u64,
) -> Result<usize> {
    let operation = Opcode::FetchAdd.operation();
    fits(operation, ATOMIC_LEN as u64, room as u64, "the local memory")?;
    fits(operation, ATOMIC_LEN as u64, target.len(), "the remote region")?;
    if !target.address().is_multiple_of(ATOMIC_LEN as u64) {
        let cause = "the remote address is not a multiple of 8";
        return Err(Error::new(ErrorKind::InvalidInput, operation, cause));
    }
    (request.wr.atomic.remote_addr, request.wr.atomic.rkey) = (target.address(), target.key());
    (request.wr.atomic.compare_add, request.wr.atomic.swap) = (compare_add, swap);
    Ok(ATOMIC_LEN)
}

#[inline]
fn fits(operation: &'static str, len: u64, room: u64, place: &str) -> Result<()> {
    #[cold]
    fn too_large(operation: &'static str, len: u64, room: u64, place: &str) -> Error {
        Error::new(ErrorKind::TooLarge, operation, format!("{len} bytes exceed the {room} of {place}"))
    }
    if len <= room { Ok(()) } else { Err(too_large(operation, len, room, place)) }
}

/// The meaning of an errno with which the provider itself turned a request down.
#[cold]
pub fn explain_refusal(operation: &'static str, errno: i32) -> Error {
    match errno {
        // From the kernel this would mean that the device is gone, but erdma says it of a failed queue pair.
        libc::EIO => Error::os(operation, errno)
            .because(ErrorKind::Disconnected, "the queue pair has failed, or its device was removed"),
        _ => explain(operation, errno),
    }
}

/// The meaning of an errno from a post.
#[cold]
pub fn explain(operation: &'static str, errno: i32) -> Error {
    let error = diagnosis::explain(operation, errno);
    match errno {
        libc::ENOMEM => error.because(ErrorKind::QueueFull, "the queue is full; poll for completions first"),
        libc::ENOTCONN => error.because(ErrorKind::Disconnected, "the queue pair is not connected"),
        _ => error,
    }
}
