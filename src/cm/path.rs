//! Path records.

use std::fmt;
use std::net::Ipv6Addr;

use zerocopy::byteorder::big_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::Identifier;
use super::identifier::Operation;
use crate::Result;
use crate::ucma_abi::{QueryPath, query};

/// A path between two ports, as an InfiniBand subnet administrator describes it. On RoCE the kernel
/// makes one up from the IP route.
#[derive(Clone, Copy, PartialEq, Eq)]
#[doc(alias = "ibv_path_record", alias = "ibv_sa_path_rec")]
pub struct PathRecord(Wire);

#[derive(Clone, Copy, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Wire {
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

impl Identifier {
    /// The primary path and any alternate. There are none before the route is resolved, nor on iWARP.
    pub fn paths(&self) -> Result<Vec<PathRecord>> {
        let operation = Operation { name: "query the paths", needs: "an id of this channel" };
        let reply =
            self.execute(operation, QueryPath { response: 0, id: self.handle.number, option: query::PATH })?;
        let paths = reply.path_data.iter().take(reply.num_paths as usize);
        Ok(paths.map(|path| PathRecord::from_bytes(path.path_rec)).collect())
    }
}
