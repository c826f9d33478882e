//! The request of each command.

use std::mem::offset_of;

use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::call::Command;
use super::layouts::*;

macro_rules! commands {
    ($(
        $(#[$doc:meta])*
        $code:literal $name:ident $(at $pointer:ident)? -> $reply:ty { $($field:ident: $type:ty),* $(,)? }
    )*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
        #[repr(C)]
        pub struct $name { $(pub $field: $type),* }

        // SAFETY: the table below names each command's pointer, as the kernel's header does.
        unsafe impl Command for $name {
            const CODE: u32 = $code;
            const NAME: &'static str = stringify!($name);
            const POINTER: Option<usize> = commands!(@offset $name $($pointer)?);
            type Reply = $reply;
        }
    )*};
    (@offset $name:ident) => { None };
    (@offset $name:ident $pointer:ident) => { Some(offset_of!($name, $pointer)) };
}

// Commands 2, 3 and 16 are the IP-only forms of 20, 21 and 22, and no kernel implements 13.
commands! {
    /// Replies with the handle.
    0 CreateId at response -> u32 { uid: u64, response: u64, ps: u16, qp_type: u8, reserved: [u8; 5] }
    /// Replies with the count of events ever fetched for the id.
    1 DestroyId at response -> u32 { response: u64, id: u32, reserved: u32 }
    4 ResolveRoute -> () { id: u32, timeout_ms: u32 }
    5 QueryRoute at response -> RouteReply { response: u64, id: u32, option: u32 }
    6 Connect -> () { conn_param: ConnParam, id: u32, reserved: u32, ece: EceParam }
    7 Listen -> () { id: u32, backlog: u32 }
    /// With `conn_param.valid` at 0, a client confirms the server's reply.
    8 Accept -> () { uid: u64, conn_param: ConnParam, id: u32, reserved: u32, ece: EceParam }
    9 Reject -> () {
        id: u32,
        private_data_len: u8,
        reason: u8,
        reserved: [u8; 2],
        private_data: [u8; PRIVATE_DATA_SIZE],
    }
    10 Disconnect -> () { id: u32 }
    11 InitQpAttr at response -> QpAttr { response: u64, id: u32, qp_state: u32 }
    12 GetEvent at response -> EventReply { response: u64 }
    14 SetOption at optval -> () { optval: u64, id: u32, level: u32, optname: u32, optlen: u32 }
    15 Notify -> () { id: u32, event: u32 }
    /// Takes the handle of a join, not of an id.
    17 LeaveMcast at response -> u32 { response: u64, id: u32, reserved: u32 }
    /// Written to the new descriptor; `fd` is the old one.
    18 MigrateId at response -> u32 { response: u64, id: u32, fd: u32 }
    19 QueryAddr at response -> AddrReply { response: u64, id: u32, option: u32 }
    19 QueryPath at response -> PathReply { response: u64, id: u32, option: u32 }
    19 QueryIbService at response -> ServiceReply { response: u64, id: u32, option: u32 }
    20 Bind -> () { id: u32, addr_size: u16, reserved: u16, addr: SockaddrStorage }
    21 ResolveAddr -> () {
        id: u32,
        timeout_ms: u32,
        src_size: u16,
        dst_size: u16,
        reserved: u32,
        src_addr: SockaddrStorage,
        dst_addr: SockaddrStorage,
    }
    /// Replies with the handle of the join.
    22 JoinMcast at response -> u32 {
        response: u64,
        uid: u64,
        id: u32,
        addr_size: u16,
        join_flags: u16,
        addr: SockaddrStorage,
    }
    23 ResolveIbService -> () { id: u32, reserved: u32, ibs: IbService }
    24 WriteCmEvent -> () { id: u32, reserved: u32, event: u32, status: i32, arg: u64, rest: [u8; 296] }
}

/// Values of `option` in command 19.
pub mod query {
    pub const ADDR: u32 = 0;
    pub const PATH: u32 = 1;
    pub const GID: u32 = 2;
    pub const IB_SERVICE: u32 = 3;
}

/// The `level` and `optname` of each option.
pub mod option {
    pub const TOS: (u32, u32) = (0, 0);
    pub const REUSEADDR: (u32, u32) = (0, 1);
    pub const AFONLY: (u32, u32) = (0, 2);
    pub const ACK_TIMEOUT: (u32, u32) = (0, 3);
    pub const IB_PATH: (u32, u32) = (1, 1);
}
