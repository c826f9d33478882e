//! How a command is framed.

use std::fmt::Debug;
use std::mem::offset_of;
use std::{ptr, slice};

use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

/// A raw error number.
pub type Errno = i32;

/// A request struct, tied to its command number and its reply.
///
/// # Safety
///
/// If the kernel takes a pointer from the request of command `CODE`, `POINTER` is its offset.
/// Otherwise the kernel would write to an address that safe code chose.
pub unsafe trait Command: FromBytes + IntoBytes + Immutable {
    const CODE: u32;
    const NAME: &'static str;
    const POINTER: Option<usize>;
    type Reply: FromBytes + IntoBytes;
}

#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Header {
    pub cmd: u32,
    pub r#in: u16,
    pub out: u16,
}

/// A command behind its header.
#[repr(C)]
pub(crate) struct Frame<C> {
    header: Header,
    body: C,
}

impl<C: Command> Frame<C> {
    #[inline]
    pub fn new(body: C) -> Self {
        let header = Header { cmd: C::CODE, r#in: size_of::<C>() as u16, out: size_of::<C::Reply>() as u16 };
        Self { header, body }
    }

    #[inline]
    pub fn call<'a>(&'a mut self, reply: &'a mut C::Reply) -> Call<'a> {
        Call {
            name: C::NAME,
            message: self.as_mut_bytes(),
            reply: reply.as_mut_bytes(),
            payload: None,
            pointer: C::POINTER,
            linked_handle: None,
        }
    }

    fn as_mut_bytes(&mut self) -> &mut [u8] {
        const { assert!(offset_of!(Self, body) == size_of::<Header>()) };
        // SAFETY: the header and the body are adjacent, and each is plain bytes of which any value is valid.
        unsafe { slice::from_raw_parts_mut(ptr::from_mut(self).cast(), size_of::<Header>() + size_of::<C>()) }
    }
}

/// A framed command and the room for its reply.
pub struct Exchange<C: Command> {
    message: Frame<C>,
    pub reply: C::Reply,
}

impl<C: Command> Exchange<C> {
    #[inline]
    pub fn new(body: C) -> Self {
        Self { message: Frame::new(body), reply: FromZeros::new_zeroed() }
    }

    /// A request of zeros, for a large one that is filled in where it lies.
    #[inline]
    pub fn blank() -> Self {
        Self::new(FromZeros::new_zeroed())
    }

    pub fn request(&mut self) -> &mut C {
        &mut self.message.body
    }

    #[inline]
    pub fn call(&mut self) -> Call<'_> {
        self.message.call(&mut self.reply)
    }
}

impl<C: Command> Debug for Exchange<C> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(C::NAME)
    }
}

/// One command on its way to a kernel. It holds slices; only [`Device`](super::Device) makes
/// pointers of them.
#[derive(Debug)]
pub struct Call<'a> {
    pub(super) name: &'static str,
    pub(super) message: &'a mut [u8],
    pub(super) reply: &'a mut [u8],
    pub(super) payload: Option<&'a [u8]>,
    pub(super) pointer: Option<usize>,
    pub(super) linked_handle: Option<usize>,
}

impl<'a> Call<'a> {
    /// Bytes that the request points at and the kernel reads.
    pub(crate) fn with_payload(self, payload: &'a [u8]) -> Self {
        debug_assert!(self.reply.is_empty());
        Self { payload: Some(payload), ..self }
    }

    /// In a batch, the field at `offset` takes the handle that the call before this one creates.
    pub(crate) fn with_previous_handle(self, offset: usize) -> Self {
        Self { linked_handle: Some(offset), ..self }
    }

    pub fn name(&self) -> &'static str {
        self.name
    }

    /// The command's number.
    pub fn code(&self) -> u32 {
        u32::read_from_prefix(self.message).map_or(u32::MAX, |(code, _)| code)
    }

    /// The request, without its header.
    pub fn request(&self) -> &[u8] {
        &self.message[size_of::<Header>()..]
    }

    pub fn payload(&self) -> &[u8] {
        self.payload.unwrap_or_default()
    }

    pub fn reply(&mut self) -> &mut [u8] {
        self.reply
    }

    #[inline]
    pub(super) fn field<T>(&mut self, offset: usize) -> &mut [u8] {
        &mut self.message[size_of::<Header>() + offset..][..size_of::<T>()]
    }
}
