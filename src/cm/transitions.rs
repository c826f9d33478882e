//! Moving a queue pair through its states, with three modifies a side.

use super::device::Transport;
use super::id::{CallInfo, Identifier};
use super::queue_pair::{Ece, QpAttributes, QpState, QpType, QueuePair, decode_attributes, mask};
use super::table::{InitAttributes, Phase, PreparedQp, Transitions};
use crate::ucma_abi::{InitQpAttr, QpAttr};
use crate::{Error, ErrorKind, Result};

const ATTRIBUTES: CallInfo = CallInfo {
    name: "get the queue pair's attributes",
    needs: "a device, and past INIT a handshake in progress",
};

impl Identifier {
    /// Whether the id's device is InfiniBand or RoCE, or iWARP.
    pub fn transport(&self) -> Result<Transport> {
        // The kernel gives a listener no queue pair attributes.
        let (phase, initial) = self.update(|state| (state.phase, state.initial));
        let has_partition = if phase == Phase::Listening {
            self.device()?;
            self.query_route(|route| route.ib_route[0].pkey != 0)?
        } else {
            u32::from(initial.map_or_else(|| self.initial(), Ok)?.mask) & mask::PKEY_INDEX != 0
        };
        Ok(Transport::with_partition(has_partition))
    }

    /// What to give `ibv_modify_qp` to reach `state`, for those who move their queue pair themselves.
    ///
    /// Before a client has its response, INIT grants the peer no access: apply INIT again afterwards.
    #[doc(alias = "rdma_init_qp_attr")]
    pub fn qp_attributes(&self, state: QpState) -> Result<QpAttributes> {
        let command = InitQpAttr { response: 0, id: self.handle.number, qp_state: state.as_raw() };
        let mut reply = self.execute(ATTRIBUTES, command)?;
        self.apply_type_of_service(&mut reply);
        Ok(decode_attributes(&reply))
    }

    /// The kernel gives a server the client's traffic class, whatever the server has set.
    fn apply_type_of_service(&self, attributes: &mut QpAttr) {
        if self.record.is_child
            && attributes.ah_attr.is_global != 0
            && let Some(value) = self.update(|state| state.type_of_service)
        {
            attributes.ah_attr.grh.traffic_class = value;
        }
    }

    /// Makes a new queue pair ready for receives to be posted, so that the peer's first message
    /// finds one. A datagram queue pair becomes ready to send as well.
    ///
    /// Connecting and accepting do this themselves if it was not done.
    #[doc(alias = "rdma_create_qp")]
    pub fn prepare(&self, mut qp: impl QueuePair) -> Result<()> {
        let init = match self.update(|state| {
            (
                state.phase,
                state.transitions.as_ref().map(|transitions| decode_attributes(&transitions.init.reply)),
            )
        }) {
            (_, Some(init)) => init,
            (Phase::Requested, None) if self.qp_type() != QpType::UnreliableDatagram => {
                self.qp_attributes(QpState::Init).map_err(|error| self.request_error(error))?
            }
            _ => {
                let InitAttributes { mask, qkey, pkey_index, port_num } = self.initial()?;
                QpAttributes {
                    mask: mask.into(),
                    qkey,
                    pkey_index,
                    port_num,
                    ..QpAttributes::state_only(QpState::Init)
                }
            }
        };
        self.initialise(&mut qp, &init)
    }

    fn initialise(&self, qp: &mut impl QueuePair, init: &QpAttributes) -> Result<()> {
        self.apply_peer_ece(qp)?;
        self.modify(qp, init)?;
        if self.qp_type() == QpType::UnreliableDatagram {
            self.modify(qp, &QpAttributes::state_only(QpState::ReadyToReceive))?;
            let send = QpAttributes::state_only(QpState::ReadyToSend);
            self.modify(qp, &QpAttributes { mask: send.mask | mask::SQ_PSN, ..send })?;
        }
        let QpAttributes { access_flags, pkey_index, port_num, .. } = *init;
        let prepared = PreparedQp { number: qp.number(), access_flags, pkey_index, port_num };
        self.update(|state| state.prepared = Some(prepared));
        Ok(())
    }

    fn prepared(&self, qp: &impl QueuePair) -> Option<PreparedQp> {
        self.update(|state| state.prepared).filter(|prepared| prepared.number == qp.number())
    }

    pub(super) fn ensure_prepared(&self, qp: &mut impl QueuePair) -> Result<()> {
        // A datagram queue pair may have been prepared through another id, and serves them all.
        let is_shared = self.qp_type() == QpType::UnreliableDatagram && qp.is_ready_to_send();
        if is_shared || self.prepared(qp).is_some() { Ok(()) } else { self.prepare(qp) }
    }

    /// The moves that a request has settled, with one system call or none.
    pub(super) fn transitions(&self) -> Result<Box<Transitions>> {
        if let Some(transitions) = self.update(|state| state.transitions.take()) {
            return Ok(transitions);
        }
        let mut transitions = Transitions::boxed(self.handle.number);
        self.ask_transitions(&mut transitions)?;
        Ok(transitions)
    }

    pub(super) fn ask_transitions(&self, transitions: &mut Transitions) -> Result<()> {
        match self.file(ATTRIBUTES)?.batch([
            transitions.init.call(),
            transitions.receive.call(),
            transitions.send.call(),
        ]) {
            Ok(3) => {
                self.learn_initial(&transitions.init.reply);
                Ok(())
            }
            // The handshake died between two of the commands.
            Ok(_) => Err(self.wrong_state(ATTRIBUTES)),
            Err(errno) => Err(self.error(ATTRIBUTES, errno)),
        }
    }

    /// Takes a connected queue pair to RTS.
    pub(super) fn make_ready(&self, qp: &mut impl QueuePair, transitions: &mut Transitions) -> Result<()> {
        let (init, receive) = (&transitions.init.reply, &mut transitions.receive.reply);
        match self.prepared(qp) {
            None => self.initialise(qp, &decode_attributes(init))?,
            Some(prepared) => {
                if !self.record.is_child {
                    self.apply_peer_ece(qp)?;
                }
                if (prepared.pkey_index, prepared.port_num) != (init.pkey_index, init.port_num) {
                    // The path lies in another partition than the interface, or leaves by another port.
                    self.modify(qp, &decode_attributes(init))?;
                } else if prepared.access_flags != init.qp_access_flags {
                    // The move to RTR may set access too, which saves librdmacm's second INIT.
                    receive.qp_attr_mask |= mask::ACCESS_FLAGS;
                    receive.qp_access_flags = init.qp_access_flags;
                }
            }
        }
        self.apply_type_of_service(receive);
        self.modify(qp, &decode_attributes(receive))?;
        self.modify(qp, &decode_attributes(&transitions.send.reply))
    }

    /// Options only mean something between devices of one vendor; otherwise they are cleared.
    fn apply_peer_ece(&self, qp: &mut impl QueuePair) -> Result<()> {
        // A server that answers without options has declined the client's.
        let peer = self.update(|state| state.peer_ece.or(state.has_response.then(Ece::default)));
        let Some(peer) = peer else { return Ok(()) };
        let Some(local) = qp.ece() else { return Ok(()) };
        let agreed = if peer.vendor_id == local.vendor_id { peer } else { Ece::new(local.vendor_id, 0) };
        match qp.set_ece(agreed).map_err(|error| Error::io("set the queue pair's vendor options", error)) {
            // mlx5 offers options even if its firmware has none. A server then answers without.
            Err(error) if error.kind() == ErrorKind::Unsupported => {
                self.update(|state| state.peer_ece = None);
                Ok(())
            }
            outcome => outcome.map_err(|error| self.addressed(error)),
        }
    }

    #[inline(always)]
    pub(super) fn modify(&self, qp: &mut impl QueuePair, attributes: &QpAttributes) -> Result<()> {
        trace!(id = self.key().0, qp = qp.number(), state = ?attributes.state, "modify");
        qp.modify(attributes).map_err(|error| self.addressed(Error::io("modify the queue pair", error)))
    }

    fn initial(&self) -> Result<InitAttributes> {
        if let Some(initial) = self.update(|state| state.initial) {
            return Ok(initial);
        }
        let command = InitQpAttr { response: 0, id: self.handle.number, qp_state: QpState::Init.as_raw() };
        let reply = self.execute(ATTRIBUTES, command).map_err(|error| self.request_error(error))?;
        Ok(self.learn_initial(&reply))
    }

    pub(super) fn learn_initial(&self, reply: &QpAttr) -> InitAttributes {
        self.update(|state| *state.initial.insert(InitAttributes::of(reply)))
    }
}

impl InitAttributes {
    pub(super) fn of(reply: &QpAttr) -> Self {
        let QpAttr { qp_attr_mask, qkey, pkey_index, port_num, .. } = *reply;
        Self { mask: (qp_attr_mask & mask::PUBLIC) as u8, qkey, pkey_index, port_num }
    }
}
