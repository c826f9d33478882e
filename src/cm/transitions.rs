//! Moving a queue pair through its states, with three modifies a side.

use super::attributes::mask;
use super::decode::attributes;
use super::identifier::Operation;
use super::record::Phase;
use super::{Ece, Identifier, QpAttributes, QpState, QpType, QueuePair, Transport};
use crate::ucma_abi::{Exchange, InitQpAttr, QpAttr};
use crate::{Error, Result};

const ATTRIBUTES: Operation = Operation {
    name: "get the queue pair's attributes",
    needs: "a device, and past INIT a handshake in progress",
};

/// The move to INIT before there is a handshake. It never changes, so it is kept, in few bytes.
#[derive(Clone, Copy, Debug)]
pub(super) struct Initial {
    mask: u32,
    qkey: u32,
    pkey_index: u16,
    port_num: u8,
}

/// The queue pair that [`Identifier::prepare`] moved, and the access that it granted.
#[derive(Clone, Copy, Debug)]
pub(super) struct Prepared {
    number: u32,
    access_flags: u32,
}

/// All three moves of a connected queue pair, as the queries that the kernel answers in place.
#[derive(Debug)]
pub(super) struct Plan {
    pub init: Exchange<InitQpAttr>,
    pub receive: Exchange<InitQpAttr>,
    pub send: Exchange<InitQpAttr>,
}

impl Plan {
    pub fn unanswered(id: u32) -> Box<Self> {
        Box::write(
            Box::new_uninit(),
            Self {
                init: attribute_query(id, QpState::Init),
                receive: attribute_query(id, QpState::ReadyToReceive),
                send: attribute_query(id, QpState::ReadyToSend),
            },
        )
    }
}

#[inline]
pub(super) fn attribute_query(id: u32, state: QpState) -> Exchange<InitQpAttr> {
    Exchange::new(InitQpAttr { response: 0, id, qp_state: state.as_raw() })
}

impl Identifier {
    /// Whether the id's device is InfiniBand or RoCE, or iWARP.
    pub fn transport(&self) -> Result<Transport> {
        // Only InfiniBand has partitions. The kernel gives a listener no queue pair attributes.
        let has_partition = if self.phase() == Phase::Listening {
            self.device()?;
            self.query_route(|route, _| route.ib_route[0].pkey != 0)?
        } else {
            self.initial()?.mask & mask::PKEY_INDEX != 0
        };
        Ok(if has_partition { Transport::InfiniBand } else { Transport::Iwarp })
    }

    /// What to give `ibv_modify_qp` to reach `state`, for those who move their queue pair themselves.
    ///
    /// Before a client has its response, INIT grants the peer no access: apply INIT again afterwards.
    #[doc(alias = "rdma_init_qp_attr")]
    pub fn qp_attributes(&self, state: QpState) -> Result<QpAttributes> {
        let command = InitQpAttr { response: 0, id: self.handle.number, qp_state: state.as_raw() };
        self.execute(ATTRIBUTES, command).map(|reply| attributes(&reply))
    }

    /// Makes a new queue pair ready for receives to be posted, so that the peer's first message
    /// finds one. A datagram queue pair becomes ready to send as well.
    ///
    /// Connecting and accepting do this themselves if it was not done.
    #[doc(alias = "rdma_create_qp")]
    pub fn prepare(&self, mut qp: impl QueuePair) -> Result<()> {
        let init = match self
            .update(|state| (state.phase, state.plan.as_ref().map(|plan| attributes(&plan.init.reply))))
        {
            (_, Some(init)) => init,
            (Phase::Requested, None) if self.qp_type() != QpType::UnreliableDatagram => {
                self.qp_attributes(QpState::Init).map_err(|error| self.request_error(error))?
            }
            _ => {
                let Initial { mask, qkey, pkey_index, port_num } = self.initial()?;
                QpAttributes { mask, qkey, pkey_index, port_num, ..QpAttributes::state_only(QpState::Init) }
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
        let prepared = Prepared { number: qp.number(), access_flags: init.access_flags };
        self.update(|state| state.prepared = Some(prepared));
        Ok(())
    }

    fn prepared(&self, qp: &impl QueuePair) -> Option<Prepared> {
        self.update(|state| state.prepared).filter(|prepared| prepared.number == qp.number())
    }

    pub(super) fn ensure_prepared(&self, qp: &mut impl QueuePair) -> Result<()> {
        // A datagram queue pair may have been prepared through another id, and serves them all.
        let is_shared = self.qp_type() == QpType::UnreliableDatagram && qp.is_ready_to_send();
        if is_shared || self.prepared(qp).is_some() { Ok(()) } else { self.prepare(qp) }
    }

    /// The moves that the handshake has settled, with one system call or none.
    pub(super) fn plan(&self) -> Result<Box<Plan>> {
        if let Some(plan) = self.update(|state| state.plan.take()) {
            return Ok(plan);
        }
        let mut plan = Plan::unanswered(self.handle.number);
        match self.link(ATTRIBUTES)?.batch(&mut [plan.init.call(), plan.receive.call(), plan.send.call()]) {
            Ok(3) => {
                self.learn_initial(&plan.init.reply);
                Ok(plan)
            }
            // The handshake died between two of the commands.
            Ok(_) => Err(self.wrong_state(ATTRIBUTES)),
            Err(errno) => Err(self.error(ATTRIBUTES, errno)),
        }
    }

    /// Takes a connected queue pair to RTS.
    pub(super) fn make_ready(&self, qp: &mut impl QueuePair, plan: &mut Plan) -> Result<()> {
        let (init, receive) = (&plan.init.reply, &mut plan.receive.reply);
        match self.prepared(qp) {
            None => self.initialise(qp, &attributes(init))?,
            Some(prepared) => {
                if !self.record.is_child {
                    self.apply_peer_ece(qp)?;
                }
                // The move to RTR may set access too, which saves librdmacm's second INIT.
                if prepared.access_flags != init.qp_access_flags {
                    receive.qp_attr_mask |= mask::ACCESS_FLAGS;
                    receive.qp_access_flags = init.qp_access_flags;
                }
            }
        }
        self.modify(qp, &attributes(receive))?;
        self.modify(qp, &attributes(&plan.send.reply))
    }

    /// Options only mean something between devices of one vendor; otherwise they are cleared.
    fn apply_peer_ece(&self, qp: &mut impl QueuePair) -> Result<()> {
        // A server that answers without options has declined the client's.
        let peer = self.update(|state| state.peer_ece.or(state.has_response.then(Ece::default)));
        let Some(peer) = peer else { return Ok(()) };
        let Some(local) = qp.ece() else { return Ok(()) };
        let agreed = if peer.vendor_id == local.vendor_id { peer } else { Ece::new(local.vendor_id, 0) };
        qp.set_ece(agreed)
            .map_err(|error| self.addressed(Error::io("set the queue pair's vendor options", error)))
    }

    pub(super) fn modify(&self, qp: &mut impl QueuePair, attributes: &QpAttributes) -> Result<()> {
        trace!(id = self.key().0, qp = qp.number(), state = ?attributes.state, "modify");
        qp.modify(attributes).map_err(|error| self.addressed(Error::io("modify the queue pair", error)))
    }

    fn initial(&self) -> Result<Initial> {
        if let Some(initial) = self.update(|state| state.initial) {
            return Ok(initial);
        }
        let command = InitQpAttr { response: 0, id: self.handle.number, qp_state: QpState::Init.as_raw() };
        let reply = self.execute(ATTRIBUTES, command).map_err(|error| self.request_error(error))?;
        Ok(self.learn_initial(&reply))
    }

    pub(super) fn learn_initial(&self, reply: &QpAttr) -> Initial {
        let QpAttr { qp_attr_mask, qkey, pkey_index, port_num, .. } = *reply;
        let mask = qp_attr_mask & mask::PUBLIC;
        self.update(|state| *state.initial.insert(Initial { mask, qkey, pkey_index, port_num }))
    }
}
