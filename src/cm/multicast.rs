//! Joining and leaving multicast groups.

use super::id::{CallInfo, Identifier};
use super::table::Group;
use crate::ucma_abi::{JoinMcast, LeaveMcast, encode_sockaddr};
use crate::{Address, Error, ErrorKind, Result};

const JOIN: CallInfo = CallInfo {
    name: "join the multicast group",
    needs: "a group's address, and a datagram id that has a device and no route",
};
const LEAVE: CallInfo = CallInfo { name: "leave the multicast group", needs: "a member of it" };

/// How an id takes part in a multicast group.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Membership {
    /// It sends and receives.
    Full = 0,
    /// It only sends, so the network need not deliver the group's traffic here.
    SendOnly = 1,
}

impl Identifier {
    /// Starts to join a group. The id must be for datagrams, and bound or resolved to a device.
    ///
    /// The outcome is [`MulticastJoined`](super::EventKind::MulticastJoined), with a
    /// [`destination`](super::Event::destination), or [`MulticastError`](super::EventKind::MulticastError).
    /// To receive, attach a queue pair to that destination. Dropping the id leaves all its groups.
    #[doc(alias = "rdma_join_multicast", alias = "rdma_join_multicast_ex")]
    pub fn join_multicast(&self, group: impl Into<Address>, membership: Membership) -> Result<()> {
        let (address, table) = (group.into(), &self.file(JOIN)?.table);
        let key = table.next_key();
        self.update(|state| state.groups.edit().push(Group { key, address, handle: None }));
        table.list(key, &self.record);

        let (addr, addr_size) = encode_sockaddr(address);
        let (id, join_flags) = (self.handle.number, membership as u16);
        let outcome =
            self.execute(JOIN, JoinMcast { response: 0, uid: key.0, id, addr_size, join_flags, addr });
        let handle = outcome.as_ref().ok().copied();
        self.update(|state| {
            let groups = state.groups.edit();
            groups.iter_mut().filter(|group| group.key == key).for_each(|group| group.handle = handle);
            groups.retain(|group| group.key != key || handle.is_some());
        });
        outcome.map(drop).map_err(|error| {
            table.unlist(key);
            explain_join(error.with_peer(address), address)
        })
    }

    /// Leaves a group, or cancels joining it. No event for it is fetched afterwards. Detach the queue
    /// pair first.
    #[doc(alias = "rdma_leave_multicast")]
    pub fn leave_multicast(&self, group: impl Into<Address>) -> Result<()> {
        let (address, table) = (group.into(), &self.file(LEAVE)?.table);
        // Taking it out makes this thread the only one to use its handle.
        let joined = self.update(|state| {
            let at =
                state.groups.iter().position(|group| group.address == address && group.handle.is_some())?;
            let Group { key, handle, .. } = state.groups.edit().remove(at);
            Some((key, handle?))
        });
        let Some((key, id)) = joined else {
            let error = Error::new(ErrorKind::InvalidInput, LEAVE.name, "the id has not joined it");
            return Err(error.with_errno(libc::EADDRNOTAVAIL).with_peer(address));
        };
        table.unlist(key);
        self.execute(LEAVE, LeaveMcast { response: 0, id, reserved: 0 }).map(drop)
    }
}

fn explain_join(error: Error, group: Address) -> Error {
    match (error.kind(), error.raw_os_error()) {
        (_, Some(libc::ENOSYS)) => error.because(ErrorKind::Unsupported, "iWARP has no multicast"),
        (ErrorKind::Unsupported, _) if group.ip().is_some_and(|ip| ip.is_ipv6()) => error.because(
            ErrorKind::Unsupported,
            "the kernel has no IPv6 multicast on RoCE v2; use an IPv4 group",
        ),
        _ => error,
    }
}
