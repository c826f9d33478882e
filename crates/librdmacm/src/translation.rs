//! From an event of `cm` to one for C, with all that librdmacm does to the id on the way.

use std::sync::Arc;

use ucma::cm::{self, EventKind, Identifier, Membership};
use ucma::internal;

use crate::abi::{kind, rdma_conn_param};
use crate::channel::Channel;
use crate::entry::{Errno, INVALID, Result};
use crate::event::{Event, Holder};
use crate::id::{Handshake, HandshakeStage, Id, IdState, Lookup};
use crate::queue_pair::Qp;
use crate::synthetic::SyntheticEvent;
use crate::{route, services};

/// `None` for an event that the program is not to see.
pub fn translate(source: &mut cm::Event, channel: &Channel, holder: Holder) -> Result<Option<Box<Event>>> {
    let id = internal::take_context::<Id>(source);
    let synthetic = source.context::<SyntheticEvent>();
    let Some(id) = id.or_else(|| synthetic?.id.upgrade()) else { return Ok(None) };
    let mut event = Event::new(Arc::clone(&id), source.raw_kind(), source.status());
    let shown = id.with(|kernel, state| {
        let is_shown = match synthetic {
            Some(synthetic) => synthetic.deliver(source.key(), state, &mut event),
            None => apply(source, &id, kernel, state, &mut event),
        };
        if is_shown && holder == Holder::Program {
            event.serial = Some(id.unacknowledged.add(event.public.event, event.join, &channel.public));
        }
        Ok(is_shown)
    });
    if shown != Ok(true) {
        return Ok(None);
    }
    if source.kind() != EventKind::ConnectRequest {
        return Ok(Some(event));
    }
    match adopt(source, &id, channel) {
        Ok(child) => {
            event.public.listen_id = event.public.id;
            event.public.id = Arc::as_ptr(&child).cast();
            event.child = Some(child);
            Ok(Some(event))
        }
        // The client is rejected either way. A shortage would turn away every later one as well.
        Err(errno) if errno.is_exhaustion() => Err(errno),
        Err(_) => Ok(None),
    }
}

/// Updates the id and fills in the event. Tells whether the program is to see it.
fn apply(source: &cm::Event, id: &Id, kernel: &Identifier, state: &mut IdState, event: &mut Event) -> bool {
    copy_parameters(source, id.is_datagram(), event);
    let (outcome, failure) = match source.raw_kind() {
        kind::ADDR_RESOLVED => {
            let learned = route::refresh(id, kernel, state);
            (learned.and(state.device.as_ref().map(drop).ok_or(Errno(libc::ENODEV))), kind::ADDR_ERROR)
        }
        // iWARP has no paths.
        kind::ROUTE_RESOLVED if state.device().is_ok_and(|device| !device.is_iwarp) => {
            (route::refresh(id, kernel, state), kind::ROUTE_ERROR)
        }
        kind::CONNECT_RESPONSE => (take_response(source, id, kernel, state, event), kind::CONNECT_ERROR),
        kind::MULTICAST_JOIN | kind::MULTICAST_ERROR => match take_join(source, id, state, event) {
            Some(attached) => (attached, kind::MULTICAST_ERROR),
            None => return false,
        },
        kind::ADDRINFO_RESOLVED | kind::ADDRINFO_ERROR => {
            (take_services(source, id, kernel, state), kind::ADDRINFO_ERROR)
        }
        _ => return observe(source, id, kernel, state),
    };
    if let Err(Errno(errno)) = outcome {
        (event.public.event, event.public.status) = (failure, -errno);
    }
    true
}

/// [`apply`], for the events that nothing can turn into failures.
fn observe(source: &cm::Event, id: &Id, kernel: &Identifier, state: &mut IdState) -> bool {
    let stage = &mut state.handshake.stage;
    match source.raw_kind() {
        // The program has been told of the failure, and never had a connection to lose.
        kind::REJECTED | kind::DISCONNECTED if *stage == HandshakeStage::Failed => return false,
        kind::REJECTED => {
            *stage = HandshakeStage::Ended;
            let _ = Qp::of(id).map(Qp::flush);
        }
        kind::DISCONNECTED => *stage = HandshakeStage::Ended,
        kind::ESTABLISHED if !id.is_datagram() => {
            *stage = HandshakeStage::Connected.max(*stage);
            if source.kind() == EventKind::ConnectResponse {
                // On iWARP, where this sends nothing.
                let _ = kernel.establish_manual();
            }
        }
        kind::DEVICE_REMOVAL => state.device.iter().for_each(|device| device.mark_removed()),
        _ => {}
    }
    true
}

/// An id with a queue pair finishes the handshake as it fetches the server's response.
fn take_response(
    source: &cm::Event,
    id: &Id,
    kernel: &Identifier,
    state: &mut IdState,
    event: &mut Event,
) -> Result<()> {
    state.handshake.remote_ece = source.peer_params().and_then(|peer| peer.ece).unwrap_or_default();
    let Some(qp) = Qp::of(id) else { return Ok(()) };
    if let Err(errno) = qp.revive(kernel).and_then(|()| Ok(kernel.establish(qp)?)) {
        let _ = qp.flush();
        state.handshake.stage = HandshakeStage::Failed;
        return Err(errno);
    }
    state.handshake.stage = HandshakeStage::Connected;
    event.public.event = kind::ESTABLISHED;
    Ok(())
}

/// Gives the event its join's context, and attaches the queue pair. `None` if the id has left the group.
fn take_join(source: &cm::Event, id: &Id, state: &mut IdState, event: &mut Event) -> Option<Result<()>> {
    // A group can be joined twice.
    let group = source.group()?;
    let join =
        state.joins.iter_mut().filter(|join| join.group == group).min_by_key(|join| join.is_reported)?;
    join.is_reported = true;
    event.join = Some(join.number);
    event.public.param.ud.private_data = join.context;
    Some(match (source.destination(), Qp::of(id), join.membership) {
        (Some(destination), Some(qp), Membership::Full) => {
            qp.attach(&destination).map(|()| join.attached = Some(destination))
        }
        _ => Ok(()),
    })
}

/// Keeps what the subnet administrator answered, for `rdma_query_addrinfo`.
fn take_services(source: &cm::Event, id: &Id, kernel: &Identifier, state: &mut IdState) -> Result<()> {
    state.lookup = Lookup::Idle;
    if source.kind() == EventKind::ServiceResolved {
        route::refresh(id, kernel, state)?;
        state.lookup = Lookup::Done(services::found_by(kernel, None)?);
    }
    Ok(())
}

fn copy_parameters(source: &cm::Event, is_datagram: bool, event: &mut Event) {
    let (raw, data) = (internal::raw_event(source), source.private_data());
    let private_data = event.keep_private_data(data);
    let (param, private_data_len) = (&mut event.public.param, data.len() as u8);
    if source.raw_kind() == kind::USER {
        param.arg = raw.arg();
    } else if is_datagram {
        let ud = raw.ud();
        (param.ud.private_data, param.ud.private_data_len) = (private_data, private_data_len);
        (param.ud.qp_num, param.ud.qkey) = (ud.qp_num, ud.qkey);
        if let Some(destination) = source.destination() {
            param.ud.ah_attr = internal::address_to_raw(&destination.address);
        }
    } else {
        let conn = raw.conn();
        param.conn = rdma_conn_param {
            private_data,
            private_data_len,
            responder_resources: conn.responder_resources,
            initiator_depth: conn.initiator_depth,
            flow_control: conn.flow_control,
            retry_count: conn.retry_count,
            rnr_retry_count: conn.rnr_retry_count,
            srq: conn.srq,
            qp_num: conn.qp_num,
        };
    }
}

/// Makes an id of a request that was fetched from `channel`.
fn adopt(request: &mut cm::Event, listener: &Id, channel: &Channel) -> Result<Arc<Id>> {
    let offer = request.peer_params().unwrap_or_default();
    let mut kernel = internal::take_child(request).ok_or(INVALID)?;
    let (channel, context) = listener
        .lock()
        .map(|_locked| (Some(channel).filter(|_| !listener.is_synchronous()), listener.context.get()))?;
    let child = Id::allocate(channel, context, listener.ps.get(), listener.qp_type.get())?;
    let adopted = child.lock().and_then(|mut locked| {
        let descriptor = locked.state.register(&child)?;
        internal::migrate(&mut kernel, &descriptor.kernel)?;
        locked.state.handshake = Handshake::requested(offer);
        route::refresh(&child, &kernel, &mut locked.state)?;
        locked.state.device.as_ref().ok_or(INVALID)?;
        kernel.set_context(Arc::clone(&child) as _);
        locked.kernel = Some(kernel);
        Ok(())
    });
    child.unless_failed(adopted)
}
