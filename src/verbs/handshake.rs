//! A queue pair's part in a handshake: its vendor options, and how the connection manager drives it.

use std::io;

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

macro_rules! drive_by_connection_manager {
    ($($implementor:ty),*) => {$(
        impl cm::QueuePair for $implementor {
            fn number(&self) -> u32 {
                QueuePair::number(self)
            }

            fn modify(&mut self, attributes: &QpAttributes) -> io::Result<()> {
                Ok(QueuePair::modify(self, attributes)?)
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
drive_by_connection_manager!(QueuePair, &QueuePair);
