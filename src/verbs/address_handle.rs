//! Paths for datagrams.

use std::any::Any;
use std::ffi::c_void;
use std::sync::Arc;

use super::sys::{self, Handle, Zeroed};
use super::{Completion, GRH_LEN, Opcode, ProtectionDomain, attributes, diagnosis};
use crate::cm::AddressVector;
use crate::{Error, ErrorKind, Result};

const CREATE: &str = "create an address handle";

/// A path that datagrams can be [sent](super::Work::send_to) on. Clones are handles to the same one.
///
/// Posted work keeps it alive.
#[derive(Clone, Debug)]
#[doc(alias = "ibv_ah")]
pub struct AddressHandle(Arc<Path>);

#[derive(Debug)]
struct Path {
    raw: Handle<sys::ibv_ah>,
    mtu: u32,
    pd: ProtectionDomain,
}

impl AddressHandle {
    /// The path to `address`, such as that of a [`Destination`](crate::cm::Destination).
    #[doc(alias = "ibv_create_ah")]
    pub fn new(pd: &ProtectionDomain, address: &AddressVector) -> Result<Self> {
        Self::from_attributes(pd, attributes::address_to_raw(address))
    }

    /// The path back to the sender of a datagram that arrived on `port`.
    ///
    /// The completion must still hold its buffer, which begins with the routing header.
    #[doc(alias = "ibv_create_ah_from_wc")]
    pub fn for_reply(pd: &ProtectionDomain, port: u8, received: &Completion) -> Result<Self> {
        let library = pd.device().library(CREATE)?;
        let buffer = received.buffer().filter(|_| received.opcode() == Opcode::Receive);
        let Some(header) = buffer.and_then(|buffer| buffer.first_chunk::<GRH_LEN>()) else {
            return Err(Error::new(
                ErrorKind::InvalidInput,
                CREATE,
                "the completion holds no received datagram",
            ));
        };
        let (mut entry, mut address) = (received.sender(), sys::ibv_ah_attr::zeroed());
        // SAFETY: a routing header is 40 bytes of integers, the context is open, and the other
        // pointers are to the structs that the call takes.
        let code = unsafe {
            let mut header = std::mem::transmute::<[u8; GRH_LEN], sys::ibv_grh>(*header);
            (library.ibv_init_ah_from_wc)(pd.device().raw(), port, &mut entry, &mut header, &mut address)
        };
        if code != 0 {
            let cause = format!("the datagram's routing header names no address of port {port}");
            return Err(Error::new(ErrorKind::InvalidInput, CREATE, cause));
        }
        Self::from_attributes(pd, address)
    }

    fn from_attributes(pd: &ProtectionDomain, mut address: sys::ibv_ah_attr) -> Result<Self> {
        let library = pd.device().library(CREATE)?;
        let mtu = pd.device().port(address.port_num)?.mtu;
        // SAFETY: the domain is alive, and the struct is the one that the call reads.
        let raw = Handle::new(unsafe { (library.ibv_create_ah)(pd.raw(), &mut address) })
            .map_err(|errno| diagnosis::explain_creation(CREATE, errno))?;
        Ok(Self(Arc::new(Path { raw, mtu, pd: pd.clone() })))
    }

    /// The most bytes in one datagram: the MTU that the local port had when this was made.
    pub fn mtu(&self) -> u32 {
        self.0.mtu
    }

    /// The domain whose queue pairs can use it.
    pub fn protection_domain(&self) -> &ProtectionDomain {
        &self.0.pd
    }

    /// The `struct ibv_ah *`, valid while this handle lives. Do not destroy it.
    pub fn as_raw(&self) -> *mut c_void {
        self.raw().cast()
    }

    /// A handle that only keeps it alive.
    pub(super) fn share(&self) -> Arc<dyn Any + Send + Sync> {
        self.0.clone()
    }

    pub(super) fn raw(&self) -> *mut sys::ibv_ah {
        self.0.raw.as_ptr()
    }
}

impl Drop for Path {
    fn drop(&mut self) {
        if let Some(library) = self.pd.device().library_if_ours() {
            // SAFETY: all work on the path held it, and so is finished.
            unsafe { (library.ibv_destroy_ah)(self.raw.as_ptr()) };
        }
    }
}
