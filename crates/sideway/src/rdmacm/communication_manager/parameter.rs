//! What an end offers in a handshake.

use ucma::cm::{Params, ReadDepths};

/// The argument of [`connect`](super::Identifier::connect) and [`accept`](super::Identifier::accept).
///
/// As in sideway, [`new`](Self::new) and [`default`](Self::default) differ.
#[derive(Clone, Debug)]
pub struct ConnectionParameter {
    pub(super) qp_number: u32,
    pub(super) read_depths: ReadDepths,
    retry_count: u8,
    rnr_retry_count: u8,
    private_data: Vec<u8>,
}

impl Default for ConnectionParameter {
    /// Read depths of 1, and 7 retries of both kinds.
    fn default() -> Self {
        Self { read_depths: ReadDepths::new(1, 1), retry_count: 7, rnr_retry_count: 7, ..Self::new() }
    }
}

/// Its private data, so that [`reject`](super::Identifier::reject) takes it as sideway's main branch does.
impl AsRef<[u8]> for ConnectionParameter {
    fn as_ref(&self) -> &[u8] {
        &self.private_data
    }
}

impl ConnectionParameter {
    /// All zeros: no RDMA reads and no retries.
    pub fn new() -> Self {
        Self {
            qp_number: 0,
            read_depths: ReadDepths::new(0, 0),
            retry_count: 0,
            rnr_retry_count: 0,
            private_data: Vec::new(),
        }
    }

    /// The number of this end's queue pair.
    pub fn setup_qp_number(&mut self, qp_number: u32) -> &mut Self {
        self.qp_number = qp_number;
        self
    }

    /// Bytes for the peer's [`Event::private_data`](super::Event::private_data). An addition.
    ///
    /// More than [the transport carries](Params::private_data) makes connecting or accepting fail,
    /// after which it can be tried again.
    pub fn setup_private_data(&mut self, private_data: &[u8]) -> &mut Self {
        self.private_data = private_data.to_vec();
        self
    }

    /// How many reads and atomics this end may have in flight. An addition.
    ///
    /// It is lowered to what the device allows.
    pub fn setup_initiator_depth(&mut self, depth: u8) -> &mut Self {
        self.read_depths.initiator = depth;
        self
    }

    /// How many reads and atomics this end serves at once. An addition.
    ///
    /// It is lowered to what the device allows. A server's queue pair starts with what the client asked
    /// for, so a server that grants another number sets that in its queue pair's attributes too.
    pub fn setup_responder_resources(&mut self, depth: u8) -> &mut Self {
        self.read_depths.responder = depth;
        self
    }

    /// Resends after a timeout, at most 7. The client's value holds for both ends. An addition.
    pub fn setup_retry_count(&mut self, count: u8) -> &mut Self {
        self.retry_count = count;
        self
    }

    /// How often the *peer* resends when this end has no receive posted. 7 or more means without end.
    /// An addition.
    pub fn setup_rnr_retry_count(&mut self, count: u8) -> &mut Self {
        self.rnr_retry_count = count;
        self
    }

    pub(super) fn to_params(&self, limit: ReadDepths) -> Params<'_> {
        let ReadDepths { initiator, responder, .. } = self.read_depths;
        Params::new()
            .private_data(&self.private_data)
            .read_depths(ReadDepths::new(initiator.min(limit.initiator), responder.min(limit.responder)))
            .retry_count(self.retry_count)
            .rnr_retry_count(self.rnr_retry_count)
            .flow_control(false)
    }
}
