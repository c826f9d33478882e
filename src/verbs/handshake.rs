//! A queue pair's part in a handshake: its vendor options, and how the connection manager drives it.

use std::io;
use std::ops::{Deref, RangeInclusive};

use super::{QueuePair, attributes, diagnosis, sys};
use crate::Result;
use crate::cm::{self, Ece, QpAttributes, QpState, ReadDepths};

impl QueuePair {
    /// The vendor options that it offers, if its device has any.
    #[doc(alias = "ibv_query_ece")]
    pub fn ece(&self) -> Option<Ece> {
        let query = self.device().library_if_ours()?.ibv_query_ece?;
        // SAFETY: the queue pair is alive, and the struct is the one that the call fills.
        attributes::query_ece(|raw| unsafe { query(self.raw(), raw) })
    }

    /// Takes the peer's vendor options.
    #[doc(alias = "ibv_set_ece")]
    pub fn set_ece(&self, peer: Ece) -> Result<()> {
        const SET: &str = "set the vendor options";
        let mut raw = attributes::ece_to_raw(peer);
        let set = self.device().library(SET)?.ibv_set_ece;
        // SAFETY: the queue pair is alive, and the struct is the one that the call takes.
        let code = set.map_or(libc::EOPNOTSUPP, |set| unsafe { set(self.raw(), &mut raw) });
        sys::check(code).map_err(|errno| diagnosis::explain(SET, errno))
    }
}

/// A queue pair that resends by rules of its own, whatever the handshake has told the peer.
pub(crate) struct Resending<'a> {
    pub qp: &'a QueuePair,
    pub retries: RangeInclusive<u8>,
    /// The least exponent of the wait for an acknowledgement.
    pub least_timeout: u8,
}

impl Resending<'_> {
    fn adjust(&self, attributes: &QpAttributes) -> Result<()> {
        let retry_cnt = attributes.retry_cnt.clamp(*self.retries.start(), *self.retries.end());
        self.qp.modify(&QpAttributes {
            retry_cnt,
            timeout: attributes.timeout.max(self.least_timeout),
            ..*attributes
        })
    }
}

impl Deref for Resending<'_> {
    type Target = QueuePair;

    fn deref(&self) -> &QueuePair {
        self.qp
    }
}

macro_rules! drive_by_connection_manager {
    ($($implementor:ty: $modify:path),*) => {$(
        impl cm::QueuePair for $implementor {
            fn number(&self) -> u32 {
                QueuePair::number(self)
            }

            fn modify(&mut self, attributes: &QpAttributes) -> io::Result<()> {
                Ok($modify(self, attributes)?)
            }

            fn has_shared_receive_queue(&self) -> bool {
                self.shared_receive_queue().is_some()
            }

            fn is_ready_to_send(&self) -> bool {
                self.last_state() == QpState::ReadyToSend.as_raw()
            }

            fn max_read_depths(&self) -> ReadDepths {
                self.device().limits().read_depths
            }

            fn ece(&self) -> Option<Ece> {
                QueuePair::ece(self)
            }

            fn set_ece(&mut self, peer: Ece) -> io::Result<()> {
                Ok(QueuePair::set_ece(self, peer)?)
            }
        }
    )*};
}
drive_by_connection_manager!(QueuePair: QueuePair::modify, &QueuePair: QueuePair::modify, Resending<'_>: Resending::adjust);
