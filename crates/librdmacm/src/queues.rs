//! Creating and destroying an id's queue pair and shared receive queue, with their completion queues.

use std::cell::Cell;
use std::ffi::c_int;
use std::ptr::{self, null_mut};

use crate::entry::{self, INVALID, Result};
use crate::ibv::{self, ibv_comp_channel, ibv_cq, ibv_pd, ibv_qp, ibv_srq};
use crate::ibv::{ibv_qp_init_attr, ibv_qp_init_attr_ex, ibv_srq_init_attr, ibv_srq_init_attr_ex};
use crate::id::Id;
use crate::multicast;
use crate::queue_pair::Qp;

/// The start of a growing struct, with zeros where a provider may look for the rest.
#[repr(C)]
struct Padded<T>(T, [u64; 32]);

/// Objects that are no longer in their id's struct. Dropping this destroys them, which can wait for
/// the program or the peer, so the id should be unlocked by then.
struct Removed {
    qp: *mut ibv_qp,
    srq: *mut ibv_srq,
    cqs: [*mut ibv_cq; 2],
    channels: [*mut ibv_comp_channel; 2],
}

impl Removed {
    const NOTHING: Self =
        Self { qp: null_mut(), srq: null_mut(), cqs: [null_mut(); 2], channels: [null_mut(); 2] };

    /// Adds the id's completion queues, unless something that is left uses them.
    fn with_unused_cqs(mut self, id: &Id) -> Self {
        let serve_the_srq = id.qp_type.get() == ibv::IBV_QPT_XRC_RECV && !id.srq.get().is_null();
        if id.qp.get().is_null() && !serve_the_srq {
            self.cqs = [id.recv_cq.take(), id.send_cq.take()];
            self.channels = [id.recv_cq_channel.take(), id.send_cq_channel.take()];
        }
        self
    }
}

impl Drop for Removed {
    fn drop(&mut self) {
        fn distinct<T>([first, second]: [*mut T; 2]) -> impl Iterator<Item = *mut T> {
            [first, if second == first { null_mut() } else { second }]
                .into_iter()
                .filter(|one| !one.is_null())
        }
        // SAFETY: these were the id's to destroy, and nothing leads to them any more.
        unsafe {
            if !self.qp.is_null() {
                ibv::ibv_destroy_qp(self.qp);
            }
            if !self.srq.is_null() {
                ibv::ibv_destroy_srq(self.srq);
            }
            distinct(self.cqs).for_each(|cq| _ = ibv::ibv_destroy_cq(cq));
            distinct(self.channels).for_each(|channel| _ = ibv::ibv_destroy_comp_channel(channel));
        }
    }
}

impl Id {
    /// The completion queue for one direction: the program's, the id's, or a new one for the id.
    fn choose_cq(
        &self,
        given: *mut ibv_cq,
        (cq, channel): (&Cell<*mut ibv_cq>, &Cell<*mut ibv_comp_channel>),
        entries: u32,
    ) -> Result<*mut ibv_cq> {
        if !given.is_null() {
            return Ok(given);
        }
        if cq.get().is_null() && entries > 0 {
            let (context, id) = (self.verbs.get(), ptr::from_ref(self).cast_mut().cast());
            // SAFETY: the id has a device, and the channel is made on it.
            unsafe {
                channel.set(ibv::created(ibv::ibv_create_comp_channel(context))?.as_ptr());
                cq.set(
                    ibv::created(ibv::ibv_create_cq(context, entries.cast_signed(), id, channel.get(), 0))?
                        .as_ptr(),
                );
            }
        }
        Ok(cq.get())
    }

    /// # Safety
    /// As for `ibv_create_qp_ex`, except that the domains and queues may be missing.
    unsafe fn create_qp_ex(&self, attr: *mut ibv_qp_init_attr_ex) -> Result<()> {
        self.with(|kernel, state| {
            // SAFETY: the caller's promise.
            let (device, wanted) = (state.device()?, unsafe { &mut *attr });
            let clashes =
                |own: *mut ibv_cq, given: *mut ibv_cq| !own.is_null() && !given.is_null() && own != given;
            if wanted.comp_mask & ibv::QP_HAS_PD == 0 || wanted.pd.is_null() {
                (wanted.pd, wanted.comp_mask) = (self.pd.get(), wanted.comp_mask | ibv::QP_HAS_PD);
            }
            // SAFETY: the domain is null or live.
            if unsafe { wanted.pd.as_ref() }.is_none_or(|pd| pd.context != self.verbs.get())
                || !self.qp.get().is_null()
                || clashes(self.recv_cq.get(), wanted.recv_cq)
                || clashes(self.send_cq.get(), wanted.send_cq)
            {
                return Err(INVALID);
            }
            let has_xrcd = wanted.comp_mask & ibv::QP_HAS_XRCD != 0 && !wanted.xrcd.is_null();
            if self.qp_type.get() == ibv::IBV_QPT_XRC_RECV && !has_xrcd {
                (wanted.xrcd, wanted.comp_mask) = (device.xrcd()?, wanted.comp_mask | ibv::QP_HAS_XRCD);
            }

            let given = (wanted.send_cq, wanted.recv_cq);
            let mut create = || {
                let (recv, send) =
                    ((&self.recv_cq, &self.recv_cq_channel), (&self.send_cq, &self.send_cq_channel));
                wanted.recv_cq = self.choose_cq(wanted.recv_cq, recv, wanted.cap.max_recv_wr)?;
                wanted.send_cq = self.choose_cq(wanted.send_cq, send, wanted.cap.max_send_wr)?;
                if wanted.srq.is_null() {
                    wanted.srq = self.srq.get();
                }
                let pd = wanted.pd;
                // SAFETY: the caller's promise, and what was missing is filled in.
                self.qp.set(unsafe { ibv::create_qp(self.verbs.get(), attr) }?.as_ptr());
                kernel.prepare(Qp::of(self).ok_or(INVALID)?)?;
                self.pd.set(pd);
                Ok(())
            };
            create().inspect_err(|_| {
                drop(Removed { qp: self.qp.take(), ..Removed::NOTHING }.with_unused_cqs(self));
                // SAFETY: the caller's promise. A retry must not find the queues that were just destroyed.
                unsafe { ((*attr).send_cq, (*attr).recv_cq) = given };
            })
        })
    }

    /// # Safety
    /// As for `ibv_create_qp`, except that the domain and queues may be null.
    pub unsafe fn create_qp(&self, pd: *mut ibv_pd, attr: &mut ibv_qp_init_attr) -> Result<()> {
        let ibv_qp_init_attr { qp_context, send_cq, recv_cq, srq, cap, qp_type, sq_sig_all } = *attr;
        let (comp_mask, xrcd) = (ibv::QP_HAS_PD, null_mut());
        let start = ibv_qp_init_attr_ex {
            qp_context,
            send_cq,
            recv_cq,
            srq,
            cap,
            qp_type,
            sq_sig_all,
            comp_mask,
            pd,
            xrcd,
        };
        let mut extended = Padded(start, [0; 32]);
        // SAFETY: the caller's promise.
        let outcome = unsafe { self.create_qp_ex((&raw mut extended).cast()) };
        let ibv_qp_init_attr_ex { send_cq, recv_cq, srq, cap, .. } = extended.0;
        *attr = ibv_qp_init_attr { send_cq, recv_cq, srq, cap, ..*attr };
        outcome
    }

    /// # Safety
    /// As for `ibv_create_srq_ex`, except that the domains and the completion queue may be missing.
    unsafe fn create_srq_ex(&self, attr: *mut ibv_srq_init_attr_ex) -> Result<()> {
        self.with(|_, state| {
            // SAFETY: the caller's promise.
            let (device, wanted) = (state.device()?, unsafe { &mut *attr });
            let mask = wanted.comp_mask;
            if mask & ibv::SRQ_HAS_TYPE == 0 {
                return Err(INVALID);
            }
            if mask & ibv::SRQ_HAS_PD == 0 || wanted.pd.is_null() {
                (wanted.pd, wanted.comp_mask) = (self.pd.get(), mask | ibv::SRQ_HAS_PD);
            }
            let mut create = || {
                if wanted.srq_type == ibv::SRQ_XRC {
                    if mask & ibv::SRQ_HAS_XRCD == 0 || wanted.xrcd.is_null() {
                        wanted.xrcd = device.xrcd()?;
                    }
                    let given = if mask & ibv::SRQ_HAS_CQ == 0 { null_mut() } else { wanted.cq };
                    wanted.cq =
                        self.choose_cq(given, (&self.recv_cq, &self.recv_cq_channel), wanted.attr.max_wr)?;
                    wanted.comp_mask |= ibv::SRQ_HAS_XRCD | ibv::SRQ_HAS_CQ;
                }
                // SAFETY: the caller's promise, and what was missing is filled in.
                self.srq.set(unsafe { ibv::create_srq(self.verbs.get(), attr) }?.as_ptr());
                Ok(())
            };
            create().inspect_err(|_| drop(Removed::NOTHING.with_unused_cqs(self)))
        })
    }

    /// In a forked child it only forgets the queue pair: destroying it would break the parent's.
    pub fn destroy_qp(&self) {
        let removed = self.lock().map(|mut locked| {
            multicast::detach_all(self, &mut locked.state);
            Removed { qp: self.qp.take(), ..Removed::NOTHING }.with_unused_cqs(self)
        });
        if removed.is_err() {
            self.qp.take();
        }
    }

    pub fn destroy_srq(&self) {
        let removed = self
            .lock()
            .map(|_locked| Removed { srq: self.srq.take(), ..Removed::NOTHING }.with_unused_cqs(self));
        if removed.is_err() {
            self.srq.take();
        }
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_create_qp(
    id: Option<&Id>,
    pd: *mut ibv_pd,
    attr: Option<&mut ibv_qp_init_attr>,
) -> c_int {
    // SAFETY: the program's objects are null or live.
    entry::status(|_| unsafe { id.ok_or(INVALID)?.create_qp(pd, attr.ok_or(INVALID)?) })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_create_qp_ex(id: Option<&Id>, attr: *mut ibv_qp_init_attr_ex) -> c_int {
    // SAFETY: the program's objects are null or live.
    entry::status(|_| unsafe { id.filter(|_| !attr.is_null()).ok_or(INVALID)?.create_qp_ex(attr) })
}

#[unsafe(no_mangle)]
extern "C" fn rdma_destroy_qp(id: Option<&Id>) {
    entry::void(|| id.into_iter().for_each(Id::destroy_qp));
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_create_srq(
    id: Option<&Id>,
    pd: *mut ibv_pd,
    attr: Option<&mut ibv_srq_init_attr>,
) -> c_int {
    entry::status(|_| {
        let (id, plain) = id.zip(attr).ok_or(INVALID)?;
        let start = ibv_srq_init_attr_ex {
            srq_context: plain.srq_context,
            attr: plain.attr,
            comp_mask: ibv::SRQ_HAS_TYPE | ibv::SRQ_HAS_PD,
            srq_type: if id.qp_type.get() == ibv::IBV_QPT_XRC_RECV { ibv::SRQ_XRC } else { ibv::SRQ_BASIC },
            pd,
            xrcd: null_mut(),
            cq: null_mut(),
        };
        let mut extended = Padded(start, [0; 32]);
        // SAFETY: the program's domain is null or live.
        let outcome = unsafe { id.create_srq_ex((&raw mut extended).cast()) };
        plain.attr = extended.0.attr;
        outcome
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_create_srq_ex(id: Option<&Id>, attr: *mut ibv_srq_init_attr_ex) -> c_int {
    // SAFETY: the program's objects are null or live.
    entry::status(|_| unsafe { id.filter(|_| !attr.is_null()).ok_or(INVALID)?.create_srq_ex(attr) })
}

#[unsafe(no_mangle)]
extern "C" fn rdma_destroy_srq(id: Option<&Id>) {
    entry::void(|| id.into_iter().for_each(Id::destroy_srq));
}
