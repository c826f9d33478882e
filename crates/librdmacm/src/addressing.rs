//! Binding, listening, resolving, and options.

use std::ffi::{c_int, c_void};
use std::time::Duration;

use libc::sockaddr;
use ucma::Address;
use ucma::internal::{self, abi::encode_sockaddr};

use crate::entry::{self, Caller, Errno, INVALID, Result};
use crate::id::Id;
use crate::route::{self, read_address};

impl Id {
    pub fn bind(&self, address: Address) -> Result<()> {
        self.with(|kernel, state| {
            kernel.bind(address)?;
            route::refresh(self, kernel, state)
        })
    }

    pub fn listen(&self, backlog: c_int) -> Result<()> {
        self.with(|kernel, state| {
            kernel.listen(backlog.cast_unsigned())?;
            let was_bound = route::port(self.route.addr.src_storage.get()) != 0;
            if was_bound { Ok(()) } else { route::refresh(self, kernel, state) }
        })
    }

    pub fn resolve_addr(
        &self,
        caller: Caller,
        source: Option<Address>,
        peer: Address,
        timeout: Duration,
    ) -> Result<()> {
        self.run(caller, |kernel, _| {
            kernel.resolve_addr(source, peer, timeout)?;
            self.route.addr.dst_storage.set(encode_sockaddr(peer).0);
            Ok(())
        })
    }

    pub fn resolve_route(&self, caller: Caller, timeout: Duration) -> Result<()> {
        self.run(caller, |kernel, _| Ok(kernel.resolve_route(timeout)?))
    }
}

/// The kernel takes a negative timeout for the longest.
fn milliseconds(timeout: c_int) -> Duration {
    Duration::from_millis(timeout.cast_unsigned().into())
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_bind_addr(id: Option<&Id>, address: *const sockaddr) -> c_int {
    // SAFETY: the address is null or whole.
    entry::status(|_| id.ok_or(INVALID)?.bind(unsafe { read_address(address) }?))
}

#[unsafe(no_mangle)]
extern "C" fn rdma_listen(id: Option<&Id>, backlog: c_int) -> c_int {
    entry::status(|_| id.ok_or(INVALID)?.listen(backlog))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_resolve_addr(
    id: Option<&Id>,
    source: *const sockaddr,
    peer: *const sockaddr,
    timeout: c_int,
) -> c_int {
    entry::status(|caller| {
        // SAFETY: each address is null or whole.
        let (source, peer) =
            unsafe { ((!source.is_null()).then(|| read_address(source)), read_address(peer)) };
        id.ok_or(INVALID)?.resolve_addr(caller, source.transpose()?, peer?, milliseconds(timeout))
    })
}

#[unsafe(no_mangle)]
extern "C" fn rdma_resolve_route(id: Option<&Id>, timeout: c_int) -> c_int {
    entry::status(|caller| {
        id.filter(|_| timeout != 0).ok_or(INVALID)?.resolve_route(caller, milliseconds(timeout))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_set_option(
    id: Option<&Id>,
    level: c_int,
    name: c_int,
    value: *const c_void,
    length: usize,
) -> c_int {
    entry::status(|_| {
        let id = id.filter(|_| i32::try_from(length).is_ok()).ok_or(INVALID)?;
        if value.is_null() && length > 0 {
            return Err(Errno(libc::EFAULT));
        }
        // SAFETY: the value has that length.
        let value = unsafe { entry::bytes(value, length) };
        id.with(|kernel, _| {
            Ok(internal::set_option(kernel, level.cast_unsigned(), name.cast_unsigned(), value)?)
        })
    })
}
