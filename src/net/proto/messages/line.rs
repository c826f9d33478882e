//! The callers that wait to send, in the order in which they came.
//!
//! Each reserves the room that it needs in the queue of short messages, or all of it if it cannot use the queue. A later
//! one may pass as long as it leaves that room. So no flood starves a sender, and yet short messages need not take turns.

use std::collections::VecDeque;

use super::records::MOST_QUEUED;

/// A place in the line, which its holder must give up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Ticket(u64);

#[derive(Debug, Default)]
pub(super) struct Line {
    /// With what each has reserved, which is never 0.
    waiting: VecDeque<(Ticket, usize)>,
    reserved: usize,
    issued: u64,
}

impl Line {
    /// What is reserved ahead of a ticket, or of a caller who has none. Counting may stop at the whole queue.
    #[inline]
    pub fn ahead_of(&self, ticket: Option<Ticket>) -> usize {
        let Some(ticket) = ticket else { return self.reserved };
        let mut earlier = self.waiting.iter().take_while(|&&(other, _)| other < ticket);
        let sum = earlier.try_fold(0, |sum, (_, room)| Some(sum + room).filter(|&sum| sum < MOST_QUEUED));
        sum.unwrap_or(MOST_QUEUED)
    }

    /// Takes the last place, or keeps the one that `ticket` has.
    pub fn join(&mut self, ticket: &mut Option<Ticket>, room: usize) {
        self.reserved += room;
        if let Some(index) = ticket.and_then(|ticket| self.find(ticket)) {
            self.reserved -= std::mem::replace(&mut self.waiting[index].1, room);
        } else {
            self.issued += 1;
            self.waiting.push_back((*ticket.insert(Ticket(self.issued)), room));
        }
    }

    pub fn leave(&mut self, ticket: Ticket) {
        self.reserved -=
            self.find(ticket).and_then(|index| self.waiting.remove(index)).map_or(0, |(_, room)| room);
    }

    fn find(&self, ticket: Ticket) -> Option<usize> {
        self.waiting.binary_search_by_key(&ticket, |&(other, _)| other).ok()
    }
}
