//! What rdma-core's `librspreload.so` needs in order to leave a program on TCP.
//!
//! It gives a program a kernel socket only if `rsocket` or `rconnect` fails. A later failure is the program's.

use std::ffi::{CStr, c_int, c_void};
use std::mem::MaybeUninit;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::ptr;

use ucma::internal::ProcessLocal;
use ucma::internal::stream::Bound;
use ucma::net::Config;
use ucma::{Address, ErrorKind};

use crate::device;
use crate::entry::{Errno, Result};

const NO_DEVICE: Errno = Errno(libc::ENODEV);

#[derive(PartialEq)]
enum Preload {
    Absent,
    Before63,
    Since63,
}

impl Default for Preload {
    fn default() -> Self {
        match preload_path() {
            None => Self::Absent,
            Some(path) if defines(path, c"accept4") => Self::Since63,
            Some(_) => Self::Before63,
        }
    }
}

static PRELOAD: ProcessLocal<Preload> = ProcessLocal::new();

pub fn is_loaded() -> bool {
    *PRELOAD.get() != Preload::Absent
}

/// Whether a preload library from before rdma-core 63 is loaded. It catches neither `accept4` nor epoll, and
/// the programs that use those work only because their `SOCK_CLOEXEC` or `SOCK_NONBLOCK` is refused.
pub fn needs_flags_refused() -> bool {
    *PRELOAD.get() == Preload::Before63
}

/// The library has no soname, so it has to be found by its file's name. A preloaded one is never unloaded.
fn preload_path() -> Option<&'static CStr> {
    unsafe extern "C" fn visit(object: *mut libc::dl_phdr_info, _: usize, found: *mut c_void) -> c_int {
        // SAFETY: the loader describes an object, with its path as a C string.
        let path = unsafe { CStr::from_ptr((*object).dlpi_name) };
        let name = path.to_bytes().rsplit(|&byte| byte == b'/').next().unwrap_or_default();
        let is_preload = name.starts_with(b"librspreload");
        if is_preload {
            // SAFETY: this is the pointer to `found` that is passed below.
            unsafe { found.cast::<Option<&CStr>>().write(Some(path)) };
        }
        is_preload.into()
    }
    let mut found: Option<&CStr> = None;
    // SAFETY: the callback runs only during this call.
    unsafe { libc::dl_iterate_phdr(Some(visit), ptr::from_mut(&mut found).cast()) };
    found
}

/// Whether the loaded `library` itself defines `symbol`, rather than one that it depends on.
fn defines(library: &CStr, symbol: &CStr) -> bool {
    let mut owner = MaybeUninit::uninit();
    // SAFETY: the names are C strings, nothing new is loaded, and `dladdr` fills in `owner` if it succeeds.
    unsafe {
        let handle = libc::dlopen(library.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
        if handle.is_null() {
            return false;
        }
        let is_found = libc::dladdr(libc::dlsym(handle, symbol.as_ptr()), owner.as_mut_ptr()) != 0;
        libc::dlclose(handle);
        is_found && CStr::from_ptr(owner.assume_init().dli_fname) == library
    }
}

/// Fails for a loopback address unless there is an InfiniBand port: no other kind can connect to one.
pub fn check_loopback(peer: Address) -> Result<()> {
    if !peer.as_socket_addr().is_some_and(is_loopback) {
        return Ok(());
    }
    let has_infiniband = device::lease_all()?.iter().any(|device| !device.infiniband_ports.is_empty());
    if has_infiniband { Ok(()) } else { Err(NO_DEVICE) }
}

/// Fails if the route to `peer` has no RDMA device, which a nonblocking connect would find out too late.
/// It waits for nothing and sends nothing. Where it cannot tell, the connect itself will.
pub fn check_route(peer: Address) -> Result<()> {
    let Some(peer) = peer.as_socket_addr().filter(|&peer| !is_loopback(peer)) else { return Ok(()) };
    let source = match source_towards(peer) {
        Ok(source) => source,
        Err(error) if error.raw_os_error() == Some(libc::ENETUNREACH) => {
            return Err(Errno(libc::ENETUNREACH));
        }
        Err(_) => return Ok(()),
    };
    match Bound::new(source.into(), &Config::new()) {
        Err(error) if error.kind() == ErrorKind::NoDevice => Err(NO_DEVICE),
        _ => Ok(()),
    }
}

/// To the kernel, the wildcard is a loopback address too.
pub fn is_loopback(address: SocketAddr) -> bool {
    address.ip().is_loopback() || address.ip().is_unspecified()
}

/// Connecting a UDP socket looks up the route.
fn source_towards(peer: SocketAddr) -> std::io::Result<SocketAddr> {
    let any: IpAddr =
        if peer.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind((any, 0))?;
    socket.connect(peer)?;
    let mut source = socket.local_addr()?;
    source.set_port(0);
    Ok(source)
}
