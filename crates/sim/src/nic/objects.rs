//! The lives of a device's objects.

use ucma::internal::abi::Errno;
use ucma::internal::sys::{IBV_EVENT_DEVICE_FATAL, IBV_EVENT_PORT_ACTIVE, IBV_EVENT_PORT_ERR};

use super::queues::Subject;
use super::state::{Nic, Object};

/// Low numbers mean something of their own, for queue pairs and for keys. Both have 24 bits.
const HANDLES: std::ops::Range<u32> = 16..1 << 24;

impl Nic {
    /// A number that no object has had.
    pub fn new_handle(&mut self) -> Result<u32, Errno> {
        let handle = Some(HANDLES.start + self.objects_made).filter(|handle| HANDLES.contains(handle));
        self.objects_made += u32::from(handle.is_some());
        handle.ok_or(libc::ENOSPC)
    }

    pub fn select(&self, is_wanted: impl Fn(&Object) -> bool) -> Vec<u32> {
        self.objects.iter().filter(|(_, object)| is_wanted(object)).map(|(&handle, _)| handle).collect()
    }

    /// Destroys an object of any kind, with the notices that name it. Tells how many bytes that unpins.
    pub fn destroy(&mut self, handle: u32) -> u64 {
        self.objects.remove(&handle);
        self.reset_queue_pair(handle);
        self.contexts.remove(&handle);
        self.channels.remove(&handle);
        let queue = self.completion_queues.remove(&handle);
        if let Some(channel) = queue.as_ref().and_then(|queue| self.channels.get_mut(&queue.channel?)) {
            channel.retain(|&announced| announced != handle);
        }
        let subject = queue
            .map(|queue| queue.subject)
            .or_else(|| self.shared_queues.remove(&handle).map(|queue| queue.subject))
            .or_else(|| self.queue_pairs.remove(&handle).map(|qp| qp.subject));
        if let Some(subject) = subject
            && let Some(events) = self.contexts.get_mut(&subject.context)
        {
            events.retain(|event| event.address != subject.address);
        }
        self.memory.deregister(handle).map_or(0, |registration| registration.pinned())
    }

    /// Tells all who have the device open that its port has gone up or down.
    pub fn announce_port(&mut self, device: usize, is_up: bool) {
        let kind = if is_up { IBV_EVENT_PORT_ACTIVE } else { IBV_EVENT_PORT_ERR };
        for handle in self.select(|object| object.device == device) {
            self.raise(Subject { context: handle, address: 0 }, kind);
        }
    }

    /// Takes the device from under its users, as the kernel does with hardware.
    pub fn remove_device(&mut self, device: usize) {
        for handle in self.select(|object| object.device == device) {
            self.fail_queue_pair(handle);
            self.raise(Subject { context: handle, address: 0 }, IBV_EVENT_DEVICE_FATAL);
            self.channels.get(&handle).into_iter().for_each(|channel| channel.signal.set());
        }
    }
}
