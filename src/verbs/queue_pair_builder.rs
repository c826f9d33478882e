//! Making queue pairs.

use std::ptr;

use super::request::Rules;
use super::sys::{self, Handle};
use super::{CompletionQueue, ProtectionDomain, SharedReceiveQueue, diagnosis};
use crate::cm::Transport;
use crate::driver::Support;
use crate::{Error, ErrorKind, Result};

pub const CREATE: &str = "create a queue pair";
const DEFAULT_DEPTH: u32 = 16;

/// The settings of a [`QueuePair`](super::QueuePair). One builder can build many.
#[derive(Clone, Debug)]
#[must_use]
#[doc(alias = "ibv_qp_init_attr")]
pub struct QueuePairBuilder {
    pub(super) pd: ProtectionDomain,
    pub(super) send_cq: CompletionQueue,
    pub(super) receive_cq: CompletionQueue,
    pub(super) shared: Option<SharedReceiveQueue>,
    pub(super) send_depth: u32,
    pub(super) receive_depth: u32,
    send_ranges: u32,
    receive_ranges: u32,
    pub(super) max_inline: u32,
    pub(super) is_datagram: bool,
}

impl QueuePairBuilder {
    pub(super) fn new(pd: &ProtectionDomain, cq: &CompletionQueue) -> Self {
        Self {
            pd: pd.clone(),
            send_cq: cq.clone(),
            receive_cq: cq.clone(),
            shared: None,
            send_depth: DEFAULT_DEPTH,
            receive_depth: DEFAULT_DEPTH,
            send_ranges: 1,
            receive_ranges: 1,
            max_inline: 0,
            is_datagram: false,
        }
    }

    /// Lets receives complete on a queue of their own.
    pub fn receive_cq(mut self, cq: &CompletionQueue) -> Self {
        self.receive_cq = cq.clone();
        self
    }

    /// Takes receives from `queue`. The receive depth then has no effect.
    pub fn shared_receive_queue(mut self, queue: &SharedReceiveQueue) -> Self {
        self.shared = Some(queue.clone());
        self
    }

    /// How much work may be on the send queue, from its post until it is polled. The default is 16.
    pub fn send_depth(mut self, depth: u32) -> Self {
        self.send_depth = depth;
        self
    }

    /// How many receives may be posted and not yet polled. The default is 16.
    pub fn receive_depth(mut self, depth: u32) -> Self {
        self.receive_depth = depth;
        self
    }

    /// The most ranges in the [list](super::Local::list) of one send, write or read. The default is 1.
    #[doc(alias = "max_send_sge")]
    pub fn send_ranges(mut self, count: u32) -> Self {
        self.send_ranges = count;
        self
    }

    /// The most ranges in the [list](super::Local::list) of one receive. The default is 1.
    #[doc(alias = "max_recv_sge")]
    pub fn receive_ranges(mut self, count: u32) -> Self {
        self.receive_ranges = count;
        self
    }

    /// The most borrowed bytes that one send or write may carry. The default is 0.
    ///
    /// Devices do not publish their limit. Beyond it most fail, and some [grant less](super::QueuePair::max_inline).
    /// Both soft devices take 64.
    pub fn max_inline(mut self, len: u32) -> Self {
        self.max_inline = len;
        self
    }

    /// Makes it send and receive unreliable datagrams, with no connection.
    #[doc(alias = "IBV_QPT_UD")]
    pub fn datagram(mut self) -> Self {
        self.is_datagram = true;
        self
    }

    /// Makes the device's object, and gives the settings that it was granted.
    pub(super) fn create(&self) -> Result<(Handle<sys::ibv_qp>, Self)> {
        let library = self.pd.device().library(CREATE)?;
        let mut settings = self.clone();
        if self.shared.is_some() {
            settings.receive_depth = 0;
        }
        settings.check()?;
        // Room to split what a soft device would get wrong.
        let (rules, limits) = (self.rules(), self.pd.device().limits());
        let send_depth =
            (self.send_depth + u32::from(rules.is_iwarp || rules.feigns_long_reads)).min(limits.queue_depth);
        let send_ranges = self.send_ranges.max(1 + u32::from(rules.garbles_short_sends));
        let mut init = sys::ibv_qp_init_attr {
            qp_context: ptr::null_mut(),
            send_cq: self.send_cq.raw(),
            recv_cq: self.receive_cq.raw(),
            srq: self.shared.as_ref().map_or(ptr::null_mut(), SharedReceiveQueue::raw),
            // Not every provider can make an empty queue. The ledger keeps to the depth asked for.
            cap: sys::ibv_qp_cap {
                max_send_wr: send_depth.max(1),
                max_recv_wr: settings.receive_depth.max(self.shared.is_none().into()),
                max_send_sge: send_ranges,
                max_recv_sge: self.receive_ranges,
                max_inline_data: self.max_inline,
            },
            qp_type: if self.is_datagram { sys::IBV_QPT_UD } else { sys::IBV_QPT_RC },
            sq_sig_all: 0,
        };
        // SAFETY: all that `init` points to is alive, and on the domain's device.
        let raw = Handle::new(unsafe { (library.ibv_create_qp)(self.pd.raw(), &mut init) })
            .map_err(|errno| self.explain(errno))?;
        // Omni-Path's driver grants none without failing, and would take borrowed bytes for registered.
        settings.max_inline = settings.max_inline.min(init.cap.max_inline_data);
        if self.pd.device().capabilities().inline == Support::No {
            settings.max_inline = 0;
        }
        Ok((raw, settings))
    }

    pub(super) fn rules(&self) -> Rules {
        let Self { max_inline, send_ranges, receive_ranges, is_datagram, .. } = *self;
        Rules { max_inline, send_ranges, receive_ranges, is_datagram, ..Rules::new(&self.pd) }
    }

    fn check(&self) -> Result<()> {
        let device = self.pd.device();
        let depths = 0..=device.limits().queue_depth;
        device.check_size(CREATE, "send depth", self.send_depth, depths.clone())?;
        device.check_size(CREATE, "receive depth", self.receive_depth, depths)?;
        let ranges = 1..=device.limits().ranges;
        device.check_size(CREATE, "number of send ranges", self.send_ranges, ranges.clone())?;
        device.check_size(CREATE, "number of receive ranges", self.receive_ranges, ranges)?;
        let (kind, cause) = if self.send_cq.device() != device || self.receive_cq.device() != device {
            (ErrorKind::InvalidInput, "the completion queue is on another device than the protection domain")
        } else if self.shared.as_ref().is_some_and(|shared| *shared.protection_domain() != self.pd) {
            (ErrorKind::InvalidInput, "the shared receive queue belongs to another protection domain")
        } else if self.is_datagram && device.transport() == Transport::Iwarp {
            (ErrorKind::Unsupported, "iWARP has no datagrams")
        } else {
            return Ok(());
        };
        Err(Error::new(kind, CREATE, cause))
    }

    fn explain(&self, errno: i32) -> Error {
        let error = diagnosis::explain_pinning(CREATE, errno);
        if errno != libc::EINVAL || self.max_inline == 0 {
            return error;
        }
        let (name, inline, depth) = (self.pd.device().name(), self.max_inline, self.send_depth);
        let cause =
            format!("{name} refuses an inline size of {inline} at a send depth of {depth}; ask for less");
        error.because(ErrorKind::InvalidInput, cause)
    }
}
