//! The lives of a device's objects.

use ucma::internal::abi::Errno;
use ucma::internal::sys::IBV_EVENT_DEVICE_FATAL;

use super::memory::Registration;
use super::queues::Subject;
use crate::world::World;

/// Low numbers mean something of their own, for queue pairs and for keys. Both have 24 bits.
const HANDLES: std::ops::Range<u32> = 16..1 << 24;

impl World {
    /// Fails as a call into the kernel would: for a removed device, or on demand.
    pub(super) fn enter_kernel(&mut self, process: usize) -> Result<(), Errno> {
        if !self.has_device(process) {
            return Err(libc::EIO);
        }
        if self.is_call_failing(process) { Err(libc::ENOMEM) } else { Ok(()) }
    }

    /// Lists a new object. `fill` makes it, given its handle.
    pub(super) fn create(
        &mut self,
        process: usize,
        kind: &'static str,
        fill: impl FnOnce(&mut Self, u32) -> Result<(), Errno>,
    ) -> Result<u32, Errno> {
        self.enter_kernel(process)?;
        let handle = Some(HANDLES.start + self.nic.objects_made).filter(|handle| HANDLES.contains(handle));
        let handle = handle.ok_or(libc::ENOSPC)?;
        fill(self, handle)?;
        self.nic.objects_made += 1;
        self.nic.owners.insert(handle, (process, kind));
        Ok(handle)
    }

    pub(super) fn pin(
        &mut self,
        process: usize,
        handle: u32,
        registration: Registration,
    ) -> Result<(), Errno> {
        let total = self.processes[process].locked_memory + registration.pinned();
        match self.host_of(process).locked_memory_limit {
            Some(0) => return Err(libc::EPERM),
            Some(limit) if total > limit => return Err(libc::ENOMEM),
            _ => self.processes[process].locked_memory = total,
        }
        self.nic.registrations.insert(handle, registration);
        Ok(())
    }

    /// Destroys an object of any kind, with the notices that name it.
    pub(super) fn destroy(&mut self, handle: u32) {
        let Some((process, _)) = self.nic.owners.remove(&handle) else { return };
        if let Some(registration) = self.nic.registrations.remove(&handle) {
            self.processes[process].locked_memory -= registration.pinned();
        }
        self.reset_queue_pair(handle);

        let nic = &mut self.nic;
        nic.contexts.remove(&handle);
        nic.channels.remove(&handle);
        let queue = nic.completion_queues.remove(&handle);
        if let Some(channel) = queue.as_ref().and_then(|queue| nic.channels.get_mut(&queue.channel?)) {
            channel.retain(|&announced| announced != handle);
        }
        let subject = queue
            .map(|queue| queue.subject)
            .or_else(|| nic.shared_queues.remove(&handle).map(|queue| queue.subject))
            .or_else(|| nic.queue_pairs.remove(&handle).map(|qp| qp.subject));
        if let Some(subject) = subject
            && let Some(events) = nic.contexts.get_mut(&subject.context)
        {
            events.retain(|event| event.address != subject.address);
        }
    }

    fn objects_of(&self, is_wanted: impl Fn(usize) -> bool) -> Vec<u32> {
        self.nic
            .owners
            .iter()
            .filter(|(_, (process, _))| is_wanted(*process))
            .map(|(&handle, _)| handle)
            .collect()
    }

    pub fn release_objects(&mut self, process: usize) {
        for handle in self.objects_of(|owner| owner == process) {
            self.destroy(handle);
        }
    }

    /// Takes the device from under its users, as the kernel does with hardware.
    pub fn remove_device(&mut self, host: usize) {
        if self.kernel.devices[host].is_unplugged {
            return;
        }
        self.kernel.remove_device(host);
        for handle in self.objects_of(|process| self.processes[process].host == host) {
            self.fail_queue_pair(handle);
            self.nic.raise(Subject { context: handle, address: 0 }, IBV_EVENT_DEVICE_FATAL);
            self.nic.channels.get(&handle).into_iter().for_each(|channel| channel.signal.set());
        }
    }
}
