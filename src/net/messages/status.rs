//! What a `Connection` tells of itself.

use super::state::Messages;
use crate::Result;
use crate::cm::ReadDepths;
use crate::net::config::Protocol;
use crate::net::conn::{Conn, State, Wait};
use crate::net::proto::messages::{PeerEnd, TRAILER};
use crate::net::reactor::Interest;
use crate::net::stats::ConnectionLimits;

const USE: &str = "use the connection";

impl Conn<Messages> {
    pub fn protocol(&self) -> Protocol {
        self.enter(USE).map_or(Protocol::Plain, |state| state.traffic.protocol())
    }

    pub fn limits(&self) -> ConnectionLimits {
        let (terms, max_inline) = self.enter(USE).map_or((None, 0), |state| {
            (state.traffic.machine.as_ref().map(|machine| *machine.theirs()), state.traffic.max_inline)
        });
        let (ours, peer) = (self.config.params.read_depths, self.info.peer_params);
        let theirs = if peer.has_read_depths { peer.read_depths } else { ours };
        ConnectionLimits {
            max_message_size: terms.map(|terms| terms.max_message as usize),
            peer_buffer_size: terms.map(|terms| terms.buffer_size as usize - TRAILER),
            window: terms.map(|terms| terms.window),
            max_inline: max_inline.saturating_sub(if terms.is_some() { TRAILER } else { 0 }),
            queue_depth: self.config.send_depth(),
            read_depths: ReadDepths {
                initiator: ours.initiator.min(theirs.initiator),
                responder: ours.responder.min(theirs.responder),
            },
        }
    }

    pub async fn closed(&self) -> Result<()> {
        let check = |state: &mut State<Messages>| match state.has_ended() {
            true => Some(state.breakage(USE, &self.config)),
            false => {
                (state.traffic.peer_end() == PeerEnd::Everything && state.may_report_end()).then_some(None)
            }
        };
        let failure = self.until(Wait { timeout: None, ..self.wait(USE, Interest::END) }, check).await?;
        failure.map_or(Ok(()), |error| Err(self.report(error)))
    }
}
