//! The outcome of one piece of work.

use std::fmt;

use super::held::Returned;
use super::sys::{self, Zeroed};
use super::{Buffer, Opcode};
use crate::{Error, ErrorKind, Result};

/// The bytes of routing header in front of every received datagram. Its receive needs room for them.
pub const GRH_LEN: usize = 40;

/// Work that has finished, well or badly, with the [`Buffer`] that it was given.
///
/// That of a [`Batch`](super::Batch) has the outcome and the kind of the work that failed, or else of the last.
#[doc(alias = "ibv_wc")]
pub struct Completion {
    token: u64,
    opcode: Opcode,
    status: u32,
    vendor_code: u32,
    /// What a receive has got, or else what was posted.
    len: u32,
    qp_number: u32,
    /// Zeros, unless a receive has succeeded.
    arrival: Arrival,
    pub(super) returned: Returned,
}

/// The fields of `ibv_wc` that tell of a message.
#[derive(Clone, Copy, Default)]
struct Arrival {
    wc_flags: u32,
    imm_data: u32,
    src_qp: u32,
    slid: u16,
    sl: u8,
    dlid_path_bits: u8,
}

impl Completion {
    /// For work that was posted with `token`, `opcode` and `len`.
    #[inline]
    pub(super) fn new(raw: &sys::ibv_wc, token: u64, opcode: Opcode, len: u32, returned: Returned) -> Self {
        let (status, vendor_code, qp_number) = (raw.status, raw.vendor_err, raw.qp_num);
        let (mut opcode, mut len, mut arrival) = (opcode, len, Arrival::default());
        if opcode == Opcode::Receive && status == sys::IBV_WC_SUCCESS {
            let sys::ibv_wc { wc_flags, src_qp, slid, sl, dlid_path_bits, .. } = *raw;
            // SAFETY: both arms of the union are a `u32`.
            let imm_data = unsafe { raw.__bindgen_anon_1.imm_data };
            arrival = Arrival { wc_flags, imm_data, src_qp, slid, sl, dlid_path_bits };
            len = raw.byte_len;
            if raw.opcode == sys::IBV_WC_RECV_RDMA_WITH_IMM {
                opcode = Opcode::ReceiveWrite;
            }
        }
        Self { token, opcode, status, vendor_code, len, qp_number, arrival, returned }
    }

    /// What `ibv_init_ah_from_wc` needs to find the way back to a datagram's sender.
    pub(super) fn sender(&self) -> sys::ibv_wc {
        let Arrival { wc_flags, src_qp, slid, sl, dlid_path_bits, .. } = self.arrival;
        sys::ibv_wc { wc_flags, src_qp, slid, sl, dlid_path_bits, ..Zeroed::zeroed() }
    }

    /// How much the device wrote for work that fills its memory.
    #[inline]
    pub(super) fn filled_len(raw: &sys::ibv_wc, opcode: Opcode, posted_len: u32) -> u32 {
        match opcode {
            _ if raw.status != sys::IBV_WC_SUCCESS => 0,
            Opcode::Receive if raw.opcode == sys::IBV_WC_RECV_RDMA_WITH_IMM => 0,
            Opcode::Receive => raw.byte_len,
            _ => posted_len,
        }
    }

    /// Whether the work succeeded and, if not, why. On a connection, one failure flushes all later work.
    #[inline]
    pub fn result(&self) -> Result<()> {
        if self.is_success() {
            return Ok(());
        }
        Err(explain(self.opcode, self.len, self.status, self.vendor_code))
    }

    /// Whether the work succeeded.
    #[inline]
    pub fn is_success(&self) -> bool {
        self.status == sys::IBV_WC_SUCCESS
    }

    /// Whether the work was abandoned because its queue pair had failed or been disconnected.
    #[inline]
    pub fn is_flushed(&self) -> bool {
        self.status == sys::IBV_WC_WR_FLUSH_ERR
    }

    /// The value of `enum ibv_wc_status`.
    pub fn raw_status(&self) -> u32 {
        self.status
    }

    /// The kind of work.
    #[inline]
    pub fn opcode(&self) -> Opcode {
        self.opcode
    }

    /// The token that the work was posted with.
    #[inline]
    pub fn token(&self) -> u64 {
        self.token
    }

    /// The bytes moved, or 0 after a failure and for a batch. For a datagram it includes [`GRH_LEN`].
    #[inline]
    pub fn byte_len(&self) -> usize {
        if self.is_success() { self.len as usize } else { 0 }
    }

    /// The immediate data that came with a message or a write.
    #[inline]
    pub fn immediate(&self) -> Option<u32> {
        (self.arrival.wc_flags & sys::IBV_WC_WITH_IMM != 0).then(|| u32::from_be(self.arrival.imm_data))
    }

    /// The number of the local queue pair.
    #[inline]
    pub fn qp_number(&self) -> u32 {
        self.qp_number
    }

    /// The number of the queue pair that sent a received datagram. It means nothing for other work.
    #[inline]
    pub fn source_qp_number(&self) -> u32 {
        self.arrival.src_qp
    }

    /// The work's buffer. If the work fills it, its length is what arrived; otherwise it is unchanged.
    #[inline]
    pub fn buffer(&self) -> Option<&Buffer> {
        self.returned.buffer()
    }

    /// Takes the buffer, and keeps the rest.
    #[inline]
    pub fn take_buffer(&mut self) -> Option<Buffer> {
        self.returned.take_buffer()
    }

    /// Takes the buffer.
    #[inline]
    pub fn into_buffer(mut self) -> Option<Buffer> {
        self.returned.take_buffer()
    }

    /// Takes all the buffers of the work, in order, as of a [list](super::Local::list).
    pub fn take_buffers(&mut self) -> Vec<Buffer> {
        self.returned.take_buffers()
    }
}

#[cold]
fn explain(opcode: Opcode, len: u32, status: u32, vendor_code: u32) -> Error {
    use ErrorKind::*;
    let (kind, cause): (_, std::borrow::Cow<'static, str>) = match (status, opcode) {
        (sys::IBV_WC_WR_FLUSH_ERR, _) => {
            (Disconnected, "the work was flushed: the connection was closed, or earlier work failed".into())
        }
        // Soft-RoCE reports an overlong message to its receiver with the second or third.
        (
            sys::IBV_WC_LOC_LEN_ERR | sys::IBV_WC_REM_INV_REQ_ERR | sys::IBV_WC_LOC_QP_OP_ERR,
            Opcode::Receive,
        ) => (TooLarge, format!("the message is larger than the receive buffer of {len} bytes").into()),
        (sys::IBV_WC_REM_INV_REQ_ERR, Opcode::Send) => {
            (TooLarge, format!("the message of {len} bytes is larger than the peer's receive buffer").into())
        }
        // A process that ends can lose its memory before its queue pairs.
        (sys::IBV_WC_REM_OP_ERR, Opcode::Send) => (
            ConnectionReset,
            format!("the peer could not take the message; its receive buffer may be under {len} bytes, or gone with its process")
                .into(),
        ),
        (sys::IBV_WC_LOC_LEN_ERR, _) => {
            (TooLarge, format!("the port cannot carry {len} bytes at once").into())
        }
        (sys::IBV_WC_RETRY_EXC_ERR | sys::IBV_WC_RESP_TIMEOUT_ERR, _) => {
            (ConnectionReset, "the peer does not answer: it is gone, or the network is down".into())
        }
        (sys::IBV_WC_RNR_RETRY_EXC_ERR, _) => {
            (ConnectionReset, "the peer had no receive posted, and the retries ran out".into())
        }
        (sys::IBV_WC_REM_ACCESS_ERR, _) => (
            PermissionDenied,
            "the peer refused access: the key or range is wrong, or its region is gone or forbids this"
                .into(),
        ),
        (sys::IBV_WC_REM_INV_REQ_ERR, _) => (
            PermissionDenied,
            "the peer refused the request: its queue pair forbids this, or serves fewer reads at once".into(),
        ),
        (sys::IBV_WC_LOC_ACCESS_ERR, _) => (Protocol, "the peer wrote to memory that it may not".into()),
        (sys::IBV_WC_BAD_RESP_ERR, _) => (Protocol, "the peer's answer does not fit the request".into()),
        (sys::IBV_WC_REM_OP_ERR | sys::IBV_WC_REM_ABORT_ERR, _) => {
            (ConnectionReset, "the peer's device could not finish the operation".into())
        }
        (sys::IBV_WC_LOC_PROT_ERR, _) => {
            (InvalidInput, "the local memory is not registered for this, in this protection domain".into())
        }
        // Soft-iWARP reports a broken TCP connection so, and Soft-RoCE a packet that it could not send.
        (sys::IBV_WC_LOC_QP_OP_ERR, _) => (
            ConnectionReset,
            "the device could not send: the connection broke, or the queue pair cannot do this work".into(),
        ),
        _ => (Other, format!("the device failed it: status {status}, vendor code {vendor_code:#x}").into()),
    };
    Error::new(kind, opcode.operation(), cause)
}

impl fmt::Debug for Completion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Completion")
            .field("opcode", &self.opcode())
            .field("token", &self.token)
            .field("result", &self.result())
            .field("byte_len", &self.byte_len())
            .field("immediate", &self.immediate())
            .field("buffer", &self.buffer())
            .finish_non_exhaustive()
    }
}
