//! Checking work, handing it to the device, and entering it in the ledger.

use std::ffi::c_int;
use std::ptr;

use super::ledger::{Entry, Held, Lease, Page};
use super::registration::Registration;
use super::sys::{self, Zeroed};
use super::work::{Action, Extent, Memory};
use super::{Buffer, Local, Opcode, ProtectionDomain, QueuePair, RemoteRegion, Work, WorkError, diagnosis};
use crate::cm::{QpState, Transport};
use crate::{Error, ErrorKind, Result};

const ATOMIC_LEN: usize = size_of::<u64>();

impl QueuePair {
    /// Starts a send, a write, a read or an atomic operation.
    ///
    /// Fails with [`ErrorKind::QueueFull`] while the send queue has no [space](Self::send_space), and
    /// with [`ErrorKind::Disconnected`] once the queue pair is known to have failed.
    #[doc(alias = "ibv_post_send")]
    pub fn post(&self, work: Work<'_>) -> Result<(), WorkError> {
        let opcode = work.action.opcode();
        let operation = opcode.operation();
        let mut request = sys::ibv_send_wr::zeroed();
        let prepared = self.device().ops(operation).and_then(|ops| {
            let element = self.describe(&work, &mut request)?;
            let page = self.device().ledger().page(self.send_lease);
            request.wr_id = admit(&page, operation)?;
            Ok((ops.post_send, element, page))
        });
        let (post_send, mut element, mut page) = match prepared {
            Ok(prepared) => prepared,
            Err(error) => return Err(WorkError::new(error, work.local)),
        };
        let signalled = work.signalled || page.needs_signal();
        request.send_flags |= if signalled { sys::IBV_SEND_SIGNALED } else { 0 };
        // An iWARP read tells the peer the key of its sink, even if that is empty.
        let names_sink = opcode == Opcode::Read && self.device().transport() == Transport::Iwarp;
        request.num_sge = element_count(self.protection_domain(), &element).max(names_sink.into());
        request.sg_list = &mut element;

        let mut refused = ptr::null_mut();
        // SAFETY: the request suits this queue pair. Inline bytes are copied during the call. All
        // else that it points to goes into the ledger before the page is unlocked.
        let outcome = sys::check(
            post_send
                .map_or(libc::EOPNOTSUPP, |post| unsafe { post(self.raw(), &mut request, &mut refused) }),
        );
        if let Err(errno) = outcome
            && !refused.is_null()
        {
            drop(page);
            return Err(WorkError::new(explain(operation, errno), work.local));
        }
        // A failure that blames no request comes from the doorbell. The request is in the queue
        // all the same and may yet run, so its memory cannot be given back.
        let path = if let Action::SendTo { path, .. } = work.action { Some(path.clone()) } else { None };
        let (token, len, reported) = (work.token, element.length, work.signalled);
        page.record(Entry { token, opcode, len, reported, held: hold(work.local), _path: path }, signalled);
        outcome.map_err(|errno| WorkError::of_queued_work(explain(operation, errno)))
    }

    /// Offers `memory` for one message from the peer. The completion repeats `token`.
    ///
    /// `()` takes an empty message, or a write with immediate data. Borrowed bytes are refused.
    #[doc(alias = "ibv_post_recv", alias = "rdma_post_recv")]
    #[inline]
    pub fn post_receive(&self, token: u64, memory: impl Into<Local<'static>>) -> Result<(), WorkError> {
        self.post_receive_memory(token, memory.into().0)
    }

    fn post_receive_memory(&self, token: u64, memory: Memory<'_>) -> Result<(), WorkError> {
        let unfit = if self.shared_receive_queue().is_some() {
            "the queue pair uses a shared receive queue; post there"
        } else if self.is_before(QpState::Init) {
            "the queue pair is still in the reset state; move it to Init first"
        } else {
            return receive(
                self.protection_domain(),
                self.receive_lease,
                token,
                memory,
                |ops, request, refused| {
                    // SAFETY: the queue pair is alive, and `receive` answers for the request.
                    Some(unsafe { ops.post_recv?(self.raw(), request, refused) })
                },
            );
        };
        Err(WorkError::new(Error::new(ErrorKind::InvalidState, "receive", unfit), memory))
    }

    /// Checks `work`, fills in what `request` says of it, and gives its local side.
    #[inline]
    fn describe(&self, work: &Work<'_>, request: &mut sys::ibv_send_wr) -> Result<sys::ibv_sge> {
        let opcode = work.action.opcode();
        let operation = opcode.operation();
        let mut local = work.local.extent(opcode.fills());
        if let Some((kind, cause)) = self.objection(work, &local) {
            return Err(Error::new(kind, operation, cause));
        }
        let with_immediate = |plain, with| if work.immediate.is_some() { with } else { plain };
        match work.action {
            Action::Send => request.opcode = with_immediate(sys::IBV_WR_SEND, sys::IBV_WR_SEND_WITH_IMM),
            Action::SendTo { path, qp_number, qkey } => {
                fits(operation, local.len as u64, path.mtu().into(), "one datagram on this port")?;
                request.opcode = with_immediate(sys::IBV_WR_SEND, sys::IBV_WR_SEND_WITH_IMM);
                request.wr.ud.ah = path.raw();
                (request.wr.ud.remote_qpn, request.wr.ud.remote_qkey) = (qp_number, qkey);
            }
            Action::Write(target) => {
                fits(operation, local.len as u64, target.len(), "the remote region")?;
                request.opcode = with_immediate(sys::IBV_WR_RDMA_WRITE, sys::IBV_WR_RDMA_WRITE_WITH_IMM);
                (request.wr.rdma.remote_addr, request.wr.rdma.rkey) = (target.address(), target.key());
            }
            Action::Read(source) => {
                fits(operation, source.len(), local.len as u64, "the local memory")?;
                local.len = source.len() as usize;
                request.opcode = sys::IBV_WR_RDMA_READ;
                (request.wr.rdma.remote_addr, request.wr.rdma.rkey) = (source.address(), source.key());
            }
            Action::FetchAdd { target, addend } => {
                request.opcode = sys::IBV_WR_ATOMIC_FETCH_AND_ADD;
                describe_atomic(request, &mut local, target, addend, 0)?;
            }
            Action::CompareSwap { target, expected, new } => {
                request.opcode = sys::IBV_WR_ATOMIC_CMP_AND_SWP;
                describe_atomic(request, &mut local, target, expected, new)?;
            }
        }
        if let Memory::Inline(bytes) = work.local {
            fits(operation, bytes.len() as u64, self.max_inline() as u64, "the queue pair's inline size")?;
            request.send_flags |= sys::IBV_SEND_INLINE;
        }
        request.send_flags |= if work.solicited { sys::IBV_SEND_SOLICITED } else { 0 };
        request.send_flags |= if work.fenced { sys::IBV_SEND_FENCE } else { 0 };
        request.__bindgen_anon_1.imm_data = work.immediate.unwrap_or(0).to_be();
        element(self.protection_domain(), opcode, &work.local, &local)
    }

    /// Why this queue pair cannot do `work`. Providers check little of this, and some crash on it.
    #[inline]
    fn objection(&self, work: &Work<'_>, local: &Extent<'_>) -> Option<(ErrorKind, &'static str)> {
        use ErrorKind::{InvalidInput, InvalidState, Unsupported};
        let opcode = work.action.opcode();
        let is_iwarp = self.device().transport() == Transport::Iwarp;
        let path = if let Action::SendTo { path, .. } = work.action { Some(path) } else { None };
        let peer_cannot_write =
            |registration: &Registration| registration.access & sys::IBV_ACCESS_REMOTE_WRITE == 0;
        Some(if self.is_before(QpState::ReadyToSend) {
            (InvalidState, "the queue pair is not connected yet")
        } else if self.is_datagram() && path.is_none() {
            (InvalidInput, "a datagram queue pair takes only `Work::send_to`")
        } else if !self.is_datagram() && path.is_some() {
            (InvalidInput, "a connected queue pair sends only to its peer; use `Work::send`")
        } else if path.is_some_and(|path| path.protection_domain() != self.protection_domain()) {
            (InvalidInput, "the address handle belongs to another protection domain")
        } else if work.immediate.is_some() && opcode.fills() {
            (InvalidInput, "only sends and writes carry immediate data")
        } else if work.immediate.is_some() && is_iwarp {
            (Unsupported, "iWARP has no immediate data; put the value in a message")
        } else if work.fenced && opcode == Opcode::Read && is_iwarp {
            // Soft-iWARP would leave it at the head of the queue for ever.
            (Unsupported, "on iWARP a read cannot be fenced")
        } else if !work.signalled && (opcode.fills() || matches!(work.local, Memory::Buffer(_))) {
            (InvalidInput, "only a completion returns a buffer or a result, so this cannot be unsignalled")
        } else if matches!(opcode, Opcode::FetchAdd | Opcode::CompareSwap) && !self.device().limits().atomics
        {
            (Unsupported, "the device has no atomic operations")
        } else if opcode.fills() && is_iwarp && local.registration.is_some_and(peer_cannot_write) {
            (
                Unsupported,
                "on iWARP the peer writes the result; read into a `Region` with `Access::READ_SINK`",
            )
        } else {
            return None;
        })
    }
}

/// Posts a receive to the queue that holds `lease`. `post` gives `None` if the provider cannot.
#[inline]
pub(super) fn receive(
    pd: &ProtectionDomain,
    lease: Lease,
    token: u64,
    memory: Memory<'_>,
    post: impl FnOnce(&sys::ibv_context_ops, &mut sys::ibv_recv_wr, &mut *mut sys::ibv_recv_wr) -> Option<c_int>,
) -> Result<(), WorkError> {
    let opcode = Opcode::Receive;
    let operation = opcode.operation();
    let posted = pd.device().ops(operation).and_then(|ops| {
        let mut element = element(pd, opcode, &memory, &memory.extent(true))?;
        let page = pd.device().ledger().page(lease);
        let (wr_id, num_sge) = (admit(&page, operation)?, element_count(pd, &element));
        let mut request = sys::ibv_recv_wr { wr_id, next: ptr::null_mut(), sg_list: &mut element, num_sge };
        sys::check(post(ops, &mut request, &mut ptr::null_mut()).unwrap_or(libc::EOPNOTSUPP))
            .map_err(|errno| explain(operation, errno))?;
        Ok((page, element.length))
    });
    match posted {
        // The page is still locked, so no poll can have looked for the entry yet.
        Ok((mut page, len)) => {
            page.record(Entry { token, opcode, len, reported: true, held: hold(memory), _path: None }, true);
            Ok(())
        }
        Err(error) => Err(WorkError::new(error, memory)),
    }
}

/// Checks the local side of any work, and puts it as the device reads it.
#[inline]
fn element(
    pd: &ProtectionDomain,
    opcode: Opcode,
    memory: &Memory<'_>,
    local: &Extent<'_>,
) -> Result<sys::ibv_sge> {
    let invalid = |cause| Err(Error::new(ErrorKind::InvalidInput, opcode.operation(), cause));
    if local.registration.is_some_and(|registration| registration.pd != *pd) {
        return invalid("the memory is registered in another protection domain");
    }
    if opcode.fills() && matches!(memory, Memory::Inline(_)) {
        return invalid("borrowed bytes can only be sent; give a `Buffer` or a slice of a `Region`");
    }
    fits(opcode.operation(), local.len as u64, Buffer::MAX_CAPACITY as u64, "one message")?;
    Ok(sys::ibv_sge { addr: local.address, length: local.len as u32, lkey: local.key })
}

/// On InfiniBand an element of length 0 can mean 2 GiB, while Soft-iWARP refuses work without one.
#[inline]
fn element_count(pd: &ProtectionDomain, element: &sys::ibv_sge) -> c_int {
    (element.length > 0 || pd.device().capabilities().needs_empty_element).into()
}

fn describe_atomic(
    request: &mut sys::ibv_send_wr,
    local: &mut Extent<'_>,
    target: RemoteRegion,
    compare_add: u64,
    swap: u64,
) -> Result<()> {
    let operation = Opcode::FetchAdd.operation();
    fits(operation, ATOMIC_LEN as u64, local.len as u64, "the local memory")?;
    fits(operation, ATOMIC_LEN as u64, target.len(), "the remote region")?;
    if !target.address().is_multiple_of(ATOMIC_LEN as u64) {
        return Err(Error::new(
            ErrorKind::InvalidInput,
            operation,
            "the remote address is not a multiple of 8",
        ));
    }
    local.len = ATOMIC_LEN;
    (request.wr.atomic.remote_addr, request.wr.atomic.rkey) = (target.address(), target.key());
    (request.wr.atomic.compare_add, request.wr.atomic.swap) = (compare_add, swap);
    Ok(())
}

/// The id for new work on `page`, if it takes any.
#[inline]
fn admit(page: &Page, operation: &'static str) -> Result<u64> {
    if page.failed {
        return Err(Error::new(
            ErrorKind::Disconnected,
            operation,
            "the queue pair was disconnected or has failed",
        ));
    }
    page.next_id().ok_or_else(|| {
        let cause =
            format!("the queue is full, at its depth of {}; poll for completions first", page.depth());
        Error::new(ErrorKind::QueueFull, operation, cause)
    })
}

#[inline]
fn hold(memory: Memory<'_>) -> Held {
    match memory {
        Memory::Buffer(buffer) => Held::Buffer(buffer),
        Memory::Region(region, _) => Held::Region(region),
        Memory::None | Memory::Inline(_) | Memory::Raw { .. } => Held::Nothing,
    }
}

#[inline]
fn fits(operation: &'static str, len: u64, room: u64, place: &str) -> Result<()> {
    #[cold]
    fn too_large(operation: &'static str, len: u64, room: u64, place: &str) -> Error {
        Error::new(ErrorKind::TooLarge, operation, format!("{len} bytes exceed the {room} of {place}"))
    }
    if len <= room { Ok(()) } else { Err(too_large(operation, len, room, place)) }
}

#[cold]
fn explain(operation: &'static str, errno: i32) -> Error {
    let error = diagnosis::explain(operation, errno);
    match errno {
        libc::ENOMEM => error.because(ErrorKind::QueueFull, "the queue is full; poll for completions first"),
        libc::ENOTCONN => error.because(ErrorKind::Disconnected, "the queue pair is not connected"),
        _ => error,
    }
}
