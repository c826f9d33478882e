//! What each end says in a handshake.

use std::fmt;
use std::time::Duration;

use super::queue_pair::{Ece, QueuePair, ReadDepths};
use crate::ucma_abi::{ConnParam, EceParam};

/// What this end offers when it connects or accepts.
///
/// ```
/// use ucma::cm::{Params, ReadDepths};
///
/// let params = Params::new().private_data(b"hello").read_depths(ReadDepths::new(4, 4));
/// ```
#[derive(Clone, Copy)]
#[must_use]
#[doc(alias = "rdma_conn_param")]
pub struct Params<'a> {
    pub(super) private_data: &'a [u8],
    pub(crate) read_depths: ReadDepths,
    retry_count: u8,

    rnr_retry_count: u8,
    pub(super) rnr_timer: Option<u8>,
    flow_control: bool,
    shared_receive_queue: bool,
    pub(super) ece: Option<Ece>,
}

impl<'a> Params<'a> {
    /// No private data, read depths of 16, and the most retries.
    pub fn new() -> Self {
        Self {
            private_data: &[],
            read_depths: ReadDepths::new(16, 16),
            retry_count: MAX_RETRIES,

            rnr_retry_count: MAX_RETRIES,
            rnr_timer: None,
            flow_control: true,
            shared_receive_queue: false,
            ece: None,
        }
    }

    /// Bytes for the peer. More than the transport carries is refused before the kernel is asked:
    ///
    /// | | connect | accept | reject |
    /// |---|---|---|---|
    /// | InfiniBand and RoCE, connected | 56 | 196 | 148 |
    /// | InfiniBand and RoCE, datagram | 180 | 136 | 136 |
    /// | iWARP | 251 | 251 | 251 |
    ///
    /// With an InfiniBand address, connect carries 36 more, where the kernel otherwise has a header. Their
    /// first byte must be 0, and if the second starts with 4 or 6 they are taken for IP addresses.
    pub fn private_data(self, private_data: &'a [u8]) -> Self {
        Self { private_data, ..self }
    }

    /// Reads and atomics in flight. They are lowered to what the device allows and, when accepting,
    /// to what the client offered.
    pub fn read_depths(self, read_depths: ReadDepths) -> Self {
        Self { read_depths, ..self }
    }

    /// Resends after a timeout, at most 7. The client's value holds for both ends.
    pub fn retry_count(self, count: u8) -> Self {
        Self { retry_count: count.min(MAX_RETRIES), ..self }
    }

    /// How often the *peer* resends when this end has no receive posted. 7 or more means without end.
    pub fn rnr_retry_count(self, count: u8) -> Self {
        Self { rnr_retry_count: count.min(MAX_RETRIES), ..self }
    }

    /// How long the peer waits before such a resend, rounded up to a step between 10 µs and 655 ms.
    /// The kernel's default is 655 ms.
    #[doc(alias = "min_rnr_timer")]
    pub fn rnr_delay(self, delay: Duration) -> Self {
        Self { rnr_timer: Some(rnr_timer_code(delay)), ..self }
    }

    /// Whether the device does end-to-end flow control. On by default.
    pub fn flow_control(self, flow_control: bool) -> Self {
        Self { flow_control, ..self }
    }

    /// Tells the peer that the queue pair has a shared receive queue. Only the `_manual` calls need it.
    pub fn shared_receive_queue(self, shared_receive_queue: bool) -> Self {
        Self { shared_receive_queue, ..self }
    }

    /// Vendor options to send in place of the queue pair's own. iWARP carries none.
    #[doc(alias = "rdma_set_local_ece")]
    pub fn ece(self, ece: Ece) -> Self {
        Self { ece: Some(ece), ..self }
    }

    pub(super) fn limited_to(self, limit: ReadDepths) -> Self {
        self.read_depths(self.read_depths.at_most(limit))
    }

    pub(super) fn for_queue_pair(self, qp: &impl QueuePair) -> Self {
        self.limited_to(qp.max_read_depths()).shared_receive_queue(qp.has_shared_receive_queue())
    }

    /// The private data must have passed [`check_private_data`](super::Identifier::check_private_data).
    pub(super) fn encode(&self, qp_number: u32, conn: &mut ConnParam, ece: &mut EceParam) {
        conn.qp_num = qp_number;
        conn.private_data[..self.private_data.len()].copy_from_slice(self.private_data);
        conn.private_data_len = self.private_data.len() as u8;
        conn.srq = self.shared_receive_queue.into();
        conn.responder_resources = self.read_depths.responder;
        conn.initiator_depth = self.read_depths.initiator;
        conn.flow_control = self.flow_control.into();
        conn.retry_count = self.retry_count;
        conn.rnr_retry_count = self.rnr_retry_count;
        conn.valid = 1;
        Ece { vendor_id: ece.vendor_id, options: ece.attr_mod } = self.ece.unwrap_or_default();
    }
}

impl Default for Params<'_> {
    fn default() -> Self {
        Self::new()
    }
}

/// Private data may be a secret, so only its length is shown.
impl fmt::Debug for Params<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Params")
            .field("private_data_len", &self.private_data.len())
            .field("read_depths", &self.read_depths)
            .field("retry_count", &self.retry_count)
            .field("rnr_retry_count", &self.rnr_retry_count)
            .field("rnr_timer", &self.rnr_timer)
            .field("flow_control", &self.flow_control)
            .field("shared_receive_queue", &self.shared_receive_queue)
            .field("ece", &self.ece)
            .finish()
    }
}

const MAX_RETRIES: u8 = 7;

/// Codes 1 to 31 stand for 10, 20, 30, 40, 60, 80, 120 µs and so on; 0 for the longest.
fn rnr_timer_code(delay: Duration) -> u8 {
    let micros = |code: u8| match code {
        1 => 10,
        _ => (2 + u64::from(code % 2)) * 10 * (1 << (code / 2 - 1)),
    };
    (1..=31).find(|&code| Duration::from_micros(micros(code)) >= delay).unwrap_or(0)
}

/// What the peer offered in its request or response. iWARP carries only the read depths.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct PeerParams {
    /// The number of the peer's queue pair.
    pub qp_number: u32,
    /// The most that *this* end may issue, and is asked to serve.
    pub read_depths: ReadDepths,
    /// Whether the driver tells those, or they are 0. On iWARP, erdma never does, nor irdma in a request.
    pub has_read_depths: bool,
    /// Resends after a timeout, for both ends. Only a request has it.
    pub retry_count: u8,
    /// How often this end is to resend when the peer has no receive posted.
    pub rnr_retry_count: u8,
    /// Whether the peer's device does end-to-end flow control.
    pub flow_control: bool,
    /// Whether the peer's queue pair has a shared receive queue.
    pub has_shared_receive_queue: bool,
    /// The peer's vendor options.
    #[doc(alias = "rdma_get_remote_ece")]
    pub ece: Option<Ece>,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn debug_shows_the_length_of_private_data_and_not_its_bytes() {
        let shown = |data| format!("{:?}", Params::new().private_data(data));
        assert_eq!(shown(b"secret"), shown(b"others"));
        assert!(shown(b"secret").contains("private_data_len: 6"));
    }

    #[test]
    fn a_delay_is_rounded_up_to_a_step_of_the_specification() {
        for (micros, code) in
            [(0, 1), (10, 1), (11, 2), (30, 3), (640, 12), (641, 13), (491_520, 31), (491_521, 0)]
        {
            assert_eq!(rnr_timer_code(Duration::from_micros(micros)), code, "{micros} µs");
        }
        assert_eq!(rnr_timer_code(Duration::MAX), 0);
    }
}
