//! A queue pair for handshakes that move no data.

use std::sync::atomic::{AtomicU32, Ordering};
use std::{io, process};

use ucma::cm::{QpAttributes, QueuePair};

/// Only a number. That is enough on RoCE, where the kernel never touches the queue pair.
#[derive(Clone, Copy, Debug)]
pub struct PaperQp {
    number: u32,
    moves_left: u32,
}

impl PaperQp {
    /// One whose number is far from those of real queue pairs and of other processes. A number that
    /// is in use would end the connection that has it.
    pub fn unique() -> Self {
        static MADE: AtomicU32 = AtomicU32::new(0);
        let made = MADE.fetch_add(1, Ordering::Relaxed);
        Self { number: 1 << 23 | (process::id() % 32) << 18 | (made % (1 << 18)), moves_left: u32::MAX }
    }

    /// Makes every change of state fail after the first `moves`.
    pub fn failing_after(self, moves: u32) -> Self {
        Self { moves_left: moves, ..self }
    }
}

impl QueuePair for PaperQp {
    fn number(&self) -> u32 {
        self.number
    }

    fn modify(&mut self, _: &QpAttributes) -> io::Result<()> {
        self.moves_left = self.moves_left.checked_sub(1).ok_or(io::Error::from_raw_os_error(libc::EIO))?;
        Ok(())
    }
}
