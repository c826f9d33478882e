//! Turns bytes into calls of the C interface, on the model of the kernel. It panics if an event names
//! a destroyed id, a failure sets no errno, a stale handle reaches the kernel, or anything is leaked.
#![allow(clippy::undocumented_unsafe_blocks, reason = "it plays a C program, which tracks what is live")]

#[allow(dead_code)]
#[path = "../../src/abi.rs"]
mod abi;
#[path = "verbs.rs"]
mod verbs;

use std::ffi::{c_int, c_void};
use std::net::SocketAddr;
use std::ptr::{null, null_mut};
use std::rc::Rc;
use std::sync::{Arc, Once};

use abi::{kind, rdma_cm_event, rdma_cm_id, rdma_conn_param, rdma_event_channel};
use ucma::cm::PortSpace;
use ucma::internal::abi::{SockaddrStorage, encode_sockaddr};
use ucma::internal::sys::{Zeroed, errno, ibv_qp_attr, ibv_qp_init_attr};
use ucma_model::fuzz::Input;
use ucma_model::{Model, OneThread};

type Id = *const rdma_cm_id;
type Channel = *const rdma_event_channel;

unsafe extern "C" {
    fn rdma_create_event_channel() -> Channel;
    fn rdma_destroy_event_channel(channel: Channel);
    fn rdma_create_id(channel: Channel, id: &mut Id, context: *mut c_void, space: c_int) -> c_int;
    fn rdma_destroy_ep(id: Id);
    fn rdma_bind_addr(id: Id, address: &SockaddrStorage) -> c_int;
    fn rdma_listen(id: Id, backlog: c_int) -> c_int;
    fn rdma_resolve_addr(id: Id, source: *const c_void, peer: &SockaddrStorage, timeout: c_int) -> c_int;
    fn rdma_resolve_route(id: Id, timeout: c_int) -> c_int;
    fn rdma_create_qp(id: Id, pd: *mut c_void, attr: &mut ibv_qp_init_attr) -> c_int;
    fn rdma_destroy_qp(id: Id);
    fn rdma_create_srq(id: Id, pd: *mut c_void, attr: &mut [u64; 3]) -> c_int;
    fn rdma_destroy_srq(id: Id);
    fn rdma_init_qp_attr(id: Id, attr: &mut ibv_qp_attr, mask: &mut c_int) -> c_int;
    fn rdma_connect(id: Id, param: Option<&rdma_conn_param>) -> c_int;
    fn rdma_accept(id: Id, param: Option<&rdma_conn_param>) -> c_int;
    fn rdma_reject(id: Id, data: *const c_void, length: u8) -> c_int;
    fn rdma_establish(id: Id) -> c_int;
    fn rdma_notify(id: Id, event: c_int) -> c_int;
    fn rdma_disconnect(id: Id) -> c_int;
    fn rdma_migrate_id(id: Id, channel: Channel) -> c_int;
    fn rdma_join_multicast(id: Id, group: &SockaddrStorage, context: *mut c_void) -> c_int;
    fn rdma_leave_multicast(id: Id, group: &SockaddrStorage) -> c_int;
    fn rdma_get_request(listener: Id, id: &mut Id) -> c_int;
    fn rdma_get_cm_event(channel: Channel, event: &mut *mut rdma_cm_event) -> c_int;
    fn rdma_ack_cm_event(event: *mut rdma_cm_event) -> c_int;
}

/// How many events of each kind the program saw.
pub type Seen = [usize; 16];

struct Program<'a> {
    input: Input<'a>,
    model: Arc<Model>,
    channels: Vec<Channel>,
    ids: Vec<Id>,
    events: Vec<*mut rdma_cm_event>,
    seen: Seen,
}

pub fn c_calls(data: &[u8]) -> Seen {
    // With one thread, a destroy that waited for an acknowledgement would never return.
    static NOWAIT: Once = Once::new();
    NOWAIT.call_once(|| unsafe { std::env::set_var("UCMA_DESTROY", "nowait") });
    let model = Model::new(OneThread);
    let opener = Arc::clone(&model);
    assert!(rdmacm::stand_in_for_the_kernel(Some(Rc::new(move || opener.channel()))), "no debug assertions");

    let (channels, ids, events) = Default::default();
    let mut program = Program { input: Input(data), model, channels, ids, events, seen: Seen::default() };
    while !program.input.is_empty() {
        unsafe { program.step() };
    }
    unsafe {
        program.ids.into_iter().for_each(|id| rdma_destroy_ep(id));
        program.channels.into_iter().for_each(|channel| rdma_destroy_event_channel(channel));
        program.events.into_iter().for_each(|event| acknowledge(event));
    }
    rdmacm::stand_in_for_the_kernel(None);
    verbs::SHOULD_FAIL.set(false);
    program.model.assert_empty();
    assert_eq!(verbs::LIVE.get(), 0, "verbs objects are left");
    program.seen
}

fn succeeded(result: c_int) -> bool {
    assert!(result == 0 || (result == -1 && errno() > 0), "returned {result} with errno {}", errno());
    unsafe { *libc::__errno_location() = 0 };
    result == 0
}

/// All that an event points to must be readable until now, whatever has been destroyed.
unsafe fn acknowledge(event: *mut rdma_cm_event) {
    unsafe {
        let rdma_cm_event { id, listen_id, .. } = *event;
        for id in [id, listen_id].into_iter().filter(|id| !id.is_null()) {
            assert!(PortSpace::from_raw((*id).ps.get() as u16).is_some());
            std::hint::black_box((*id).channel.get().read());
        }
        assert_eq!(rdma_ack_cm_event(event), 0);
    }
}

fn sockaddr(address: SocketAddr) -> SockaddrStorage {
    encode_sockaddr(address.into()).0
}

impl Program<'_> {
    unsafe fn step(&mut self) {
        unsafe {
            match self.input.below(32) {
                0 if self.channels.len() < 4 => self.channels.push(rdma_create_event_channel()),
                1 if self.input.one_in(4) => {
                    self.input
                        .remove(&mut self.channels)
                        .inspect(|&channel| rdma_destroy_event_channel(channel));
                }
                2 => _ = self.input.remove(&mut self.ids).inspect(|&id| rdma_destroy_ep(id)),
                3..=5 => _ = self.input.remove(&mut self.events).inspect(|&event| acknowledge(event)),
                6 => self.mishap(),
                7..=10 if self.ids.len() < 32 => self.create_id(),
                11..=16 => _ = self.input.index(&self.ids).inspect(|&at| self.any_call(self.ids[at])),
                _ => self.fetch(),
            }
        }
    }

    fn mishap(&mut self) {
        let device = self.input.below(Model::DEVICES);
        match self.input.below(8) {
            0 => self.model.remove_device(device),
            1..=3 => self.model.add_device(device),
            4 => self.model.pass_time(),
            5 => self.model.fail_command(self.input.below(4) as u32, libc::ENOMEM),
            _ => verbs::SHOULD_FAIL.set(true),
        }
    }

    /// Null now and then, which makes an id synchronous.
    fn channel(&mut self) -> Channel {
        self.input
            .index(&self.channels)
            .filter(|_| !self.input.one_in(8))
            .map_or(null(), |at| self.channels[at])
    }

    fn address(&mut self) -> SockaddrStorage {
        sockaddr(Model::address(self.input.below(Model::DEVICES), 1))
    }

    unsafe fn create_id(&mut self) {
        let space = self.input.pick(&[PortSpace::Tcp, PortSpace::Tcp, PortSpace::Tcp, PortSpace::Udp]);
        let (mut id, address) = (null(), self.address());
        unsafe {
            if succeeded(rdma_create_id(self.channel(), &mut id, null_mut(), space.as_raw().into())) {
                self.ids.push(id);
                match self.input.below(4) {
                    0 => {}
                    1 => _ = succeeded(rdma_bind_addr(id, &address)) && succeeded(rdma_listen(id, 2)),
                    _ => _ = succeeded(rdma_resolve_addr(id, null(), &address, 1000)),
                }
            }
        }
    }

    /// Mostly it does what a well-behaved program would do next, in order to get far.
    unsafe fn fetch(&mut self) {
        let (channel, mut event) = (self.channel(), null_mut());
        unsafe {
            if !succeeded(rdma_get_cm_event(channel, &mut event)) {
                return;
            }
            let rdma_cm_event { id, listen_id, event: which, .. } = *event;
            self.events.push(event);
            self.seen[which as usize] += 1;
            assert_eq!((*id).channel.get(), channel);
            if which == kind::CONNECT_REQUEST {
                assert!(
                    self.ids.contains(&listen_id) && !self.ids.contains(&id) && !(*id).verbs.get().is_null()
                );
                self.ids.push(id);
            }
            assert!(self.ids.contains(&id), "an event for a destroyed id");
            if self.input.one_in(6) {
                return;
            }
            if matches!(which, kind::ROUTE_RESOLVED | kind::CONNECT_REQUEST) && !self.input.one_in(4) {
                create_qp(id);
            }
            let group = self.group();
            succeeded(match which {
                kind::ADDR_RESOLVED if self.input.one_in(6) => rdma_join_multicast(id, &group, null_mut()),
                kind::ADDR_RESOLVED => rdma_resolve_route(id, 1000),
                kind::ROUTE_RESOLVED => rdma_connect(id, Some(&self.param())),
                kind::CONNECT_REQUEST => rdma_accept(id, Some(&self.param())),
                kind::CONNECT_RESPONSE => rdma_establish(id),
                kind::ESTABLISHED | kind::DISCONNECTED => rdma_disconnect(id),
                _ => 0,
            });
        }
    }

    fn group(&mut self) -> SockaddrStorage {
        sockaddr(([239, 1, 1, self.input.below(2) as u8], 0).into())
    }

    fn param(&mut self) -> rdma_conn_param {
        static DATA: [u8; 255] = [7; 255];
        rdma_conn_param {
            private_data: if self.input.one_in(4) { null() } else { DATA.as_ptr().cast() },
            private_data_len: if self.input.one_in(8) { self.input.byte() } else { 8 },
            responder_resources: self.input.pick(&[0, 1, 4, 16, 16, 255, 255, 17]),
            initiator_depth: self.input.pick(&[1, 255]),
            qp_num: 1 << 23 | u32::from(self.input.byte()),
            ..Zeroed::zeroed()
        }
    }

    unsafe fn any_call(&mut self, id: Id) {
        let (address, group, param) = (self.address(), self.group(), self.param());
        let optional = Some(&param).filter(|_| !self.input.one_in(3));
        unsafe {
            succeeded(match self.input.below(20) {
                0 => rdma_bind_addr(id, &address),
                1 => rdma_listen(id, self.input.below(3) as c_int),
                2 => rdma_resolve_addr(id, null(), &address, 1000),
                3 => rdma_resolve_route(id, 1000),
                4 => rdma_connect(id, optional),
                5 => rdma_accept(id, optional),
                6 => rdma_reject(id, param.private_data, param.private_data_len),
                7 => rdma_establish(id),
                8 => rdma_notify(id, 4),
                9 => rdma_disconnect(id),
                10 | 11 => rdma_migrate_id(id, self.channel()),
                12 => rdma_join_multicast(id, &group, null_mut()),
                13 => rdma_leave_multicast(id, &group),
                14 if (*id).srq.get().is_null() => rdma_create_srq(id, null_mut(), &mut [0; 3]),
                15 => rdma_init_qp_attr(
                    id,
                    &mut ibv_qp_attr { qp_state: self.input.below(9) as u32, ..Zeroed::zeroed() },
                    &mut 0,
                ),
                16 => return create_qp(id),
                17 => return rdma_destroy_qp(id),
                18 => return rdma_destroy_srq(id),
                _ => {
                    let mut child = null();
                    let result = rdma_get_request(id, &mut child);
                    self.ids.extend(Some(child).filter(|_| result == 0));
                    result
                }
            });
        }
    }
}

unsafe fn create_qp(id: Id) {
    let mut attr = ibv_qp_init_attr::zeroed();
    (attr.cap.max_send_wr, attr.cap.max_recv_wr) = (1, 1);
    succeeded(unsafe { rdma_create_qp(id, null_mut(), &mut attr) });
}
