//! What the kernel logs during a test.

use std::fs::File;
use std::io::{ErrorKind, Read, Seek, SeekFrom};
use std::os::unix::fs::OpenOptionsExt;

/// A position in the kernel's log. Reading that takes root, which the guest has.
#[derive(Debug)]
pub struct KernelLog(File);

impl KernelLog {
    /// Marks the present end of the log.
    pub fn mark() -> Self {
        let log = File::options().read(true).custom_flags(libc::O_NONBLOCK).open("/dev/kmsg");
        let mut log = log.expect("the kernel's log is readable");
        log.seek(SeekFrom::End(0)).expect("the kernel's log has an end");
        Self(log)
    }

    /// The messages since the mark, which moves past them.
    pub fn messages(&mut self) -> Vec<String> {
        let mut messages = Vec::new();
        let mut record = [0; 8192];
        loop {
            match self.0.read(&mut record) {
                Ok(length) => {
                    let record = String::from_utf8_lossy(&record[..length]);
                    let message = record.split_once(';').and_then(|(_, text)| text.lines().next());
                    messages.extend(message.map(String::from));
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock => return messages,
                Err(error) => panic!("cannot read the kernel's log, or it overflowed: {error}"),
            }
        }
    }

    /// Fails if the kernel has reported a fault of its own since the mark.
    #[track_caller]
    pub fn assert_clean(&mut self) {
        let log = self.messages().join("\n");
        let faults = ["WARNING:", "BUG:", "Oops", "Call Trace:", "refcount_t:"];
        assert!(!faults.iter().any(|fault| log.contains(fault)), "the kernel complained:\n{log}");
    }
}
