//! The calls that look up a name or a service, at once or with an event.

use std::ffi::{c_char, c_int};
use std::mem;

use crate::abi::{kind, rdma_addrinfo};
use crate::addrinfo::{AddrInfoList, Failure, Query};
use crate::entry::{self, Errno, INVALID, Out};
use crate::id::{Id, Lookup};
use crate::services::{self, NOT_FOUND};
use crate::{device, synthetic};

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_getaddrinfo(
    node: *const c_char,
    service: *const c_char,
    hints: Option<&rdma_addrinfo>,
    result: Out<*mut rdma_addrinfo>,
) -> c_int {
    entry::returning(-1, |caller| {
        let (query, result) = (Query { node, service, hints }, result.ok_or(INVALID)?);
        let is_for_a_service = query.is_for_a_service()?;
        device::require_any()?;
        // SAFETY: the program's names and hints are whole.
        let outcome = unsafe {
            if is_for_a_service { Ok(services::search_subnets(service)?) } else { query.resolve(caller) }
        };
        match outcome {
            Ok(list) => _ = result.write(list.into_raw()),
            Err(Failure::Resolver(code)) => return Ok(code),
            Err(Failure::System(errno)) => return Err(errno),
        }
        Ok(0)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_resolve_addrinfo(
    id: Option<&Id>,
    node: *const c_char,
    name: *const c_char,
    hints: Option<&rdma_addrinfo>,
) -> c_int {
    entry::status(|caller| {
        let (id, query) = (id.ok_or(INVALID)?, Query { node, service: name, hints });
        // SAFETY: the program's names and hints are whole.
        let answer = (!query.is_for_a_service()?).then(|| unsafe { query.resolve(caller) });
        id.run(caller, |kernel, state| {
            if !matches!(state.lookup, Lookup::Idle) {
                return Err(Errno(libc::EBUSY));
            }
            state.lookup = match answer {
                None => {
                    // SAFETY: as above.
                    kernel.resolve_service(unsafe { services::parse(name) }?)?;
                    Lookup::Pending
                }
                Some(Ok(list)) => {
                    synthetic::post(id, state, kind::ADDRINFO_RESOLVED, 0, 0).map(|()| Lookup::Done(list))?
                }
                Some(Err(Failure::Resolver(code))) => {
                    let errno = if code == libc::EAI_AGAIN { libc::EAGAIN } else { libc::ENOENT };
                    synthetic::post(id, state, kind::ADDRINFO_ERROR, -errno, 0).map(|()| Lookup::Idle)?
                }
                Some(Err(Failure::System(errno))) => return Err(errno),
            };
            Ok(())
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn rdma_query_addrinfo(id: Option<&Id>, result: Out<*mut rdma_addrinfo>) -> c_int {
    entry::status(|_| {
        let (id, result) = id.zip(result).ok_or(INVALID)?;
        let lookup = &mut id.lock()?.state.lookup;
        let Lookup::Done(list) = lookup else { return Err(NOT_FOUND) };
        result.write(mem::replace(list, AddrInfoList::new()).into_raw());
        *lookup = Lookup::Idle;
        Ok(())
    })
}
