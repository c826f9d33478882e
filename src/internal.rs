//! All that this project's other crates reach beyond the public API. It may change in any release.

use std::any::Any;
use std::sync::Arc;

use crate::Result;
pub use crate::cm::device::{DeviceName, local_addresses, read_depths_of_device};
use crate::cm::event::Delivery;
pub use crate::cm::table::Table;
use crate::cm::{Event, EventChannel, Identifier, Params, QueuePair, Request};
#[cfg(feature = "verbs")]
pub use crate::net::blocking::inspection::{completed_probes, fence, revoke_access};
#[cfg(all(fuzzing, feature = "verbs"))]
pub use crate::net::proto::{messages::fuzz as fuzz_messages, rsocket::fuzz as fuzz_stream};
#[cfg(feature = "verbs")]
pub use crate::process::is_exempt_from_memlock;
pub use crate::process::{Epoch, ProcessLocal};
pub use crate::sync::{FastLock, Guard, LockHook, lock, set_lock_hook};
use crate::ucma_abi::{
    Backend, Command, Errno, EventReply, Exchange, Frame, GetEvent, Kernel, Mode, RouteReply,
};
#[cfg(feature = "verbs")]
pub use crate::verbs::attributes::{address_to_raw, ece_to_raw, query_ece, to_raw as qp_attributes_to_raw};
#[cfg(feature = "verbs")]
pub use crate::verbs::fork_gate::without_forks;

#[cfg(feature = "verbs")]
pub mod stream;

/// The types of libibverbs.
#[cfg(feature = "verbs")]
pub mod sys {
    pub use crate::verbs::sys::*;
}

/// The seams for `ucma-sim`.
#[cfg(feature = "_sim")]
pub mod simulation {
    pub use crate::simulation::*;
}

pub mod sysfs {
    pub use crate::sysfs::*;
}

/// Loads libibverbs, and nothing else: listing its devices can make the kernel load a module.
#[cfg(feature = "verbs")]
pub fn load_libibverbs() -> crate::Result<()> {
    sys::Library::get().map(drop)
}

pub mod abi {
    pub use crate::ucma_abi::*;
}

/// Opens the device in another way than [`EventChannel::open`] does. On a blocking channel, fetch only
/// with [`fetch_raw`].
pub fn open_channel(mode: Mode) -> Result<EventChannel> {
    EventChannel::open_as(mode)
}

/// A channel on a stand-in for the kernel. Channels that exchange ids must share their table.
pub fn channel_on(kernel: Arc<dyn Kernel>, table: Arc<Table>) -> EventChannel {
    EventChannel::on(Backend::StandIn(kernel), table)
}

/// Whether the channel was opened before a fork.
pub fn is_inherited(channel: &EventChannel) -> bool {
    channel.file.is_inherited()
}

/// Frees the table's memory if no id is left, so that a leak checker has nothing to report.
pub fn trim_table(channel: &EventChannel) {
    channel.file.table.trim();
}

/// Whether the id is a listener.
pub fn is_listening(id: &Identifier) -> bool {
    id.is_listening()
}

/// One GET_EVENT, which blocks if the descriptor does. It owns nothing and holds no lock, so its thread
/// can be cancelled. The reply must go to [`deliver`], or a request's child is leaked.
#[inline]
pub fn fetch_raw<'a>(
    channel: &EventChannel,
    slot: &'a mut Exchange<GetEvent>,
) -> Result<&'a EventReply, Errno> {
    channel.file.kernel.call(slot.call()).map(|()| &slot.reply)
}

/// The event for a reply of [`fetch_raw`], or `None` if its id is gone.
#[inline]
pub fn deliver(channel: &EventChannel, raw: &EventReply) -> Option<Event> {
    Delivery::of(&channel.file, raw).map(|delivery| Event::new(raw, delivery))
}

/// An event for [`fetch_into`]. It owns nothing until it is delivered.
pub const BLANK_EVENT: Event = Event::BLANK;

/// [`fetch_raw`] without a copy of the reply. The event must go to [`deliver_in_place`].
#[inline]
pub fn fetch_into(channel: &EventChannel, event: &mut Event) -> Result<(), Errno> {
    channel.file.kernel.call(Frame::new(GetEvent { response: 0 }).call(&mut event.raw))
}

/// Completes an event of [`fetch_into`]. Tells whether its id is still there.
#[inline]
pub fn deliver_in_place(channel: &EventChannel, event: &mut Event) -> bool {
    event.deliver(&channel.file)
}

/// Takes the event's context out if it is a `T`.
#[inline]
pub fn take_context<T: Any + Send + Sync>(event: &mut Event) -> Option<Arc<T>> {
    event.take_context()
}

/// Takes a connect request's new id out.
#[inline]
pub fn take_child(event: &mut Event) -> Option<Identifier> {
    event.take_child()
}

/// The event as the kernel gave it.
pub fn raw_event(event: &Event) -> &EventReply {
    &event.raw
}

/// The request's id, to be answered with [`accept`], [`accept_manual`] or [`Identifier::reject`].
pub fn into_identifier(request: Request) -> Identifier {
    request.id
}

/// [`Request::accept`], without lowering the read depths to the client's offer.
pub fn accept(id: &Identifier, qp: impl QueuePair, params: &Params<'_>) -> Result<()> {
    id.accept(qp, *params)
}

/// [`Request::accept_manual`], without lowering the read depths to the client's offer.
pub fn accept_manual(id: &Identifier, qp_number: u32, params: &Params<'_>) -> Result<()> {
    id.accept_manual(qp_number, *params)
}

/// [`Identifier::migrate`], for listeners too. The new channel then keeps the old descriptor open.
pub fn migrate(id: &mut Identifier, channel: &EventChannel) -> Result<()> {
    id.move_to(channel)
}

/// A fresh QUERY_ROUTE. What it learns is cached as if a getter had asked.
#[inline]
pub fn query_route<T>(id: &Identifier, read: impl FnOnce(&RouteReply) -> T) -> Result<T> {
    id.query_route(read)
}

/// Sets an option by its numbers.
pub fn set_option(id: &Identifier, level: u32, name: u32, value: &[u8]) -> Result<()> {
    id.set_raw_option(level, name, value)
}

/// Runs the command that `command` builds from the id's handle. It must not create or destroy anything.
pub fn execute<C: Command>(id: &Identifier, command: impl FnOnce(u32) -> C) -> Result<C::Reply> {
    id.execute_raw(command)
}
