//! Connecting, accepting, rejecting and disconnecting.

use std::ffi::{c_int, c_void};

use ucma::cm::{Ece, Identifier, Params, PortSpace, QueuePair, ReadDepths};
use ucma::internal::{self, abi::Notify};

use crate::abi::rdma_conn_param;
use crate::entry::{self, INVALID, Out, Result};
use crate::ibv::{Zeroed, ibv_ece};
use crate::id::{HandshakeStage, Id, IdState};
use crate::queue_pair::Qp;
use crate::route;

/// `RDMA_MAX_RESP_RES` and `RDMA_MAX_INIT_DEPTH`: as deep as the device and the peer allow.
const DEEPEST: u8 = u8::MAX;

/// What `rdma_connect` and `rdma_accept` make of their argument.
struct Offer<'a> {
    params: Params<'a>,
    private_data: &'a [u8],
    qp_number: u32,
}

impl Offer<'_> {
    /// # Safety
    /// The private data of `given` is null or as long as it says.
    unsafe fn new(
        id: &Id,
        state: &IdState,
        given: Option<&rdma_conn_param>,
        peer: ReadDepths,
    ) -> Result<Self> {
        let (qp, device) = (Qp::of(id), state.device()?.max_read_depths);
        let is_strict = id.ps.get() == PortSpace::Tcp.as_raw().into();
        if is_strict && qp.is_none() && given.is_none() {
            return Err(INVALID);
        }
        let given = given.copied().unwrap_or(rdma_conn_param {
            responder_resources: DEEPEST,
            initiator_depth: DEEPEST,
            retry_count: 7,
            rnr_retry_count: 7,
            ..Zeroed::zeroed()
        });
        let depth = |wanted: u8, device: u8, peer: u8| match wanted {
            DEEPEST => Ok(device.min(peer)),
            _ if is_strict && wanted > device => Err(INVALID),
            _ => Ok(wanted),
        };
        let depths = ReadDepths::new(
            depth(given.initiator_depth, device.initiator, peer.initiator)?,
            depth(given.responder_resources, device.responder, peer.responder)?,
        );
        // SAFETY: the caller's promise.
        let private_data = unsafe { entry::bytes(given.private_data, given.private_data_len.into()) };
        let params = Params::new()
            .private_data(private_data)
            .read_depths(depths)
            .flow_control(given.flow_control != 0)
            .retry_count(given.retry_count)
            .rnr_retry_count(given.rnr_retry_count)
            .shared_receive_queue(qp.map_or(given.srq != 0, |qp| qp.has_shared_receive_queue()));
        Ok(Self { params, private_data, qp_number: qp.map_or(given.qp_num, |qp| qp.number()) })
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_connect(id: Option<&Id>, given: Option<&rdma_conn_param>) -> c_int {
    entry::status(|caller| {
        let id = id.ok_or(INVALID)?;
        id.run(caller, |kernel, state| {
            // SAFETY: the program's private data is as long as it says.
            let offer = unsafe { Offer::new(id, state, given, ReadDepths::new(DEEPEST, DEEPEST)) }?;
            let handshake = &mut state.handshake;
            let ece = Qp::of(id).map_or(handshake.local_ece, |qp| qp.ece().unwrap_or_default());
            let (mut params, joined) = (offer.params.ece(ece), &mut Vec::new());
            let is_native = route::is_infiniband(&id.route.addr.dst_storage);
            if is_native || !handshake.header.is_empty() {
                *joined = [&handshake.header, offer.private_data].concat();
                // The kernel would clear it, and C programs leave anything there.
                if is_native && let Some(version) = joined.first_mut() {
                    *version = 0;
                }
                params = params.private_data(joined);
            }
            kernel.connect_manual(offer.qp_number, &params)?;
            handshake.stage = HandshakeStage::Started;
            Ok(())
        })
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_accept(id: Option<&Id>, given: Option<&rdma_conn_param>) -> c_int {
    entry::status(|caller| {
        let id = id.ok_or(INVALID)?;
        let ends_here = id.is_datagram() && id.is_synchronous();
        id.run_maybe(caller, |kernel, state| {
            if state.handshake.stage != HandshakeStage::Requested {
                return Err(INVALID);
            }
            // SAFETY: the program's private data is as long as it says.
            let offer = unsafe { Offer::new(id, state, given, state.handshake.offer) }?;
            let handshake = &mut state.handshake;
            match Qp::of(id) {
                Some(qp) if !id.is_datagram() => {
                    qp.revive(kernel)?;
                    internal::accept(kernel, qp, &offer.params)?;
                }
                None if given.is_none() => return Err(INVALID),
                _ => {
                    let ece = Ece::new(handshake.remote_ece.vendor_id, handshake.local_ece.options);
                    internal::accept_manual(kernel, offer.qp_number, &offer.params.ece(ece))?;
                }
            }
            handshake.stage = HandshakeStage::Started;
            Ok(!id.is_datagram())
        })?;
        if ends_here {
            id.keep_event(None);
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn rdma_establish(id: Option<&Id>) -> c_int {
    entry::status(|_| {
        without_qp(id)?.with(|kernel, state| {
            kernel.establish_manual()?;
            state.handshake.stage = HandshakeStage::Connected;
            Ok(())
        })
    })
}

fn reject(id: Option<&Id>, send: impl FnOnce(&Identifier) -> ucma::Result<()>) -> c_int {
    entry::status(|_| {
        id.ok_or(INVALID)?.with(|kernel, state| {
            send(kernel)?;
            state.handshake.stage = HandshakeStage::Ended;
            Ok(())
        })
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_reject(id: Option<&Id>, data: *const c_void, length: u8) -> c_int {
    // SAFETY: the data is null or has that length.
    reject(id, |kernel| kernel.reject(unsafe { entry::bytes(data, length.into()) }))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_reject_ece(id: Option<&Id>, data: *const c_void, length: u8) -> c_int {
    // SAFETY: the data is null or has that length.
    reject(id, |kernel| kernel.reject_ece(unsafe { entry::bytes(data, length.into()) }))
}

#[unsafe(no_mangle)]
extern "C" fn rdma_disconnect(id: Option<&Id>) -> c_int {
    entry::status(|caller| {
        let id = id.ok_or(INVALID)?;
        id.run_maybe(caller, |kernel, state| {
            // In any state, because programs use this call to get their buffers back. An iWARP driver
            // moves the queue pair itself.
            let is_iwarp = state.device()?.is_iwarp;
            let flushed = Qp::of(id).filter(|_| !is_iwarp).map_or(Ok(()), Qp::flush);
            kernel.disconnect_manual()?;
            // The kernel reports success even when there is nothing to end, and then raises no event.
            flushed.map(|()| state.handshake.stage == HandshakeStage::Connected)
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn rdma_notify(id: Option<&Id>, event: u32) -> c_int {
    entry::status(|_| {
        id.ok_or(INVALID)?.with(|kernel, _| Ok(internal::execute(kernel, |id| Notify { id, event })?))
    })
}

#[unsafe(no_mangle)]
extern "C" fn rdma_set_local_ece(id: Option<&Id>, ece: Option<&ibv_ece>) -> c_int {
    entry::status(|_| {
        let ece = ece.filter(|ece| ece.vendor_id != 0 && ece.comp_mask == 0).ok_or(INVALID)?;
        without_qp(id)?.lock()?.state.handshake.local_ece = Ece::new(ece.vendor_id, ece.options);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn rdma_get_remote_ece(id: Option<&Id>, ece: Out<ibv_ece>) -> c_int {
    entry::status(|_| {
        let remote = without_qp(id)?.lock()?.state.handshake.remote_ece;
        ece.ok_or(INVALID)?.write(internal::ece_to_raw(remote));
        Ok(())
    })
}

/// For the calls of programs that move their queue pair themselves.
fn without_qp(id: Option<&Id>) -> Result<&Id> {
    id.filter(|id| id.qp.get().is_null()).ok_or(INVALID)
}
