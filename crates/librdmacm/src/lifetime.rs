//! Creating and destroying ids.

use std::ffi::{c_int, c_uint, c_void};
use std::mem;
use std::sync::Arc;

use ucma::cm::{PortSpace, QpType};

use crate::channel::Channel;
use crate::entry::{self, INVALID, Out, Result};
use crate::ibv;
use crate::id::Id;

impl Id {
    pub fn create(
        channel: Option<&Channel>,
        context: *mut c_void,
        ps: c_uint,
        qp_type: c_uint,
    ) -> Result<Arc<Self>> {
        let space = ps.try_into().ok().and_then(PortSpace::from_raw).ok_or(INVALID)?;
        // In the other port spaces, the kernel pays the type no heed.
        let chosen_type = (space == PortSpace::InfiniBand)
            .then(|| qp_type.try_into().ok().and_then(QpType::from_raw).ok_or(INVALID))
            .transpose()?;
        let id = Self::allocate(channel, context, ps, qp_type)?;
        let created = id.lock().and_then(|mut locked| {
            let descriptor = locked.state.register(&id)?;
            let mut builder = descriptor.kernel.id_builder(space).context(Arc::clone(&id) as _);
            if let Some(qp_type) = chosen_type {
                builder = builder.qp_type(qp_type);
            }
            locked.kernel = Some(builder.create()?);
            Ok(())
        });
        id.unless_failed(created)
    }

    /// Destroys an id that could not be set up.
    pub fn unless_failed(self: Arc<Self>, set_up: Result<()>) -> Result<Arc<Self>> {
        set_up.inspect_err(|_| _ = self.destroy()).map(|()| self)
    }

    /// Gives up the program's reference. Events that it still holds keep the memory.
    pub fn destroy(self: &Arc<Self>) -> Result<()> {
        let Ok(mut locked) = self.lock() else {
            // SAFETY: in a forked child, inherited objects are never dropped.
            let own_channel = unsafe { self.own_channel.take().as_ref() };
            return own_channel.map_or(Ok(()), |channel| channel.share().map(|channel| channel.close()));
        };
        if mem::replace(&mut locked.state.is_destroyed, true) {
            return Err(INVALID);
        }
        let ended = (locked.kernel.take(), mem::take(&mut locked.state.triggers));
        let (channel, device) = (Arc::clone(&locked.state.channel), locked.state.device.take());
        let registration = locked.state.registration.take();
        let has_leftover = !self.event.get().is_null();
        drop(locked);
        // Unlocked, because on iWARP this waits for the outcome of a connect.
        drop(ended);
        if let Some(number) = registration {
            channel.unregister(number);
        }
        if has_leftover {
            self.keep_event(None);
        }
        if self.is_synchronous() {
            channel.close();
        }
        self.wait_for_acknowledgements("rdma_destroy_id", |_| true);
        drop(device);
        // SAFETY: `allocate` left this reference for the program, and only the first destroy gets here.
        unsafe { Arc::decrement_strong_count(Arc::as_ptr(self)) };
        Ok(())
    }
}

#[unsafe(no_mangle)]
extern "C" fn rdma_create_id(
    channel: Option<&Channel>,
    id: Out<*const Id>,
    context: *mut c_void,
    ps: c_uint,
) -> c_int {
    entry::status(|_| {
        let id = id.ok_or(INVALID)?;
        let is_datagram =
            [PortSpace::Udp, PortSpace::IpOverIb].iter().any(|space| ps == space.as_raw().into());
        let qp_type = if is_datagram { ibv::IBV_QPT_UD } else { ibv::IBV_QPT_RC };
        id.write(Arc::as_ptr(&Id::create(channel, context, ps, qp_type)?));
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_destroy_id(id: *const Id) -> c_int {
    // SAFETY: the id is null or live. A reference as the argument would have to outlive this call.
    entry::status(|_| unsafe { id.as_ref() }.ok_or(INVALID)?.share()?.destroy())
}
