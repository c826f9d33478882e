//! The halves of a connection, for threads.

use std::sync::Arc;
use std::time::Duration;

use super::{Connection, Operation};
use crate::Result;
use crate::net::Message;
use crate::verbs::{Buffer, RemoteRegion, Work, WorkError};

/// The half of a [`Connection`] that sends, writes and reads.
#[derive(Debug)]
pub struct SendHalf(pub(super) Arc<Connection>);

impl SendHalf {
    /// See [`Connection::send`].
    pub fn send(&self, data: &[u8]) -> Result<()> {
        self.0.send(data)
    }

    /// See [`Connection::write`].
    pub fn write(&self, data: &[u8], target: RemoteRegion) -> Result<()> {
        self.0.write(data, target)
    }

    /// See [`Connection::read`].
    pub fn read(&self, into: &mut [u8], source: RemoteRegion) -> Result<()> {
        self.0.read(into, source)
    }

    /// See [`Connection::start`].
    pub fn start(&self, work: Work<'_>) -> Result<Operation, WorkError> {
        self.0.start(work)
    }

    /// See [`Connection::flush`].
    pub fn flush(&self) -> Result<()> {
        self.0.flush()
    }

    /// The whole connection, for its addresses and to close it. RDMA cannot close one direction.
    pub fn connection(&self) -> &Connection {
        &self.0
    }
}

/// The half of a [`Connection`] that receives.
#[derive(Debug)]
pub struct RecvHalf(pub(super) Arc<Connection>);

impl RecvHalf {
    /// See [`Connection::recv`].
    pub fn recv(&self) -> Result<Message> {
        self.0.recv()
    }

    /// See [`Connection::recv_timeout`].
    pub fn recv_timeout(&self, timeout: Duration) -> Result<Message> {
        self.0.recv_timeout(timeout)
    }

    /// See [`Connection::start_recv`].
    pub fn start_recv(&self, buffer: Buffer) -> Result<Operation, WorkError> {
        self.0.start_recv(buffer)
    }

    /// The whole connection, for its addresses and to close it.
    pub fn connection(&self) -> &Connection {
        &self.0
    }
}
