//! What the C library and the kernel's model need beyond the public API. Not stable.

use std::sync::Arc;

use super::delivery::Delivery;
pub use super::device::{DeviceName, read_depths_of_device};
pub use super::diagnosis::omit_advice;
use super::identifier::Operation;
pub use super::table::Table;
use super::{Event, EventChannel, Identifier, Params, QueuePair, Request};
use crate::Result;
use crate::ucma_abi::{Command, Errno, EventReply, Exchange, GetEvent, Kernel, Mode, RouteReply};

/// Opens the device in another way than [`EventChannel::open`] does. On a blocking channel, fetch only
/// with [`fetch_raw`].
pub fn open_channel(mode: Mode) -> Result<EventChannel> {
    EventChannel::open_as(mode)
}

/// A channel on a stand-in for the kernel. Channels that exchange ids must share their table.
pub fn channel_on(kernel: Arc<dyn Kernel>, table: Arc<Table>) -> EventChannel {
    EventChannel::on(kernel, table)
}

/// Whether the channel was opened before a fork.
pub fn is_inherited(channel: &EventChannel) -> bool {
    channel.link.is_inherited()
}

/// Frees the table's memory if no id is left, so that a leak checker has nothing to report.
pub fn trim_table(channel: &EventChannel) {
    channel.link.table.trim();
}

/// Whether the id is a listener.
pub fn is_listening(id: &Identifier) -> bool {
    id.phase() == super::record::Phase::Listening
}

/// One GET_EVENT, which blocks if the descriptor does. It owns nothing and holds no lock, so its thread
/// can be cancelled. The reply must go to [`deliver`], or a request's child is leaked.
#[inline]
pub fn fetch_raw<'a>(
    channel: &EventChannel,
    slot: &'a mut Exchange<GetEvent>,
) -> Result<&'a EventReply, Errno> {
    channel.link.kernel.execute(&mut slot.call()).map(|()| &slot.reply)
}

/// The event for a reply of [`fetch_raw`], or `None` if its id is gone.
#[inline]
pub fn deliver(channel: &EventChannel, raw: &EventReply) -> Option<Event> {
    Delivery::of(&channel.link, raw).map(|delivery| Event::new(raw, delivery))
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
pub fn query_route(id: &Identifier) -> Result<RouteReply> {
    id.query_route(|reply, _| *reply)
}

/// Sets an option by its numbers.
pub fn set_option(id: &Identifier, level: u32, name: u32, value: &[u8]) -> Result<()> {
    id.set_option(RAW, (level, name), value)
}

/// Runs the command that `command` builds from the id's handle. It must not create or destroy anything.
pub fn execute<C: Command>(id: &Identifier, command: impl FnOnce(u32) -> C) -> Result<C::Reply> {
    id.execute(RAW, command(id.handle.number))
}

const RAW: Operation = Operation { name: "run the command", needs: "other arguments or another state" };
