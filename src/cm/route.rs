//! An id's route: its addresses, its device, and the paths between the two ports.

use std::fmt;
use std::net::Ipv6Addr;

use zerocopy::byteorder::big_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::device::{DevicePort, route_query};
use super::id::{CallInfo, Identifier};
use super::queue_pair::QpType;
use super::table::{Endpoints, InitAttributes, Phase, Transitions};
use crate::ucma_abi::{
    Exchange, PRIMARY_PATH, PathData, QueryAddr, QueryPath, QueryRoute, RouteReply, decode_sockaddr,
    is_infiniband, option, query,
};
use crate::{Address, Result};

const QUERY: CallInfo = CallInfo { name: "query the id", needs: "an id of this channel" };

impl Identifier {
    /// The local address, with the port that the kernel picked.
    #[doc(alias = "rdma_get_local_addr")]
    pub fn local_addr(&self) -> Result<Address> {
        let operation = CallInfo { name: "get the local address", needs: "a bound or resolved id" };
        self.endpoint(|endpoints| endpoints.local)?.ok_or_else(|| self.wrong_state(operation))
    }

    /// The peer's address.
    #[doc(alias = "rdma_get_peer_addr")]
    pub fn peer_addr(&self) -> Result<Address> {
        let operation = CallInfo { name: "get the peer's address", needs: "a resolved id or a request" };
        self.endpoint(|endpoints| endpoints.peer)?.ok_or_else(|| self.wrong_state(operation))
    }

    /// The device and port, on which the id's queue pair has to be created.
    pub fn device(&self) -> Result<DevicePort> {
        let needs = "a resolved id, a request, or one bound to the address of an RDMA device";
        self.endpoint(|endpoints| endpoints.device)?
            .ok_or_else(|| self.wrong_state(CallInfo { name: "get the device", needs }))
    }

    /// The primary path and any alternate. There are none before the route is resolved, nor on iWARP.
    pub fn paths(&self) -> Result<Vec<PathRecord>> {
        let operation = CallInfo { name: "query the paths", needs: "an id of this channel" };
        let reply =
            self.execute(operation, QueryPath { response: 0, id: self.handle.number, option: query::PATH })?;
        let paths = reply.path_data.iter().take(reply.num_paths as usize);
        Ok(paths.map(|path| PathRecord::from_bytes(path.path_rec)).collect())
    }

    /// Gives the id its path, in place of [`resolve_route`](Self::resolve_route). It raises
    /// [`RouteResolved`](super::EventKind::RouteResolved).
    #[doc(alias = "RDMA_OPTION_IB_PATH")]
    pub fn set_path(&self, path: &PathRecord) -> Result<()> {
        let operation = CallInfo { name: "set the path", needs: "a resolved address on InfiniBand or RoCE" };
        let data = PathData { flags: PRIMARY_PATH, reserved: 0, path_rec: path.to_bytes() };
        self.set_option(operation, option::IB_PATH, data.as_bytes())
    }

    fn endpoint<T>(&self, pick: impl Fn(&Endpoints) -> T) -> Result<T> {
        if let Some(known) = self.update(|state| state.has_final_endpoints.then(|| pick(&state.endpoints))) {
            return Ok(known);
        }
        let mut route = route_query(self.handle.number);
        let (phase, _) = self.ask_route(&mut route)?;
        let endpoints = self.decode_endpoints(&route.reply)?;
        if phase >= Phase::AddressResolved {
            self.learn_endpoints(endpoints);
        }
        Ok(pick(&endpoints))
    }

    /// Lends the kernel's own answer. What it tells is kept as if a getter had asked.
    #[inline]
    pub(crate) fn query_route<T>(&self, read: impl FnOnce(&RouteReply) -> T) -> Result<T> {
        let mut route = route_query(self.handle.number);
        let (phase, is_known) = self.ask_route(&mut route)?;
        if phase >= Phase::AddressResolved && !is_known {
            self.learn_endpoints(self.decode_endpoints(&route.reply)?);
        }
        Ok(read(&route.reply))
    }

    /// Returns the phase before the query, and whether the endpoints were known by then. A request's first
    /// query also fetches all its queue pair attributes.
    fn ask_route(&self, route: &mut Exchange<QueryRoute>) -> Result<(Phase, bool)> {
        let id = self.handle.number;
        let (phase, is_settled) = self.update(|state| (state.phase, state.has_final_endpoints));
        if phase == Phase::Requested && !is_settled && self.qp_type() != QpType::UnreliableDatagram {
            let mut transitions = Transitions::boxed(id);
            let calls =
                [route.call(), transitions.init.call(), transitions.receive.call(), transitions.send.call()];
            // Fewer means that the client has left, which accepting will find out and report.
            if self.file(QUERY)?.batch(calls).map_err(|errno| self.error(QUERY, errno))? == 4 {
                self.update(|state| {
                    state.initial = Some(InitAttributes::of(&transitions.init.reply));
                    state.transitions = Some(transitions);
                });
            }
        } else {
            self.call(QUERY, route.call())?;
        }
        Ok((phase, is_settled))
    }

    /// They must come from a query made after the address was resolved: until then, all of them may change.
    #[inline]
    pub(super) fn learn_endpoints(&self, endpoints: Endpoints) {
        self.update(|state| (state.endpoints, state.has_final_endpoints) = (endpoints, true));
    }

    #[inline]
    pub(super) fn decode_endpoints(&self, route: &RouteReply) -> Result<Endpoints> {
        let (local, peer) = if is_infiniband(&route.src_addr) {
            let whole =
                self.execute(QUERY, QueryAddr { response: 0, id: self.handle.number, option: query::ADDR })?;
            (decode_sockaddr(&whole.src_addr), decode_sockaddr(&whole.dst_addr))
        } else {
            (decode_sockaddr(&route.src_addr), decode_sockaddr(&route.dst_addr))
        };
        let device = DevicePort::of_route(route);
        // Binding gives the peer's address a family and nothing else.
        Ok(Endpoints { local, peer: peer.filter(|peer| !peer.is_unspecified()), device })
    }
}

/// A path between two ports, as an InfiniBand subnet administrator describes it. On RoCE the kernel
/// makes one up from the IP route.
#[derive(Clone, Copy, PartialEq, Eq)]
#[doc(alias = "ibv_path_record", alias = "ibv_sa_path_rec")]
pub struct PathRecord(WirePath);

#[derive(Clone, Copy, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct WirePath {
    service_id: U64,
    dgid: [u8; 16],
    sgid: [u8; 16],
    dlid: U16,
    slid: U16,
    flow_label_hop_limit: U32,
    traffic_class: u8,
    reversible_path_count: u8,
    pkey: U16,
    qos_class_service_level: U16,
    mtu: u8,
    rate: u8,
    packet_lifetime: u8,
    preference: u8,
    reserved: [u8; 6],
}

/// The top two bits of the MTU, the rate and the lifetime are a selector for queries.
const VALUE: u8 = 0x3f;

impl PathRecord {
    /// A record from its wire form, as a subnet administrator or a path cache gives it.
    pub fn from_bytes(bytes: [u8; 64]) -> Self {
        Self(zerocopy::transmute!(bytes))
    }

    /// The wire form.
    pub fn to_bytes(&self) -> [u8; 64] {
        zerocopy::transmute!(self.0)
    }

    /// The source's GID.
    pub fn source_gid(&self) -> [u8; 16] {
        self.0.sgid
    }

    /// The destination's GID.
    pub fn destination_gid(&self) -> [u8; 16] {
        self.0.dgid
    }

    /// The source's local identifier; 0 on RoCE.
    pub fn source_lid(&self) -> u16 {
        self.0.slid.get()
    }

    /// The destination's local identifier; 0 on RoCE.
    pub fn destination_lid(&self) -> u16 {
        self.0.dlid.get()
    }

    /// The partition key.
    pub fn pkey(&self) -> u16 {
        self.0.pkey.get()
    }

    /// The service level.
    pub fn service_level(&self) -> u8 {
        (self.0.qos_class_service_level.get() & 0xf) as u8
    }

    /// The traffic class, which on RoCE is the type of service.
    pub fn traffic_class(&self) -> u8 {
        self.0.traffic_class
    }

    /// The flow label.
    pub fn flow_label(&self) -> u32 {
        self.0.flow_label_hop_limit.get() >> 8 & 0xf_ffff
    }

    /// The hop limit.
    pub fn hop_limit(&self) -> u8 {
        self.0.flow_label_hop_limit.get() as u8
    }

    /// The MTU in bytes, if the record has a valid one.
    pub fn mtu(&self) -> Option<u32> {
        let code = self.0.mtu & VALUE;
        (1..=5).contains(&code).then(|| 128 << code)
    }

    /// The same path with packets of at most `mtu` bytes, which is a power of two from 256 on.
    #[cfg(feature = "verbs")]
    pub(crate) fn with_mtu(mut self, mtu: u32) -> Self {
        self.0.mtu = self.0.mtu & !VALUE | (mtu / 128).clamp(2, 32).ilog2() as u8;
        self
    }

    /// The rate: a value of `enum ibv_rate`.
    pub fn rate(&self) -> u8 {
        self.0.rate & VALUE
    }

    /// How long a packet may live, as the exponent in 4.096 µs × 2^n.
    pub fn packet_lifetime(&self) -> u8 {
        self.0.packet_lifetime & VALUE
    }
}

impl fmt::Debug for PathRecord {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PathRecord")
            .field("source", &Ipv6Addr::from(self.source_gid()))
            .field("destination", &Ipv6Addr::from(self.destination_gid()))
            .field("mtu", &self.mtu())
            .finish_non_exhaustive()
    }
}
