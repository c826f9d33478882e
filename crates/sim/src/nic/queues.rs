//! Completion queues, shared receive queues, and the descriptors that announce them.

use std::collections::VecDeque;

use ucma::internal::abi::Errno;
use ucma::internal::sys::*;

use crate::signal::Signal;

/// What waits behind a descriptor.
pub struct Notices<T> {
    pub signal: Signal,
    queue: VecDeque<T>,
}

impl<T> Notices<T> {
    pub fn new() -> Result<Self, Errno> {
        Ok(Self { signal: Signal::new()?, queue: VecDeque::new() })
    }

    pub fn push(&mut self, notice: T) {
        self.queue.push_back(notice);
        self.signal.set();
    }

    /// With the device gone, the descriptor stays readable, and fails once it is empty.
    pub fn pop(&mut self, has_device: bool) -> Result<T, Errno> {
        let notice = self.queue.pop_front();
        if self.queue.is_empty() && has_device {
            self.signal.clear();
        }
        notice.ok_or(if has_device { libc::EAGAIN } else { libc::EIO })
    }

    pub fn retain(&mut self, keeps: impl Fn(&T) -> bool) {
        let had_some = !self.queue.is_empty();
        self.queue.retain(keeps);
        if had_some && self.queue.is_empty() {
            self.signal.clear();
        }
    }
}

/// How libibverbs knows an object: by its open device and by the address of its struct.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Subject {
    pub context: u32,
    pub address: usize,
}

pub struct AsyncEvent {
    pub kind: ibv_event_type,
    pub address: usize,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Arming {
    None,
    Solicited,
    Any,
}

pub struct CompletionQueue {
    pub subject: Subject,
    pub channel: Option<u32>,
    pub capacity: usize,
    pub entries: VecDeque<Completion>,
    pub arming: Arming,
    pub is_overrun: bool,
}

pub struct Completion {
    pub raw: ibv_wc,
    /// For a send queue's, how many of its places have been used up to this one.
    pub frees_up_to: Option<u64>,
}

impl Completion {
    pub fn new(qp_num: u32, wr_id: u64, status: ibv_wc_status) -> Self {
        Self { raw: ibv_wc { qp_num, wr_id, status, ..ibv_wc::zeroed() }, frees_up_to: None }
    }
}

pub struct Receive {
    pub wr_id: u64,
    pub ranges: Vec<ibv_sge>,
}

/// A receive queue, shared or not.
pub struct Receives {
    pub posted: VecDeque<Receive>,
    pub depth: u32,
    pub most_ranges: u32,
}

impl Receives {
    pub fn new(depth: u32, most_ranges: u32) -> Self {
        Self { posted: VecDeque::new(), depth, most_ranges }
    }

    pub fn post(&mut self, receive: Receive) -> Result<(), Errno> {
        if receive.ranges.len() > self.most_ranges as usize {
            return Err(libc::EINVAL);
        }
        if self.posted.len() >= self.depth as usize {
            return Err(libc::ENOMEM);
        }
        self.posted.push_back(receive);
        Ok(())
    }
}

pub struct SharedQueue {
    pub subject: Subject,
    pub receives: Receives,
    /// It raises an event once fewer than this are left.
    pub limit: u32,
}
