//! An id's addresses and device.

use super::identifier::Operation;
use super::record::{Names, Phase};
use super::transitions::Plan;
use super::{DevicePort, Identifier, QpType};
use crate::ucma_abi::{Exchange, QueryAddr, QueryRoute, RouteReply, decode_sockaddr, is_infiniband, query};
use crate::{Address, Result};

const QUERY: Operation = Operation { name: "query the id", needs: "an id of this channel" };

/// Index 0 is valid, and kernels before 5.8 leave the field as they find it.
const NO_INDEX: u32 = u32::MAX;

#[inline]
pub(super) fn route_query(id: u32) -> Exchange<QueryRoute> {
    let mut exchange = Exchange::new(QueryRoute { response: 0, id, option: 0 });
    exchange.reply.ibdev_index = NO_INDEX;
    exchange
}

impl Identifier {
    /// The local address, with the port that the kernel picked.
    #[doc(alias = "rdma_get_local_addr")]
    pub fn local_addr(&self) -> Result<Address> {
        let operation = Operation { name: "get the local address", needs: "a bound or resolved id" };
        self.name(|names| names.local)?.ok_or_else(|| self.wrong_state(operation))
    }

    /// The peer's address.
    #[doc(alias = "rdma_get_peer_addr")]
    pub fn peer_addr(&self) -> Result<Address> {
        let operation = Operation { name: "get the peer's address", needs: "a resolved id or a request" };
        self.name(|names| names.peer)?.ok_or_else(|| self.wrong_state(operation))
    }

    /// The device and port, on which the id's queue pair has to be created.
    pub fn device(&self) -> Result<DevicePort> {
        let needs = "a resolved id, a request, or one bound to the address of an RDMA device";
        self.name(|names| names.device)?
            .ok_or_else(|| self.wrong_state(Operation { name: "get the device", needs }))
    }

    fn name<T>(&self, pick: impl Fn(&Names) -> T) -> Result<T> {
        match self.update(|state| state.names_are_settled.then(|| pick(&state.names))) {
            Some(name) => Ok(name),
            None => self.query_route(|_, names| pick(names)),
        }
    }

    /// Asks the kernel. A request's first query also fetches all its queue pair attributes.
    pub(super) fn query_route<T>(&self, read: impl FnOnce(&RouteReply, &Names) -> T) -> Result<T> {
        let id = self.handle.number;
        let (phase, is_settled) = self.update(|state| (state.phase, state.names_are_settled));
        let mut route = route_query(id);
        if phase == Phase::Requested && !is_settled && self.qp_type() != QpType::UnreliableDatagram {
            let mut plan = Plan::unanswered(id);
            let calls = &mut [route.call(), plan.init.call(), plan.receive.call(), plan.send.call()];
            // Fewer means that the client has left, which accepting will find out and report.
            if self.link(QUERY)?.batch(calls).map_err(|errno| self.error(QUERY, errno))? == 4 {
                self.learn_initial(&plan.init.reply);
                self.update(|state| state.plan = Some(plan));
            }
        } else {
            self.call(QUERY, route.call())?;
        }
        Ok(read(&route.reply, &self.learn_names(&route.reply, phase >= Phase::AddressResolved)?))
    }

    /// `is_final` must have held before the query: until then, resolving may change every name.
    pub(super) fn learn_names(&self, route: &RouteReply, is_final: bool) -> Result<Names> {
        let (local, peer) = if is_infiniband(&route.src_addr) {
            let whole =
                self.execute(QUERY, QueryAddr { response: 0, id: self.handle.number, option: query::ADDR })?;
            (decode_sockaddr(&whole.src_addr), decode_sockaddr(&whole.dst_addr))
        } else {
            (decode_sockaddr(&route.src_addr), decode_sockaddr(&route.dst_addr))
        };
        // A GUID can be 0, so it is the port that tells whether there is a device.
        let device = (route.port_num != 0).then(|| DevicePort {
            index: route.ibdev_index,
            has_index: route.ibdev_index != NO_INDEX,
            guid: route.node_guid.get(),
            port: route.port_num,
        });
        // Binding gives the peer's address a family and nothing else.
        let names = Names { local, peer: peer.filter(|peer| !peer.is_unspecified()), device };
        if is_final {
            self.update(|state| (state.names, state.names_are_settled) = (names, true));
        }
        Ok(names)
    }
}
