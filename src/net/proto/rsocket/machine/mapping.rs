//! Offering the peer memory to write to.

use super::Machine;
use crate::net::proto::rsocket::io::{Io, Remote};
use crate::net::proto::rsocket::iomap::MapSlot;
use crate::net::proto::rsocket::wire::{Buffer, Mapping, Word, mapping_offset};
use crate::net::proto::unsent::Unsent;
use crate::{Error, ErrorKind, Result};

impl Machine {
    /// Lets the peer write to `len` registered bytes at `start`, which it will know as `offset`.
    pub fn map(&mut self, io: &mut impl Io, offset: u64, start: Remote, len: usize) -> Result<MapSlot> {
        let refuse = |kind, cause, errno| Error::new(kind, "map a buffer", cause).with_errno(errno);
        self.check_writable()?;
        let fits = |&len: &u32| offset.max(start.address).checked_add(len.into()).is_some();
        let len = u32::try_from(len).ok().filter(fits).ok_or_else(|| {
            refuse(ErrorKind::InvalidInput, "it has 4 GiB or more, or its offsets wrap around", libc::EINVAL)
        })?;
        let mapping = Mapping { offset, buffer: Buffer { start, len } };
        let slot = self.exports.add(mapping, self.peer.mappings.entries()).ok_or_else(|| {
            let cause = "the peer's table is full; it can raise RDMA_IOMAPSIZE";
            refuse(ErrorKind::ResourceExhausted, cause, libc::ENOMEM)
        })?;
        self.advance(io);
        Ok(slot)
    }

    /// Frees a mapping's entry. The peer is not told: only deregistering the memory keeps it out.
    pub fn unmap(&mut self, slot: MapSlot) {
        self.exports.remove(slot);
    }

    pub(super) fn announce_mappings(&mut self, io: &mut impl Io) -> Result<()> {
        while self.outbound.has_credit()
            && self.queue.room_for_data(io) > 0
            && let Some((index, mapping)) = self.exports.next_announcement()
        {
            let entry = mapping.encode(self.peer.order);

            let to = self.peer.targets.start.add(mapping_offset(self.peer.targets.len as usize, index));
            self.outbound.spend_credit();
            self.queue.write_and_tell(
                io,
                &mut Unsent::of(&entry),
                entry.len(),
                to,
                Word::Mapped(index as u32),
            )?;
        }
        Ok(())
    }
}
