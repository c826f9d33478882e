//! Socket options and flags.

use std::ffi::{c_int, c_void};

use libc::{IPPROTO_IP, IPPROTO_IPV6, IPPROTO_TCP, SOL_SOCKET, socklen_t};
use ucma::cm::PathRecord;
use ucma::internal::abi::{PRIMARY_PATH, PathData};
use ucma::internal::stream::Settings;
use zerocopy::{FromBytes, IntoBytes};

use super::preferences::Preferences;
use super::state::{SocketState, Stage};
use super::{BAD_POINTER, UNSUPPORTED, table};
use crate::entry::{self, INVALID, Result};

const SOL_RDMA: c_int = 0x10000;
const RDMA_SQSIZE: c_int = 0;
const RDMA_RQSIZE: c_int = 1;
const RDMA_INLINE: c_int = 2;
const RDMA_IOMAPSIZE: c_int = 3;
const RDMA_ROUTE: c_int = 4;

/// `TCP_MAXSEG` where there is no path to tell.
const USUAL_MTU: u32 = 2048;

fn read<T: FromBytes>(value: &[u8]) -> Result<T> {
    T::read_from_prefix(value).map(|(value, _)| value).map_err(|_| INVALID)
}

impl Preferences {
    fn set(&mut self, level: c_int, name: c_int, value: &[u8]) -> Result<()> {
        let flag = || read::<c_int>(value).map(|value| value != 0);
        let size = || read::<u32>(value);
        match (level, name) {
            (SOL_SOCKET, libc::SO_REUSEADDR) => self.reuse_address = flag()?,
            (SOL_SOCKET, libc::SO_KEEPALIVE) => self.set_keep_alive(flag()?),
            (SOL_SOCKET, libc::SO_OOBINLINE) => self.urgent_inline = flag()?,
            (SOL_SOCKET, libc::SO_LINGER) => self.linger_off = read::<[c_int; 2]>(value)?[0] == 0,
            (SOL_SOCKET, libc::SO_SNDBUF) => self.sizes.send_buffer = size()?.saturating_mul(2),
            (SOL_SOCKET, libc::SO_RCVBUF) => self.sizes.receive_buffer = size()?.saturating_mul(2),
            (IPPROTO_IP, libc::IP_TOS) => {
                self.type_of_service = Some(size().map(|value| value as u8).or_else(|_| read(value))?);
            }
            (IPPROTO_IPV6, libc::IPV6_V6ONLY) => self.only_v6 = Some(flag()?),
            (IPPROTO_TCP, libc::TCP_NODELAY) => self.no_delay = flag()?,
            (IPPROTO_TCP, libc::TCP_KEEPIDLE) => match read::<c_int>(value)? {
                seconds @ 1.. => self.keep_idle = seconds.cast_unsigned(),
                _ => return Err(INVALID),
            },
            // The device segments, retries and paces.
            (
                IPPROTO_TCP,
                libc::TCP_MAXSEG | libc::TCP_KEEPCNT | libc::TCP_KEEPINTVL | libc::TCP_CONGESTION,
            ) => {}
            (SOL_RDMA, RDMA_SQSIZE) => self.sizes.send_queue = size()?,
            (SOL_RDMA, RDMA_RQSIZE) => self.sizes.receive_queue = size()?,
            (SOL_RDMA, RDMA_INLINE) => self.sizes.inline = size()?,
            (SOL_RDMA, RDMA_IOMAPSIZE) => self.sizes.mappings = size()?,
            (SOL_RDMA, RDMA_ROUTE) => self.path = Some(primary_path(value)?),
            _ => return Err(UNSUPPORTED),
        }
        Ok(())
    }
}

/// The entry that the kernel would pick from an array of `ibv_path_data`.
fn primary_path(value: &[u8]) -> Result<PathRecord> {
    let mut entries = value.chunks(size_of::<PathData>()).flat_map(read::<PathData>);
    let primary = entries.find(|entry| entry.flags == PRIMARY_PATH).ok_or(INVALID)?;
    Ok(PathRecord::from_bytes(primary.path_rec))
}

impl SocketState {
    fn set_option(&mut self, level: c_int, name: c_int, value: &[u8]) -> Result<()> {
        let has_dialled = !matches!(self.stage, Stage::Fresh | Stage::Bound(_) | Stage::Listening(_));
        let is_too_late = match (level, name) {
            (SOL_RDMA, _) => has_dialled,
            (IPPROTO_IPV6, libc::IPV6_V6ONLY) => has_dialled || matches!(self.stage, Stage::Listening(_)),
            _ => false,
        };
        if is_too_late {
            return Err(INVALID);
        }
        self.preferences.set(level, name, value)?;
        match (&self.stage, (level, name)) {
            (Stage::Bound(bound), _) => bound.reconfigure(&self.preferences.config())?,
            (Stage::Listening(backlog), _) => backlog.reconfigure(&self.preferences.config())?,
            (
                Stage::Connected(stream),
                (SOL_SOCKET, libc::SO_KEEPALIVE) | (IPPROTO_TCP, libc::TCP_KEEPIDLE),
            ) => {
                stream.set_keep_alive(self.preferences.keep_alive_interval())?;
            }
            _ => {}
        }
        Ok(())
    }

    fn sizes(&self) -> Result<Settings> {
        match &self.stage {
            Stage::Connected(stream) => Ok(stream.settings()?),
            _ => Ok(self.preferences.sizes.normalized()),
        }
    }

    fn paths(&self) -> Result<Vec<PathRecord>> {
        match &self.stage {
            Stage::Connected(stream) => Ok(stream.paths()?),
            _ => Ok(self.preferences.path.into_iter().collect()),
        }
    }

    /// The value, for a caller with `room` bytes.
    fn option(&mut self, level: c_int, name: c_int, room: usize) -> Result<Vec<u8>> {
        let chosen = &self.preferences;
        let number: u32 = match (level, name) {
            (IPPROTO_TCP, libc::TCP_INFO) => return self.tcp_info(room),
            _ if room < size_of::<c_int>() => return Err(INVALID),
            (SOL_SOCKET, libc::SO_ERROR) => self.take_error().map_or(0, |errno| errno.0.cast_unsigned()),
            (SOL_SOCKET, libc::SO_REUSEADDR) => chosen.reuse_address.into(),
            (SOL_SOCKET, libc::SO_KEEPALIVE) => chosen.keep_alive.into(),
            (SOL_SOCKET, libc::SO_OOBINLINE) => chosen.urgent_inline.into(),
            (SOL_SOCKET, libc::SO_LINGER) => {
                return Ok([c_int::from(!chosen.linger_off), 0].as_bytes().into());
            }
            (SOL_SOCKET, libc::SO_SNDBUF) => self.sizes()?.send_buffer,
            (SOL_SOCKET, libc::SO_RCVBUF) => self.sizes()?.receive_buffer,
            (SOL_SOCKET, libc::SO_BROADCAST) => 0,
            (IPPROTO_IP, libc::IP_TOS) => chosen.type_of_service.unwrap_or(0).into(),
            (IPPROTO_IPV6, libc::IPV6_V6ONLY) => chosen.only_v6.unwrap_or(false).into(),
            (IPPROTO_TCP, libc::TCP_NODELAY) => chosen.no_delay.into(),
            (IPPROTO_TCP, libc::TCP_KEEPIDLE) => chosen.keep_idle,
            (IPPROTO_TCP, libc::TCP_KEEPCNT | libc::TCP_KEEPINTVL) => 1,
            (IPPROTO_TCP, libc::TCP_CONGESTION) => return Ok(b"rdma\0".into()),
            (IPPROTO_TCP, libc::TCP_MAXSEG) => {
                self.paths()?.first().and_then(PathRecord::mtu).unwrap_or(USUAL_MTU)
            }
            (SOL_RDMA, RDMA_SQSIZE) => self.sizes()?.send_queue,
            (SOL_RDMA, RDMA_RQSIZE) => self.sizes()?.receive_queue,
            (SOL_RDMA, RDMA_INLINE) => self.sizes()?.inline,
            (SOL_RDMA, RDMA_IOMAPSIZE) => self.sizes()?.mappings,
            (SOL_RDMA, RDMA_ROUTE) => return self.route(room),
            _ => return Err(UNSUPPORTED),
        };
        Ok(number.as_bytes().into())
    }

    /// As many whole entries as fit.
    fn route(&self, room: usize) -> Result<Vec<u8>> {
        let fitting = Some(room / size_of::<PathData>()).filter(|&count| count > 0).ok_or(INVALID)?;
        let entry =
            |path: PathRecord| PathData { flags: PRIMARY_PATH, reserved: 0, path_rec: path.to_bytes() };
        Ok(self.paths()?.into_iter().take(fitting).map(entry).collect::<Vec<_>>().as_bytes().into())
    }

    /// glibc's `struct tcp_info`, in which only the state and the congestion window have a meaning here.
    fn tcp_info(&self, room: usize) -> Result<Vec<u8>> {
        const SIZE: usize = 104;
        const SND_CWND: usize = 80;
        const ESTABLISHED: u8 = 1;
        const SYN_SENT: u8 = 2;
        const CLOSE: u8 = 7;
        const LISTEN: u8 = 10;

        let mut info = vec![0; SIZE];
        info[0] = match &self.stage {
            Stage::Connected(stream) => {
                let now = stream.readiness()?;
                if now.read_closed && now.write_closed { CLOSE } else { ESTABLISHED }
            }
            Stage::Connecting(_) => SYN_SENT,
            Stage::Listening(_) => LISTEN,
            _ => CLOSE,
        };
        info[SND_CWND..][..size_of::<u32>()].copy_from_slice(self.sizes()?.send_queue.as_bytes());
        info.truncate(room);
        Ok(info)
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rsetsockopt(
    fd: c_int,
    level: c_int,
    name: c_int,
    value: *const c_void,
    length: socklen_t,
) -> c_int {
    entry::status(|_| {
        let socket = table::socket(fd)?;
        if value.is_null() && length > 0 {
            return Err(BAD_POINTER);
        }
        // SAFETY: the program gives that many bytes.
        socket.lock()?.set_option(level, name, unsafe { entry::bytes(value, length as usize) })
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rgetsockopt(
    fd: c_int,
    level: c_int,
    name: c_int,
    value: *mut c_void,
    length: Option<&mut socklen_t>,
) -> c_int {
    entry::status(|_| {
        let socket = table::socket(fd)?;
        let length = length.filter(|_| !value.is_null()).ok_or(BAD_POINTER)?;
        let mut bytes = socket.lock()?.option(level, name, *length as usize)?;
        bytes.truncate(*length as usize);
        // SAFETY: the program gives that much room.
        unsafe { value.cast::<u8>().copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
        *length = bytes.len() as socklen_t;
        Ok(())
    })
}

/// Variadic in C, which stable Rust cannot define. On Linux an `int` travels the same way in both kinds of
/// call, and the commands that have no argument never look at it.
#[unsafe(no_mangle)]
extern "C" fn rfcntl(fd: c_int, command: c_int, argument: c_int) -> c_int {
    entry::returning(-1, |_| {
        let socket = table::socket(fd)?;
        let mut state = socket.lock()?;
        match command {
            libc::F_GETFL => return Ok(state.status_flags),
            libc::F_GETFD => return Ok(state.descriptor_flags),
            libc::F_SETFL => state.status_flags = argument,
            libc::F_SETFD => state.descriptor_flags = argument,
            _ => return Err(UNSUPPORTED),
        }
        Ok(0)
    })
}
