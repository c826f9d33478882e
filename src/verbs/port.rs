//! The state of a device's ports.

use super::sys::{self, Zeroed};
use super::{Device, diagnosis};
use crate::{Error, ErrorKind, Result};

const QUERY: &str = "query the port";

/// A port, as it was when queried.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[doc(alias = "ibv_port_attr")]
pub struct Port {
    /// Whether it carries traffic.
    pub state: PortState,
    /// What it is attached to.
    pub link_layer: LinkLayer,
    /// The most bytes in one packet, and so in one datagram.
    pub mtu: u32,
    /// The most bytes in one message.
    pub max_message_len: u32,
    /// Its local identifier, on InfiniBand.
    pub lid: u16,
    /// The size of its table of GIDs.
    pub gid_table_len: u32,
}

/// The logical state of a port.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[doc(alias = "ibv_port_state")]
pub enum PortState {
    /// There is no link.
    Down = 1,
    /// There is a link, which no subnet manager has configured.
    Init = 2,
    /// Configured, and about to be active.
    Armed = 3,
    /// It carries traffic.
    Active = 4,
    /// Active, and recovering from an error on the link.
    ActiveDeferred = 5,
}

impl PortState {
    /// The value of `enum ibv_port_state`.
    pub fn as_raw(self) -> u32 {
        self as u32
    }
}

/// The network that a port is attached to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum LinkLayer {
    /// An InfiniBand fabric.
    InfiniBand = 1,
    /// Ethernet: RoCE or iWARP.
    Ethernet = 2,
}

impl LinkLayer {
    /// The value of `ibv_port_attr.link_layer`.
    pub fn as_raw(self) -> u32 {
        self as u32
    }
}

impl Device {
    /// The present state of a port, counted from 1.
    #[doc(alias = "ibv_query_port")]
    pub fn port(&self, number: u8) -> Result<Port> {
        let library = self.library(QUERY)?;
        if !(1..=self.limits().ports).contains(&number) {
            let cause = format!("{} has ports 1 to {}, not {number}", self.name(), self.limits().ports);
            return Err(Error::new(ErrorKind::InvalidInput, QUERY, cause));
        }
        let mut raw = sys::ibv_port_attr::zeroed();
        // SAFETY: the context is open, and the struct is no smaller than what the call fills.
        sys::check(unsafe { (library.ibv_query_port)(self.raw(), number, &mut raw) })
            .map_err(|errno| diagnosis::explain(QUERY, errno))?;
        let up = [PortState::Init, PortState::Armed, PortState::Active, PortState::ActiveDeferred];
        let is_ethernet = u32::from(raw.link_layer) == LinkLayer::Ethernet.as_raw();
        Ok(Port {
            state: up.into_iter().find(|state| state.as_raw() == raw.state).unwrap_or(PortState::Down),
            link_layer: if is_ethernet { LinkLayer::Ethernet } else { LinkLayer::InfiniBand },
            mtu: 128 << raw.active_mtu.clamp(sys::IBV_MTU_256, sys::IBV_MTU_4096),
            max_message_len: raw.max_msg_sz,
            lid: raw.lid,
            gid_table_len: raw.gid_tbl_len.max(0).unsigned_abs(),
        })
    }

    /// The GIDs of a port, each with its index in the port's table. Empty entries are left out.
    #[doc(alias = "ibv_query_gid")]
    pub fn gids(&self, port: u8) -> Result<Vec<(u32, [u8; 16])>> {
        let library = self.library(QUERY)?;
        let mut gids = Vec::new();
        for index in 0..self.port(port)?.gid_table_len {
            let mut gid = sys::ibv_gid::zeroed();
            // SAFETY: the context is open, and both arms of the union are plain bytes.
            let (code, gid) =
                unsafe { ((library.ibv_query_gid)(self.raw(), port, index as i32, &mut gid), gid.raw) };
            // An entry of another network namespace fails, where an empty one reads as zeros.
            if code == 0 && gid != [0; 16] {
                gids.push((index, gid));
            }
        }
        Ok(gids)
    }
}
