//! This host's side of all its sessions.

use std::fmt;
use std::net::IpAddr;
use std::sync::Arc;

use ucma::Result;

use crate::config::Config;
use crate::engine::{Shared, driver};
use crate::error::ErrorWith;
use crate::registry::{Backing, Owner, Pinned};

/// This host's adapters, opened for transfers. Clones are handles to the same one.
///
/// Its sessions share its [`Memory`](crate::Memory), so it is the boundary of trust: give peers that must not read
/// each other's bytes an endpoint each. It has three threads, and one more for each dial that is under way. They end
/// when it and its listeners and sessions are gone. A forked child cannot use its parent's.
#[derive(Clone)]
pub struct Endpoint(Arc<Running>);

struct Running(Arc<Shared>);

impl Endpoint {
    /// Opens every device that has an IP address.
    pub fn new() -> Result<Self> {
        Self::with_config(Config::new())
    }

    /// Fails if one of the [`Config::rails`] is not an address of an RDMA device of this host.
    pub fn with_config(config: Config) -> Result<Self> {
        driver::start(config).map(|shared| Self(Arc::new(Running(shared))))
    }

    /// The addresses that a new session may use for its rails.
    pub fn addresses(&self) -> Vec<IpAddr> {
        self.shared().with(|engine| engine.ports.iter().map(|port| port.ip).collect()).unwrap_or_default()
    }

    pub(crate) fn shared(&self) -> &Arc<Shared> {
        &self.0.0
    }

    pub(crate) fn pin(
        &self,
        backing: Backing,
        mut owner: Option<Owner>,
    ) -> Result<Arc<Pinned>, ErrorWith<Option<Owner>>> {
        let pinned =
            self.shared().check_process().and_then(|()| self.shared().registry.pin(backing, &mut owner));
        pinned.map_err(|error| ErrorWith { error, value: owner })
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        if self.0.with(|engine| engine.is_abandoned = true).is_ok() {
            self.0.wake_driver();
        }
    }
}

impl fmt::Debug for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Endpoint").field(&self.addresses()).finish()
    }
}
