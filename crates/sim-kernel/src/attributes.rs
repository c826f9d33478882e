//! What a handshake has settled: the path, and the attributes for each move of a queue pair.

use libc::EINVAL;
use ucma::cm::QpState;
use ucma::internal::abi::{Errno, PRIMARY_PATH, PathReply, QpAttr};
use zerocopy::FromZeros;

use crate::stage::Stage::*;
use crate::state::State;

const REMOTE_WRITE: u32 = 2;
const REMOTE_READ_AND_ATOMIC: u32 = 12;
const MTU_1024: u32 = 3;

impl State {
    pub(crate) fn qp_attributes(&self, handle: u32, qp_state: u32) -> Result<QpAttr, Errno> {
        let id = &self.ids[handle];
        let has_peer = matches!(id.stage, RequestReceived | ResponseSent | ResponseReceived | Established);
        let is_over = matches!(id.stage, DisconnectSent | DisconnectReceived | TimeWait | Ended);
        let is_iwarp = self.is_iwarp(handle);
        let qp_attr_mask = match QpState::from_raw(qp_state) {
            _ if id.device.is_none() => return Err(EINVAL),
            _ if id.is_datagram => 0x71,
            Some(QpState::Init | QpState::ReadyToReceive) if is_iwarp => 0x29,
            Some(QpState::ReadyToSend) if is_iwarp => 0x20,
            Some(QpState::Init) if !is_over => 0x39,
            Some(QpState::ReadyToReceive) if has_peer => 0x12_9181,
            Some(QpState::ReadyToSend) if has_peer => 0x1_2e01,
            _ => return Err(EINVAL),
        };
        let request = if id.is_child { id.theirs } else { id.ours };
        let mut attributes = QpAttr {
            qp_attr_mask,
            qp_state,
            port_num: 1,
            path_mtu: MTU_1024,
            qp_access_flags: match (has_peer, id.theirs.initiator) {
                (false, _) => 0,
                (true, 0) => REMOTE_WRITE,
                (true, _) => REMOTE_WRITE | REMOTE_READ_AND_ATOMIC,
            },
            dest_qp_num: id.theirs.qp,
            sq_psn: id.psn(),
            rq_psn: id.psn(),
            max_rd_atomic: id.theirs.responder,
            max_dest_rd_atomic: id.theirs.initiator,
            timeout: id.ack_timeout,
            retry_cnt: request.retries,
            rnr_retry: id.theirs.rnr_retries,
            ..FromZeros::new_zeroed()
        };
        if let Some(peer) = id.peer_device {
            attributes.ah_attr.grh.dgid = self.devices[peer].gid();
            (attributes.ah_attr.is_global, attributes.ah_attr.port_num) = (1, 1);
        }
        Ok(attributes)
    }

    pub(crate) fn paths(&self, handle: u32) -> PathReply {
        let (id, mut reply) = (&self.ids[handle], PathReply::new_zeroed());
        let has_route = id.stage != AddressResolved && !self.is_iwarp(handle);
        if let Some((own, peer)) = id.device.zip(id.peer_device).filter(|_| has_route) {
            let path = &mut reply.path_data[0];
            (reply.num_paths, path.flags) = (1, PRIMARY_PATH);
            path.path_rec[8..24].copy_from_slice(&self.devices[peer].gid());
            path.path_rec[24..40].copy_from_slice(&self.devices[own].gid());
            // The packet lifetime.
            path.path_rec[56] = id.ack_timeout.saturating_sub(1);
        }
        reply
    }
}
