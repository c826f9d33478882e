//! Bytes that the library has to make sense of: the kernel's replies, and addresses.

use std::fmt::Debug;
use std::fs::File;
use std::hint::black_box;
use std::mem::offset_of;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, LazyLock, Mutex};
use std::time::Duration;

use ucma::cm::{Event, Identifier, Membership, Params, PortSpace, QpState};
use ucma::internal::abi::{self, Call, Command, Errno, EventReply, GetEvent, Kernel};
use ucma::internal::{Table, channel_on};
use ucma::{Address, Result};
use zerocopy::IntoBytes;

use super::input::Input;
use crate::{Model, PaperQp};

/// Reads `data` as an address in text, as a socket address, and as the replies of a kernel.
pub fn decode(data: &[u8]) {
    if let Ok(text) = str::from_utf8(data) {
        match text.parse::<Address>() {
            Ok(address) => assert_eq!(address.to_string().parse::<Address>().ok(), Some(address)),
            Err(error) => assert_printable(&error.to_string()),
        }
    }
    if let Some(address) = abi::decode_sockaddr(data) {
        let (storage, size) = abi::encode_sockaddr(address);
        assert_eq!(abi::decode_sockaddr(&storage[..size.into()]), Some(address));
        assert_printable(&address.to_string());
    }
    converse(data);
}

/// Nothing from outside may reach a terminal unescaped.
fn assert_printable(text: &str) {
    assert!(!text.contains(char::is_control), "{text:?}");
}

fn print(value: impl Debug) {
    assert_printable(&format!("{value:?}"));
}

fn inspect<T: Debug>(outcome: Result<T>) -> Option<T> {
    print(&outcome);
    outcome.ok()
}

/// A kernel that says whatever the input does.
#[derive(Debug)]
struct Babbler {
    data: Vec<u8>,
    used: Mutex<usize>,
}

impl Babbler {
    fn read<T>(&self, read: impl FnOnce(&mut Input<'_>) -> T) -> T {
        let mut used = self.used.lock().expect("no panic so far");
        let mut input = Input(&self.data[*used..]);
        let value = read(&mut input);
        *used = self.data.len() - input.0.len();
        value
    }
}

/// ENODEV is left out: the library explains it by looking up the real host's route to the peer,
/// which would make a run depend on the machine.
fn errno(input: &mut Input<'_>) -> Errno {
    Some(input.byte().into()).filter(|&errno| errno != libc::ENODEV).unwrap_or(libc::EINVAL)
}

/// Scatters a few runs of bytes over a reply, so that a short input reaches each of its fields.
fn scribble(input: &mut Input<'_>, reply: &mut [u8]) {
    for _ in 0..input.below(6) {
        let at = (usize::from(input.byte()) * 2 + input.below(2)) % reply.len();
        let count = input.below(32).min(reply.len() - at);
        let bytes = input.take(count);
        reply[at..][..bytes.len()].copy_from_slice(bytes);
    }
}

impl Kernel for Babbler {
    fn execute(&self, call: &mut Call<'_>) -> Result<(), Errno> {
        self.read(|input| {
            if input.is_empty() {
                return Err(libc::EAGAIN);
            } else if input.one_in(16) {
                return Err(errno(input));
            }
            let (is_event, reply) = (call.code() == GetEvent::CODE, call.reply());
            if is_event {
                reply[offset_of!(EventReply, uid)] = input.pick(&[1, 1, 1, 2, 3, 0]);
                reply[offset_of!(EventReply, event)] = input.below(20) as u8;
                let status = if input.one_in(2) { -errno(input) } else { input.below(40) as i32 };
                reply[offset_of!(EventReply, status)..][..4].copy_from_slice(status.as_bytes());
            }
            if !reply.is_empty() {
                scribble(input, reply);
            }
            if is_event && reply[offset_of!(EventReply, status)..].starts_with((-libc::ENODEV).as_bytes()) {
                return Err(libc::EINVAL);
            }
            Ok(())
        })
    }

    fn wait(&self, _: Option<Duration>) -> Result<(), Errno> {
        Ok(())
    }

    fn wake(&self) {}
}

impl AsFd for Babbler {
    fn as_fd(&self) -> BorrowedFd<'_> {
        static NULL: LazyLock<File> = LazyLock::new(|| File::open("/dev/null").expect("/dev/null opens"));
        NULL.as_fd()
    }
}

/// No reply may cause a panic, or leave anything in the table.
fn converse(data: &[u8]) {
    let kernel = Arc::new(Babbler { data: data.to_vec(), used: Mutex::new(0) });
    let table = Arc::<Table>::default();
    let channel = channel_on(kernel.clone(), Arc::clone(&table));
    let space = kernel.read(|input| input.pick(&[PortSpace::Tcp, PortSpace::Udp]));
    if let Some(id) = inspect(channel.create_id(space)) {
        while !kernel.read(|input| input.is_empty()) {
            match kernel.read(|input| input.below(24)) {
                choice @ 0..16 => call(&id, choice),
                _ => inspect(channel.try_next()).flatten().into_iter().for_each(read_event),
            }
        }
    }
    assert_eq!(table.listed(), 0);
}

fn call(id: &Identifier, choice: usize) {
    let (peer, timeout, qp) = (Model::address(0, 7000), Duration::from_secs(1), PaperQp::unique());
    let group = ([239, 0, 0, 1], 0);
    inspect(match choice {
        0 => id.resolve_addr(None, peer, timeout),
        1 => id.resolve_route(timeout),
        2 => id.connect(qp, &Params::new().private_data(&[7; 100])),
        3 => id.establish(qp),
        4 => id.disconnect(qp),
        5 => id.reject(&[7; 200]),
        6 => id.join_multicast(group, Membership::Full),
        7 => id.leave_multicast(group),
        8 => id.prepare(qp),
        9 => id.listen(0),
        10 => id.write_event(0, 0),
        11 => id.qp_attributes(QpState::ReadyToReceive).map(print),
        12 => id.paths().map(print),
        13 => id.services().map(print),
        14 => id.transport().map(print),
        _ => id.local_addr().map(print).and(id.peer_addr().map(print)).and(id.device().map(print)),
    });
}

fn read_event(event: Event) {
    black_box((event.private_data(), event.peer_params(), event.destination()));
    black_box((event.group(), event.user_argument()));
    print(event.error());
    if let Some(request) = event.into_request() {
        inspect(request.id().peer_addr());
        let params = Params::new().private_data(&[7; 150]);
        inspect(request.accept(PaperQp::unique(), &params).map_err(Into::into));
    }
}
