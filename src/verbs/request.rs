//! Checking work, and putting it as the device reads it. Providers check little, and some crash on bad work.
//!
//! The common path is inlined into its caller, where the kind of work is known and most checks fold away.

use std::ffi::c_int;

use super::ledger::{Entry, Lease};
use super::local::{Element, Extent, Held, List, Memory};
use super::sys::{self, Zeroed};
use super::work::Action;
use super::{Buffer, Opcode, ProtectionDomain, RemoteRegion, Work, WorkError};
use crate::cm::Transport;
use crate::{Error, ErrorKind, Result};

const ATOMIC_LEN: usize = size_of::<u64>();

/// Before Linux commit aac27aa8c5cf, Soft-iWARP garbles what it sends from one range of at most this many bytes
/// that crosses a page boundary (`siw_try_1seg`).
const LONGEST_GARBLED: u32 = 32;
const SMALLEST_PAGE: u64 = 4096;

/// What a queue pair, or a shared receive queue, can take.
#[derive(Clone, Copy, Debug)]
pub struct Rules {
    /// The id of its protection domain.
    pub domain: usize,
    pub max_inline: u32,
    pub send_ranges: u32,
    pub receive_ranges: u32,
    pub read_ranges: u32,
    pub has_atomics: bool,
    pub is_datagram: bool,
    pub is_iwarp: bool,
    pub needs_empty_element: bool,
    pub garbles_short_sends: bool,
}

/// One piece of work for a send queue. Once filled it points into itself, and must not move.
pub struct Request {
    pub raw: sys::ibv_send_wr,
    elements: [sys::ibv_sge; 2],
    /// The rest of a read that had to be split. It has the same id, and is next in the chain.
    pub second_half: Option<Box<Request>>,
}

impl Request {
    #[inline(always)]
    pub fn empty() -> Self {
        Self { raw: Zeroed::zeroed(), elements: [Zeroed::zeroed(); 2], second_half: None }
    }

    #[inline(always)]
    pub fn set_id(&mut self, id: u64) {
        self.raw.wr_id = id;
        self.last().wr_id = id;
    }

    /// The end of its chain.
    #[inline(always)]
    pub fn last(&mut self) -> &mut sys::ibv_send_wr {
        match &mut self.second_half {
            Some(half) => &mut half.raw,
            None => &mut self.raw,
        }
    }

    /// Points it at `bytes`, a copy of its inline data.
    pub fn set_inline_source(&mut self, bytes: &[u8]) {
        self.elements[0].addr = bytes.as_ptr().expose_provenance() as u64;
    }

    /// Two elements take another path through the driver than the one that garbles.
    #[cold]
    fn split_source(&mut self) {
        if let Some(head) = bytes_before_boundary(self.elements[0].addr, self.elements[0].length) {
            self.elements = split(self.elements[0], head);
            self.raw.num_sge = 2;
        }
    }

    /// The peer's driver sends the answer to a read, so only two reads avoid the fault.
    #[cold]
    fn split_read(&mut self, source: RemoteRegion) {
        let Some(head) = bytes_before_boundary(source.address(), self.elements[0].length) else { return };
        self.elements = split(self.elements[0], head);
        let half = Self { raw: self.raw, elements: [self.elements[1]; 2], second_half: None };
        let half = self.second_half.insert(Box::new(half));
        half.raw.sg_list = half.elements.as_mut_ptr();
        half.raw.wr.rdma.remote_addr = source.address().wrapping_add(head.into());
        self.raw.next = &raw mut half.raw;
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
            max_inline: 0,
            send_ranges: 1,
            receive_ranges: 1,
            read_ranges: device.limits().read_ranges,
            has_atomics: device.limits().atomics,
            is_datagram: false,
            is_iwarp: device.transport() == Transport::Iwarp,
            needs_empty_element: device.capabilities().needs_empty_element,
            garbles_short_sends: device.capabilities().garbles_short_send_across_pages,
        }
    }

    /// Fills an empty `request` with `work` for the send queue `queue`, and gives what the ledger must keep.
    #[inline(always)]
    pub fn prepare(&self, work: Work<'_>, queue: Lease, request: &mut Request) -> Result<Entry, WorkError> {
        let described = self.describe(&work, &mut request.raw);
        let Work { local, action, token, signalled, .. } = work;
        let len = match described {
            Ok(len) => len,
            Err(error) => return Err(WorkError::new(error, local.give_back())),
        };
        let (opcode, is_inline) = (action.opcode(), matches!(local, Memory::Inline(_)));
        let mut held = self.hold(opcode, local, len, queue, &mut request.elements[0])?;
        let length = request.elements[0].length;
        (request.raw.sg_list, request.raw.num_sge) =
            self.elements(opcode, &mut held, request.elements.as_mut_ptr(), length);

        if length <= LONGEST_GARBLED && request.raw.num_sge == 1 {
            match action {
                // Whatever this device is, the peer's may be Soft-iWARP.
                Action::Read(source) if self.is_iwarp => request.split_read(source),
                Action::Send | Action::Write(_) if self.garbles_short_sends && !is_inline => {
                    request.split_source()
                }
                _ => {}
            }
        }
        let path = if let Action::SendTo { path, .. } = action { Some(path.clone()) } else { None };
        let places = if request.second_half.is_some() { 2 } else { 1 };
        Ok(Entry { token, opcode, len: length, places, reported: signalled, held, _path: path })
    }

    /// Checks the first `len` bytes of `memory`, and takes charge of them. `element` gets their length, and
    /// their place if they are one range.
    #[inline(always)]
    pub fn hold(
        &self,
        opcode: Opcode,
        memory: Memory<'_>,
        len: usize,
        queue: Lease,
        element: &mut sys::ibv_sge,
    ) -> Result<Held, WorkError> {
        let extent = memory.extent(opcode.fills());
        *element = sys::ibv_sge { addr: extent.address, length: len as u32, lkey: extent.key };
        if let Err(error) = self.check_memory(opcode, &memory, &extent, len) {
            return Err(WorkError::new(error, memory.give_back()));
        }
        Ok(match memory {
            Memory::None | Memory::Inline(_) | Memory::Raw { .. } => Held::Nothing,
            Memory::Buffer(buffer) => Held::Buffer(buffer),
            Memory::Region(region, range) if opcode.fills() && len > 0 => {
                let claim = region.claim(opcode.operation(), range.start..range.start + len, queue);
                Held::Claim(claim.map_err(|error| WorkError::from_parts(error, None))?)
            }
            Memory::Region(region, _) => Held::Region(region),
            Memory::List(mut list) => match self.describe_list(opcode, &mut list, len, queue) {
                Ok(first) => {
                    *element = sys::ibv_sge { length: len as u32, ..first };
                    Held::List(list)
                }
                Err(error) => return Err(WorkError::new(error, Memory::List(list).give_back())),
            },
        })
    }

    /// The scatter list for what [`hold`](Self::hold) gave: its own, or else `single`, of `len` bytes.
    #[inline(always)]
    pub fn elements(
        &self,
        opcode: Opcode,
        held: &mut Held,
        single: *mut sys::ibv_sge,
        len: u32,
    ) -> (*mut sys::ibv_sge, c_int) {
        match held {
            Held::List(list) if list.elements.len() > 1 => {
                (list.elements.as_mut_ptr().cast(), list.elements.len() as c_int)
            }
            // On InfiniBand an element of length 0 can mean 2 GiB. An iWARP read tells the peer the key of
            // its sink, even if that is empty.
            _ if len == 0 => {
                (single, (self.needs_empty_element || (self.is_iwarp && opcode == Opcode::Read)).into())
            }
            _ => (single, 1),
        }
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
        if matches!(work.local, Memory::Inline(_)) && !opcode.fills() {
            fits(operation, len as u64, self.max_inline.into(), "the queue pair's inline size")?;
            request.send_flags |= sys::IBV_SEND_INLINE;
        }
        request.send_flags |= if work.solicited { sys::IBV_SEND_SOLICITED } else { 0 };
        request.send_flags |= if work.fenced { sys::IBV_SEND_FENCE } else { 0 };
        request.__bindgen_anon_1.imm_data = work.immediate.unwrap_or(0).to_be();
        Ok(len)
    }

    /// Why the queue pair cannot do `work`.
    #[inline(always)]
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
    #[inline(always)]
    pub fn check_memory(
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
        } else if matches!(memory, Memory::Buffer(_)) {
            return Ok(());
        } else {
            return fits(opcode.operation(), len as u64, Buffer::MAX_CAPACITY as u64, "one message");
        };
        Err(Error::new(kind, opcode.operation(), cause))
    }

    /// Makes the elements and claims for the first `len` bytes of `list`, and gives the first element.
    #[inline(never)]
    fn describe_list(
        &self,
        opcode: Opcode,
        list: &mut List,
        len: usize,
        queue: Lease,
    ) -> Result<sys::ibv_sge> {
        let operation = opcode.operation();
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
            list.elements.push(Element(sys::ibv_sge {
                addr: extent.address,
                length: used as u32,
                lkey: extent.key,
            }));
            if let Memory::Region(region, range) = part
                && opcode.fills()
            {
                list.claims.push(region.clone().claim(operation, range.start..range.start + used, queue)?);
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
        Ok(list.elements.first().map_or(Zeroed::zeroed(), |element| element.0))
    }
}

/// Gives the length of the result.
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

#[inline(always)]
fn fits(operation: &'static str, len: u64, room: u64, place: &str) -> Result<()> {
    #[cold]
    fn too_large(operation: &'static str, len: u64, room: u64, place: &str) -> Error {
        Error::new(ErrorKind::TooLarge, operation, format!("{len} bytes exceed the {room} of {place}"))
    }
    if len <= room { Ok(()) } else { Err(too_large(operation, len, room, place)) }
}
