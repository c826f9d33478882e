//! Decoding commands, and checking the handles in them.

use libc::{EINVAL, ENOENT, ENOSYS, ENXIO};
use ucma::cm::{PortSpace, QpType};
use ucma::internal::abi::*;
use zerocopy::{Immutable, IntoBytes};

use crate::stage::Stage;
use crate::state::State;

impl State {
    pub fn execute(&mut self, file: usize, call: &mut Call<'_>) -> Result<(), Errno> {
        if let Some(errno) = self.due_fault(call.code()) {
            self.fail(file, call);
            return Err(errno);
        }
        match call.code() {
            CreateId::CODE => answer(call, |CreateId { uid, ps, qp_type, .. }| {
                let is_datagram = match PortSpace::from_raw(ps).ok_or(EINVAL)? {
                    PortSpace::InfiniBand => qp_type == QpType::UnreliableDatagram.as_raw(),
                    space => space != PortSpace::Tcp,
                };
                Ok(self.create(file, uid, ps, is_datagram))
            }),
            DestroyId::CODE => answer(call, |DestroyId { id, .. }| {
                self.check_owner(file, id)?;
                self.destroy(id);
                Ok(0)
            }),
            MigrateId::CODE => answer(call, |MigrateId { id, fd, .. }| {
                let old = self.files.find(|file| file.number as u32 == fd).ok_or(ENOENT)? as usize;
                // Not a misuse: only by trying can the library find where a child was left.
                if self.ids.get(id).is_some_and(|id| id.file != old) {
                    return Err(EINVAL);
                }
                self.usable(old, id)?;
                self.migrate(id, file);
                Ok(0)
            }),
            GetEvent::CODE => answer(call, |_: GetEvent| self.fetch(file)),
            Bind::CODE => answer(call, |c: Bind| self.usable(file, c.id)?.bind(c.id, &c.addr)),
            Listen::CODE => answer(call, |c: Listen| self.usable(file, c.id)?.listen(c.id, c.backlog)),
            ResolveAddr::CODE => {
                answer(call, |c: ResolveAddr| self.usable(file, c.id)?.resolve_addr(c.id, &c))
            }
            ResolveRoute::CODE => {
                answer(call, |c: ResolveRoute| self.usable(file, c.id)?.resolve_route(c.id))
            }
            QueryRoute::CODE => answer(call, |c: QueryRoute| Ok(self.usable(file, c.id)?.route(c.id))),
            InitQpAttr::CODE => {
                answer(call, |c: InitQpAttr| self.usable(file, c.id)?.qp_attributes(c.id, c.qp_state))
            }
            Connect::CODE => answer(call, |c: Connect| self.usable(file, c.id)?.connect(c.id, &c.conn_param)),
            Accept::CODE => answer(call, |c: Accept| self.usable(file, c.id)?.accept(c.id, &c)),
            Reject::CODE => answer(call, |c: Reject| self.usable(file, c.id)?.reject(c.id, &c)),
            Disconnect::CODE => answer(call, |c: Disconnect| self.usable(file, c.id)?.disconnect(c.id)),
            Notify::CODE => answer(call, |c: Notify| self.usable(file, c.id)?.notify(c.id)),
            SetOption::CODE => {
                let value = call.payload().first().copied().unwrap_or_default();
                answer(call, |c: SetOption| {
                    let id = &mut self.usable(file, c.id)?.ids[c.id];
                    if (c.level, c.optname) == option::ACK_TIMEOUT {
                        id.ack_timeout = value;
                    }
                    Ok(())
                })
            }
            JoinMcast::CODE => answer(call, |c: JoinMcast| self.usable(file, c.id)?.join(c.id, c.uid)),
            LeaveMcast::CODE => answer(call, |LeaveMcast { id, .. }| {
                let owner = self.abandon(id)?;
                self.usable(file, owner)?;
                self.leave(id);
                Ok(0)
            }),
            QueryPath::CODE if call.reply().len() == size_of::<PathReply>() => {
                answer(call, |c: QueryPath| Ok(self.usable(file, c.id)?.paths(c.id)))
            }
            QueryAddr::CODE => Err(ENOSYS),
            _ => Err(EINVAL),
        }
    }

    fn due_fault(&mut self, code: u32) -> Option<Errno> {
        if matches!(code, DestroyId::CODE | MigrateId::CODE) {
            return None;
        }
        let (skipped, errno) = self.fault.take()?;
        self.fault = skipped.checked_sub(1).map(|skipped| (skipped, errno));
        self.fault.is_none().then_some(errno)
    }

    /// What a command does even though it fails.
    fn fail(&mut self, file: usize, call: &mut Call<'_>) {
        let _ = match call.code() {
            Accept::CODE => answer(call, |c: Accept| self.usable(file, c.id).map(|state| state.refuse(c.id))),
            LeaveMcast::CODE => answer(call, |LeaveMcast { id, .. }| self.abandon(id)),
            _ => Ok(()),
        };
    }

    /// Notes that the library has given up a join, and returns the id that has it.
    fn abandon(&mut self, join: u32) -> Result<u32, Errno> {
        if self.joins.get(join).is_none() {
            self.misuses.push(format!("a command named join {join}, which is free"));
            return Err(ENOENT);
        }
        self.joins[join].is_abandoned = true;
        Ok(self.joins[join].owner)
    }

    /// A stale handle that fails here could as well have hit a stranger's id.
    fn check_owner(&mut self, file: usize, handle: u32) -> Result<(), Errno> {
        let (errno, what) = match self.ids.get(handle) {
            Some(id) if id.file == file => return Ok(()),
            Some(_) => (EINVAL, "on another descriptor"),
            None => (ENOENT, "free"),
        };
        self.misuses.push(format!("a command named handle {handle}, which is {what}"));
        Err(errno)
    }

    fn usable(&mut self, file: usize, handle: u32) -> Result<&mut Self, Errno> {
        self.check_owner(file, handle)?;
        if self.ids[handle].stage == Stage::Removed { Err(ENXIO) } else { Ok(self) }
    }
}

fn answer<C: Command<Reply: Immutable>>(
    call: &mut Call<'_>,
    run: impl FnOnce(C) -> Result<C::Reply, Errno>,
) -> Result<(), Errno> {
    let reply = run(C::read_from_bytes(call.request()).map_err(|_| EINVAL)?)?;
    call.reply().copy_from_slice(reply.as_bytes());
    Ok(())
}
