//! Endpoints: synchronous ids that one call sets up.

use std::ffi::c_int;
use std::ptr::null_mut;
use std::sync::Arc;
use std::time::Duration;

use ucma::internal::{self, abi::option};

use crate::abi::{RAI_PASSIVE, kind, rdma_addrinfo};
use crate::entry::{self, Caller, INVALID, Out, Result, keeping};
use crate::event::Holder;
use crate::fetch;
use crate::ibv::{ibv_pd, ibv_qp_init_attr};
use crate::id::Id;
use crate::route::read_address;

const RESOLVE_TIMEOUT: Duration = Duration::from_secs(2);

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_create_ep(
    endpoint: Out<*const Id>,
    info: Option<&rdma_addrinfo>,
    pd: *mut ibv_pd,
    qp: Option<&mut ibv_qp_init_attr>,
) -> c_int {
    entry::status(|caller| {
        let (endpoint, info) = endpoint.zip(info).ok_or(INVALID)?;
        let id = Id::create(
            None,
            null_mut(),
            info.ai_port_space.cast_unsigned(),
            info.ai_qp_type.cast_unsigned(),
        )?;
        keeping(id, |id| {
            // SAFETY: the program's addresses, route and objects are null or whole.
            let set_up = unsafe {
                match info.ai_flags & RAI_PASSIVE {
                    0 => set_up_active(id, caller, info, pd, qp),
                    _ => set_up_passive(id, info, pd, qp),
                }
            };
            endpoint.write(Arc::as_ptr(&id.share()?.unless_failed(set_up)?));
            Ok(())
        })
    })
}

unsafe fn set_up_passive(
    id: &Id,
    info: &rdma_addrinfo,
    pd: *mut ibv_pd,
    qp: Option<&mut ibv_qp_init_attr>,
) -> Result<()> {
    // SAFETY: as in `rdma_create_ep`.
    id.bind(unsafe { read_address(info.ai_src_addr) }?)?;
    if !pd.is_null() {
        id.pd.set(pd);
    }
    id.lock()?.state.qp_template =
        qp.map(|qp| Box::new(ibv_qp_init_attr { qp_type: id.qp_type.get(), ..*qp }));
    Ok(())
}

unsafe fn set_up_active(
    id: &Id,
    caller: Caller,
    info: &rdma_addrinfo,
    pd: *mut ibv_pd,
    qp: Option<&mut ibv_qp_init_attr>,
) -> Result<()> {
    // SAFETY: as in `rdma_create_ep`.
    let (source, peer, route, header) = unsafe {
        (
            (info.ai_src_len > 0).then(|| read_address(info.ai_src_addr)).transpose()?,
            read_address(info.ai_dst_addr)?,
            entry::bytes(info.ai_route, info.ai_route_len),
            entry::bytes(info.ai_connect, info.ai_connect_len),
        )
    };
    id.resolve_addr(caller, source, peer, RESOLVE_TIMEOUT)?;
    if route.is_empty() {
        id.resolve_route(caller, RESOLVE_TIMEOUT)?;
    } else {
        let (level, name) = option::IB_PATH;
        id.run(caller, |kernel, _| Ok(internal::set_option(kernel, level, name, route)?))?;
    }
    id.lock()?.state.handshake.header = header.to_vec();
    let Some(qp) = qp else { return Ok(()) };
    qp.qp_type = id.qp_type.get();
    // SAFETY: as in `rdma_create_ep`.
    unsafe { id.create_qp(pd, qp) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_destroy_ep(id: *const Id) {
    // SAFETY: the id is null or live. A reference as the argument would have to outlive this call.
    let Some(Ok(id)) = unsafe { id.as_ref() }.map(Id::share) else { return };
    entry::void(move || {
        if !id.qp.get().is_null() {
            id.destroy_qp();
        }
        if !id.srq.get().is_null() {
            id.destroy_srq();
        }
        let _ = id.destroy();
    });
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_get_request(listener: *const Id, request: Out<*const Id>) -> c_int {
    entry::status(|caller| {
        // SAFETY: the id is null or live. Another thread may destroy it during this call.
        let (listener, request) = unsafe { listener.as_ref() }.zip(request).ok_or(INVALID)?;
        keeping(listener.share()?, |listener| {
            let (descriptor, template) = listener.with(|kernel, state| {
                if !listener.is_synchronous() || !internal::is_listening(kernel) {
                    return Err(INVALID);
                }
                Ok((state.channel.descriptor()?, state.qp_template.as_deref().copied()))
            })?;
            listener.keep_event(None);
            let event = fetch::next(descriptor, &mut caller.into(), Holder::Library)?;
            let (kind::CONNECT_REQUEST, Some(child)) = (event.public.event, event.child.clone()) else {
                let failure = event.outcome().and(Err(INVALID));
                listener.keep_event(Some(event));
                return failure;
            };
            // SAFETY: the program keeps the objects that it gave `rdma_create_ep` alive.
            let created =
                template.map_or(Ok(()), |mut attr| unsafe { child.create_qp(listener.pd.get(), &mut attr) });
            let child = child.unless_failed(created)?;
            child.keep_event(Some(event));
            request.write(Arc::as_ptr(&child));
            Ok(())
        })
    })
}
