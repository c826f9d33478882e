//! Buffers that the peer writes to directly.

use std::ffi::{c_int, c_void};
use std::ptr::NonNull;

use libc::off_t;

use super::state::{Mapped, SocketState, Stage};
use super::{BAD_POINTER, table};
use crate::entry::{self, INVALID};

#[unsafe(no_mangle)]
unsafe extern "C" fn riomap(
    fd: c_int,
    buffer: *mut c_void,
    length: usize,
    protection: c_int,
    _flags: c_int,
    offset: off_t,
) -> off_t {
    entry::returning(-1, |_| {
        let socket = table::socket(fd)?;
        let SocketState { stage: Stage::Connected(stream), mapped, .. } = &mut *socket.lock()? else {
            return Err(INVALID);
        };
        let start = NonNull::new(buffer.cast::<u8>()).ok_or(BAD_POINTER)?;
        let offset = if offset == -1 { buffer.addr() as off_t } else { offset };
        let mapping = match protection {
            libc::PROT_NONE => None,
            libc::PROT_WRITE => {
                let memory = NonNull::slice_from_raw_parts(start, length);
                // SAFETY: the program keeps the buffer until it unmaps it or closes the socket.
                Some(unsafe { stream.map(memory, offset as u64) }?)
            }
            _ => return Err(INVALID),
        };
        mapped.push(Mapped { buffer: (buffer.addr(), length), mapping });
        Ok(offset)
    })
}

#[unsafe(no_mangle)]
extern "C" fn riounmap(fd: c_int, buffer: *mut c_void, length: usize) -> c_int {
    entry::status(|_| {
        let socket = table::socket(fd)?;
        let SocketState { stage: Stage::Connected(stream), mapped, .. } = &mut *socket.lock()? else {
            return Err(INVALID);
        };
        let place = mapped.iter().position(|known| known.buffer == (buffer.addr(), length)).ok_or(INVALID)?;
        if let Some(mapping) = mapped.remove(place).mapping {
            stream.unmap(mapping);
        }
        Ok(())
    })
}
