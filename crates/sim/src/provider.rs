//! libibverbs' functions, on the simulated devices.
//!
//! Their callers keep to libibverbs' rules: each pointer is valid, and each object is one of ours that has not
//! been destroyed. The `unsafe` here rests on that alone.

use std::collections::VecDeque;
use std::ffi::{c_char, c_int, c_uint, c_void};
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::{mem, ptr, slice};

use libc::{EINVAL, EIO, EOPNOTSUPP};
use ucma::internal::abi::Errno;
use ucma::internal::sys::*;

use crate::nic::memory::{Key, Registration, total_len};
use crate::nic::queue_pair::{QueuePair, Work};
use crate::nic::queues::{Arming, CompletionQueue, Notices, Receive, Receives, SharedQueue, Subject};
use crate::nic::{self, Address, Operation};
use crate::signal::Signal;
use crate::threads::{self, Core};
use crate::world::World;

const MOST_COMPLETIONS: c_int = (1 << 22) - 1;
const MOST_OBJECTS: c_int = 1 << 18;
const LONGEST_MESSAGE: u32 = 1 << 31;

/// A struct of libibverbs, with what leads from it to the simulated object.
#[repr(C)]
struct Object<T> {
    raw: T,
    owner: Owner,
    /// Keeps the descriptor in `raw` open, even once its process is killed.
    signal: Option<Signal>,
}

#[derive(Clone)]
struct Owner {
    core: Arc<Core>,
    process: usize,
    device: usize,
    /// The open device, and the object itself.
    context: u32,
    handle: u32,
}

impl Owner {
    /// Runs one call, before which another thread may have a turn.
    fn call<V>(&self, call: impl FnOnce(&mut World) -> V) -> V {
        threads::step();
        self.core.with_world(call)
    }

    fn object(&self, kind: &'static str) -> nic::Object {
        nic::Object { process: self.process, device: self.device, kind }
    }

    fn subject<T>(&self, raw: *mut T) -> Subject {
        Subject { context: self.context, address: raw.expose_provenance() }
    }

    /// Allocates a struct of zeros. `T` must be one of C's.
    unsafe fn allocate<T>(&self) -> *mut Object<T> {
        // SAFETY: zeros are a value of such a struct.
        Box::into_raw(Box::new(Object { raw: unsafe { mem::zeroed() }, owner: self.clone(), signal: None }))
    }

    /// Makes an object on the same device. `fill` gets its handle and its struct.
    unsafe fn create<T>(
        &self,
        kind: &'static str,
        fill: impl FnOnce(&mut World, u32, *mut T) -> Result<(), Errno>,
    ) -> *mut T {
        // SAFETY: the allocation is ours alone until it is returned.
        unsafe {
            let object = self.allocate::<T>();
            let fill = |world: &mut World, handle| fill(world, handle, object.cast());
            match self.call(|world| world.create(self.object(kind), fill)) {
                Ok(handle) => {
                    (*object).owner.handle = handle;
                    object.cast()
                }
                Err(errno) => {
                    drop(Box::from_raw(object));
                    null(errno)
                }
            }
        }
    }
}

unsafe fn owner<'a, T>(raw: *mut T) -> &'a Owner {
    // SAFETY: each of our structs is the start of an `Object`.
    unsafe { &(*raw.cast::<Object<T>>()).owner }
}

unsafe fn handle<T>(raw: *mut T) -> Option<u32> {
    // SAFETY: as above.
    (!raw.is_null()).then(|| unsafe { owner(raw) }.handle)
}

fn null<T>(errno: Errno) -> *mut T {
    nix::errno::Errno::set_raw(errno);
    ptr::null_mut()
}

fn code(outcome: Result<(), Errno>) -> c_int {
    outcome.err().unwrap_or(0)
}

fn write_text(field: &mut [c_char], text: &str) {
    field.iter_mut().zip(text.bytes()).for_each(|(place, byte)| *place = byte as c_char);
}

unsafe fn ranges(list: *const ibv_sge, count: c_int) -> Vec<ibv_sge> {
    // SAFETY: a request has that many.
    (0..count.max(0) as usize).map(|index| unsafe { *list.add(index) }).collect()
}

unsafe fn work_of(request: &ibv_send_wr) -> Work {
    // SAFETY: the unions are plain numbers, and inline ranges are readable during the post.
    unsafe {
        let ranges = ranges(request.sg_list, request.num_sge);
        let (rdma, atomic) = (request.wr.rdma, request.wr.atomic);
        let mut operation = Operation {
            opcode: request.opcode,
            flags: request.send_flags,
            immediate: request.__bindgen_anon_1.imm_data,
            remote: ibv_sge { addr: rdma.remote_addr, length: total_len(&ranges) as u32, lkey: rdma.rkey },
            compare_add: atomic.compare_add,
            swap: atomic.swap,
        };
        if operation.is_atomic() {
            operation.remote.lkey = atomic.rkey;
        }
        let bytes = |range: &ibv_sge| {
            slice::from_raw_parts(
                ptr::with_exposed_provenance::<u8>(range.addr as usize),
                range.length as usize,
            )
        };
        let inline = (request.send_flags & IBV_SEND_INLINE != 0 && !operation.fetches())
            .then(|| ranges.iter().filter(|range| range.length > 0).flat_map(bytes).copied().collect());
        Work { number: 0, wr_id: request.wr_id, operation, ranges, inline }
    }
}

/// Posts a chain, up to the first request that is refused. `post` gives the next one.
unsafe fn post_chain<R>(
    owner: &Owner,
    mut request: *mut R,
    refused: *mut *mut R,
    post: impl Fn(&mut World, &R) -> Result<*mut R, Errno>,
) -> c_int {
    threads::note_progress(true);
    code(owner.call(|world| {
        // SAFETY: each request of a chain is valid, and the caller has given a place for the refused one.
        unsafe {
            while let Some(current) = request.as_ref() {
                request = post(world, current).inspect_err(|_| refused.write(request))?;
            }
        }
        Ok(())
    }))
}

unsafe extern "C" fn destroy<T>(raw: *mut T) -> c_int {
    // SAFETY: it came from `Owner::create`, and is destroyed once.
    let object = unsafe { Box::from_raw(raw.cast::<Object<T>>()) };
    let owner = &object.owner;
    owner.call(|world| {
        world.destroy(owner.process, owner.handle);
        if world.has_device(owner.process, owner.device) { 0 } else { EIO }
    })
}

macro_rules! functions {
    ($(fn $name:ident($($argument:tt: $type:ty),* $(,)?) $(-> $output:ty)? $body:block)*) => {$(
        #[allow(unused_unsafe)]
        unsafe extern "C" fn $name($($argument: $type),*) $(-> $output)? {
            // SAFETY: see the top of the file.
            unsafe { $body }
        }
    )*};
}

functions! {
    fn get_device_list(count: *mut c_int) -> *mut *mut ibv_device {
        let found = threads::current(|seat| (Arc::clone(&seat.core), seat.process));
        let Some((core, process)) = found else { return null(libc::ENOSYS) };
        let present: Vec<_> = core.with_world(|world| {
            let devices = world.host_of(process).devices.iter().copied().enumerate();
            let present = devices.filter(|&(_, device)| world.has_device(process, device));
            present.map(|(number, device)| (number, device, world.adapters[device])).collect()
        });
        *count = present.len() as c_int;
        let list = present.into_iter().map(|(number, device, adapter)| {
            let owner = Owner { core: Arc::clone(&core), process, device, context: 0, handle: 0 };
            let object = owner.allocate::<ibv_device>();
            let raw = &mut (*object).raw;
            write_text(&mut raw.name, &format!("sim{number}"));
            write_text(&mut raw.dev_name, "simulated");
            raw.transport_type = if adapter.is_iwarp { IBV_TRANSPORT_IWARP } else { IBV_TRANSPORT_IB };
            object.cast()
        });
        Box::into_raw(list.chain([ptr::null_mut()]).collect::<Box<[*mut ibv_device]>>()).cast()
    }

    fn free_device_list(list: *mut *mut ibv_device) {
        let count = (0..).take_while(|&at| !(*list.add(at)).is_null()).count();
        for &device in &Box::from_raw(ptr::slice_from_raw_parts_mut(list, count + 1))[..count] {
            drop(Box::from_raw(device.cast::<Object<ibv_device>>()));
        }
    }

    fn get_device_index(device: *mut ibv_device) -> c_int {
        owner(device).device as c_int
    }

    fn get_device_guid(device: *mut ibv_device) -> u64 {
        let owner = owner(device);
        owner.core.with_world(|world| world.kernel.devices[owner.device].guid.to_be())
    }

    fn open_device(device: *mut ibv_device) -> *mut ibv_context {
        // After a failure here the library would look at the real /dev for the cause.
        let owner = owner(device);
        let spare = |left: Option<u32>| left.map(|left| left.saturating_add(1));
        let context = owner.call(|world| {
            let host = &mut world.hosts[world.processes[owner.process].host];
            host.calls_until_failure = spare(host.calls_until_failure);
            let events = Notices::new()?;
            let signal = events.signal.clone();
            let keep = |world: &mut World, handle| {
                world.nic.contexts.insert(handle, events);
                Ok(())
            };
            world.create(owner.object("open device"), keep).map(|handle| (handle, signal))
        });
        let (handle, signal) = match context {
            Ok(made) => made,
            Err(errno) => return null(errno),
        };
        let object = Owner { context: handle, handle, ..owner.clone() }.allocate::<ibv_context>();
        let raw = &mut (*object).raw;
        (raw.cmd_fd, raw.async_fd, raw.num_comp_vectors) = (-1, signal.0.as_raw_fd(), 1);
        raw.ops.post_send = Some(post_send);
        raw.ops.post_recv = Some(post_recv);
        raw.ops.poll_cq = Some(poll_cq);
        raw.ops.req_notify_cq = Some(req_notify_cq);
        raw.ops.post_srq_recv = Some(post_srq_recv);
        (*object).signal = Some(signal);
        object.cast()
    }

    fn query_device(context: *mut ibv_context, attributes: *mut ibv_device_attr) -> c_int {
        let owner = owner(context);
        let adapter = owner.call(|world| world.adapters[owner.device]);
        let depth = adapter.queue_depth as c_int;
        *attributes = ibv_device_attr {
            phys_port_cnt: 1,
            max_qp: MOST_OBJECTS,
            max_mr: MOST_OBJECTS,
            max_mr_size: u64::MAX,
            max_cqe: MOST_COMPLETIONS,
            max_qp_wr: depth,
            max_srq_wr: if adapter.has_shared_queues { depth } else { 0 },
            max_sge: adapter.send_ranges as c_int,
            max_srq_sge: adapter.receive_ranges as c_int,
            max_sge_rd: adapter.read_ranges as c_int,
            max_qp_rd_atom: adapter.read_depth.into(),
            max_qp_init_rd_atom: adapter.read_depth.into(),
            atomic_cap: if adapter.has_atomics { IBV_ATOMIC_HCA } else { IBV_ATOMIC_NONE },
            ..ibv_device_attr::zeroed()
        };
        write_text(&mut (*attributes).fw_ver, "simulated");
        0
    }

    fn query_port(context: *mut ibv_context, _: u8, attributes: *mut ibv_port_attr) -> c_int {
        const ETHERNET: u8 = 2;
        let owner = owner(context);
        let (has_device, is_down) = owner.call(|world| {
            (world.has_device(owner.process, owner.device), world.kernel.devices[owner.device].is_down)
        });
        *attributes = ibv_port_attr {
            state: if is_down { IBV_PORT_DOWN } else { IBV_PORT_ACTIVE },
            max_mtu: IBV_MTU_4096,
            active_mtu: IBV_MTU_1024,
            gid_tbl_len: 1,
            max_msg_sz: LONGEST_MESSAGE,
            link_layer: ETHERNET,
            ..ibv_port_attr::zeroed()
        };
        if has_device { 0 } else { EIO }
    }

    fn query_gid(context: *mut ibv_context, _: u8, _: c_int, gid: *mut ibv_gid) -> c_int {
        let owner = owner(context);
        (*gid).raw = owner.call(|world| world.kernel.devices[owner.device].gid());
        0
    }

    fn get_async_event(context: *mut ibv_context, raw: *mut ibv_async_event) -> c_int {
        let owner = owner(context);
        code(owner.call(|world| {
            let has_device = world.has_device(owner.process, owner.device);
            let event = world.nic.contexts.get_mut(&owner.handle).ok_or(EIO)?.pop(has_device)?;
            ((*raw).event_type, (*raw).element.qp) = (event.kind, ptr::with_exposed_provenance_mut(event.address));
            if matches!(event.kind, IBV_EVENT_PORT_ACTIVE | IBV_EVENT_PORT_ERR) {
                (*raw).element.port_num = 1;
            }
            Ok(())
        }))
    }

    fn alloc_pd(context: *mut ibv_context) -> *mut ibv_pd {
        owner(context).create("protection domain", |_, _, raw: *mut ibv_pd| {
            (*raw).context = context;
            Ok(())
        })
    }

    fn reg_mr(pd: *mut ibv_pd, start: *mut c_void, len: usize, access: c_uint) -> *mut ibv_mr {
        let owner = owner(pd);
        owner.create("registration", |world, handle, raw: *mut ibv_mr| {
            let is_written = access & (IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC) != 0;
            if is_written && access & IBV_ACCESS_LOCAL_WRITE == 0 {
                return Err(EINVAL);
            }
            ((*raw).pd, (*raw).addr, (*raw).length) = (pd, start, len as _);
            ((*raw).lkey, (*raw).rkey) = (Key::Local.of(handle), Key::Remote.of(handle));
            let (address, len) = (start.expose_provenance() as u64, len as u64);
            world.pin(owner.process, handle, Registration { domain: owner.handle, address, len, access })
        })
    }

    fn create_comp_channel(context: *mut ibv_context) -> *mut ibv_comp_channel {
        owner(context).create("completion channel", |world, handle, raw: *mut ibv_comp_channel| {
            let notices = Notices::new()?;
            (*raw).fd = notices.signal.0.as_raw_fd();
            (*raw.cast::<Object<ibv_comp_channel>>()).signal = Some(notices.signal.clone());
            world.nic.channels.insert(handle, notices);
            Ok(())
        })
    }

    // After a failure the library would close the descriptor again.
    fn destroy_comp_channel(channel: *mut ibv_comp_channel) -> c_int {
        destroy(channel);
        0
    }

    fn create_cq(
        context: *mut ibv_context,
        capacity: c_int,
        cq_context: *mut c_void,
        channel: *mut ibv_comp_channel,
        _: c_int,
    ) -> *mut ibv_cq {
        let owner = owner(context);
        owner.create("completion queue", |world, number, raw: *mut ibv_cq| {
            if !(1..=MOST_COMPLETIONS).contains(&capacity) {
                return Err(EINVAL);
            }
            ((*raw).context, (*raw).channel) = (context, channel);
            ((*raw).cq_context, (*raw).cqe) = (cq_context, capacity);
            let queue = CompletionQueue {
                subject: owner.subject(raw),
                channel: handle(channel),
                capacity: capacity as usize,
                entries: VecDeque::new(),
                arming: Arming::None,
                is_overrun: false,
            };
            world.nic.completion_queues.insert(number, queue);
            Ok(())
        })
    }

    fn get_cq_event(channel: *mut ibv_comp_channel, cq: *mut *mut ibv_cq, context: *mut *mut c_void) -> c_int {
        let owner = owner(channel);
        let outcome = owner.call(|world| {
            let has_device = world.has_device(owner.process, owner.device);
            let queue = world.nic.channels.get_mut(&owner.handle).ok_or(EIO)?.pop(has_device)?;
            *cq = ptr::with_exposed_provenance_mut(world.nic.completion_queues[&queue].subject.address);
            *context = (**cq).cq_context;
            Ok(())
        });
        threads::note_progress(outcome.is_ok());
        code(outcome)
    }

    fn req_notify_cq(cq: *mut ibv_cq, is_solicited_only: c_int) -> c_int {
        let owner = owner(cq);
        code(owner.call(|world| {
            let queue = world.nic.completion_queues.get_mut(&owner.handle).ok_or(EIO)?;
            queue.arming = queue.arming.max(if is_solicited_only == 0 { Arming::Any } else { Arming::Solicited });
            Ok(())
        }))
    }

    fn poll_cq(cq: *mut ibv_cq, most: c_int, completions: *mut ibv_wc) -> c_int {
        let owner = owner(cq);
        match owner.call(|world| world.nic.poll(owner.handle, most.max(0) as usize)) {
            Ok(taken) => {
                ptr::copy_nonoverlapping(taken.as_ptr(), completions, taken.len());
                threads::note_progress(!taken.is_empty());
                taken.len() as c_int
            }
            Err(errno) => -errno,
        }
    }

    fn create_qp(pd: *mut ibv_pd, init: *mut ibv_qp_init_attr) -> *mut ibv_qp {
        let (owner, init) = (owner(pd), *init);
        owner.create("queue pair", |world, number, raw: *mut ibv_qp| {
            let (adapter, cap) = (world.adapters[owner.device], init.cap);
            if init.qp_type != IBV_QPT_RC {
                return Err(EOPNOTSUPP);
            }
            if cap.max_send_wr.max(cap.max_recv_wr) > adapter.queue_depth
                || cap.max_send_sge > adapter.send_ranges
                || cap.max_recv_sge > adapter.receive_ranges
                || cap.max_inline_data > adapter.inline
            {
                return Err(EINVAL);
            }
            ((*raw).qp_num, (*raw).qp_type) = (number, init.qp_type);
            ((*raw).context, (*raw).pd) = ((*pd).context, pd);
            let qp = QueuePair {
                subject: owner.subject(raw),
                address: Address { device: owner.device, qp: number },
                adapter,
                domain: owner.handle,
                send_cq: handle(init.send_cq).ok_or(EINVAL)?,
                receive_cq: handle(init.recv_cq).ok_or(EINVAL)?,
                shared_queue: handle(init.srq),
                receives: Receives::new(cap.max_recv_wr, cap.max_recv_sge),
                attributes: ibv_qp_attr { cap, ..ibv_qp_attr::zeroed() },
                resets: 0,
                peer_device: None,
                id: None,
                posted: 0,
                freed: 0,
                requester: Default::default(),
                responder: Default::default(),
            };
            world.nic.queue_pairs.insert(number, qp);
            Ok(())
        })
    }

    fn modify_qp(qp: *mut ibv_qp, attributes: *mut ibv_qp_attr, mask: c_int) -> c_int {
        let owner = owner(qp);
        code(owner.call(|world| {
            world.enter_kernel(owner.process, owner.device)?;
            let gid = (*attributes).ah_attr.grh.dgid.raw;
            let peer_device = world.kernel.devices.iter().position(|device| device.gid() == gid);
            world.nic.modify_queue_pair(owner.handle, &*attributes, mask as u32, peer_device)
        }))
    }

    fn query_qp(qp: *mut ibv_qp, attributes: *mut ibv_qp_attr, _: c_int, _: *mut ibv_qp_init_attr) -> c_int {
        let owner = owner(qp);
        code(owner.call(|world| {
            world.enter_kernel(owner.process, owner.device)?;
            *attributes = world.nic.queue_pairs.get(&owner.handle).ok_or(EIO)?.attributes;
            Ok(())
        }))
    }

    fn post_send(qp: *mut ibv_qp, first: *mut ibv_send_wr, refused: *mut *mut ibv_send_wr) -> c_int {
        let owner = owner(qp);
        post_chain(owner, first, refused, |world, request| {
            world.nic.post_send(owner.handle, work_of(request)).map(|()| request.next)
        })
    }

    fn post_recv(qp: *mut ibv_qp, first: *mut ibv_recv_wr, refused: *mut *mut ibv_recv_wr) -> c_int {
        let owner = owner(qp);
        post_chain(owner, first, refused, |world, request| {
            let receive = Receive { wr_id: request.wr_id, ranges: ranges(request.sg_list, request.num_sge) };
            world.nic.post_receive(owner.handle, receive).map(|()| request.next)
        })
    }

    fn create_srq(pd: *mut ibv_pd, init: *mut ibv_srq_init_attr) -> *mut ibv_srq {
        let (owner, init) = (owner(pd), *init);
        owner.create("shared receive queue", |world, handle, raw: *mut ibv_srq| {
            let adapter = world.adapters[owner.device];
            if !adapter.has_shared_queues {
                return Err(EOPNOTSUPP);
            }
            if init.attr.max_wr > adapter.queue_depth || init.attr.max_sge > adapter.receive_ranges {
                return Err(EINVAL);
            }
            ((*raw).srq_context, (*raw).pd) = (init.srq_context, pd);
            let receives = Receives::new(init.attr.max_wr, init.attr.max_sge);
            world.nic.shared_queues.insert(handle, SharedQueue { subject: owner.subject(raw), receives, limit: 0 });
            Ok(())
        })
    }

    fn modify_srq(srq: *mut ibv_srq, attributes: *mut ibv_srq_attr, mask: c_int) -> c_int {
        let owner = owner(srq);
        code(owner.call(|world| {
            world.enter_kernel(owner.process, owner.device)?;
            let queue = world.nic.shared_queues.get_mut(&owner.handle).ok_or(EIO)?;
            match (*attributes).srq_limit {
                _ if mask as u32 != IBV_SRQ_LIMIT => return Err(EOPNOTSUPP),
                limit if limit > queue.receives.depth => return Err(EINVAL),
                limit => queue.limit = limit,
            }
            Ok(())
        }))
    }

    fn post_srq_recv(srq: *mut ibv_srq, first: *mut ibv_recv_wr, refused: *mut *mut ibv_recv_wr) -> c_int {
        let owner = owner(srq);
        post_chain(owner, first, refused, |world, request| {
            let receive = Receive { wr_id: request.wr_id, ranges: ranges(request.sg_list, request.num_sge) };
            let queue = world.nic.shared_queues.get_mut(&owner.handle).ok_or(EIO)?;
            queue.receives.post(receive).map(|()| request.next)
        })
    }

    // No other thread runs between a fetch and these, so there is nothing to hold up.
    fn ack_async_event(_: *mut ibv_async_event) {}
    fn ack_cq_events(_: *mut ibv_cq, _: c_uint) {}

    // Datagrams are not modelled.
    fn create_ah(_: *mut ibv_pd, _: *mut ibv_ah_attr) -> *mut ibv_ah {
        null(EOPNOTSUPP)
    }

    fn init_ah_from_wc(_: *mut ibv_context, _: u8, _: *mut ibv_wc, _: *mut ibv_grh, _: *mut ibv_ah_attr) -> c_int {
        EOPNOTSUPP
    }

    fn change_multicast(_: *mut ibv_qp, _: *const ibv_gid, _: u16) -> c_int {
        EOPNOTSUPP
    }
}

pub static LIBRARY: Library = Library {
    ibv_get_device_list: get_device_list,
    ibv_free_device_list: free_device_list,
    ibv_get_device_guid: get_device_guid,
    ibv_get_device_index: Some(get_device_index),
    ibv_open_device: open_device,
    ibv_close_device: destroy,
    ibv_query_device: query_device,
    ibv_query_port: query_port,
    ibv_query_gid: query_gid,
    ibv_get_async_event: get_async_event,
    ibv_ack_async_event: ack_async_event,
    ibv_alloc_pd: alloc_pd,
    ibv_dealloc_pd: destroy,
    ibv_reg_mr: reg_mr,
    ibv_dereg_mr: destroy,
    ibv_create_comp_channel: create_comp_channel,
    ibv_destroy_comp_channel: destroy_comp_channel,
    ibv_create_cq: create_cq,
    ibv_destroy_cq: destroy,
    ibv_get_cq_event: get_cq_event,
    ibv_ack_cq_events: ack_cq_events,
    ibv_create_qp: create_qp,
    ibv_modify_qp: modify_qp,
    ibv_query_qp: query_qp,
    ibv_destroy_qp: destroy,
    ibv_create_srq: create_srq,
    ibv_modify_srq: modify_srq,
    ibv_destroy_srq: destroy,
    ibv_create_ah: create_ah,
    ibv_init_ah_from_wc: init_ah_from_wc,
    ibv_destroy_ah: destroy,
    ibv_attach_mcast: change_multicast,
    ibv_detach_mcast: change_multicast,
    ibv_reg_dmabuf_mr: None,
    ibv_query_ece: None,
    ibv_set_ece: None,
};
