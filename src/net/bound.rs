//! An id that has its local address, and may go on to listen or to connect.

use std::sync::Arc;

use super::config::Config;
use super::reactor::{Reactor, Route};
use crate::cm::Identifier;
use crate::{Address, Result};

/// How often a port that the kernel chose is chosen again. iWARP learns only later that TCP has it already.
pub const PORT_TRIES: u32 = 32;

/// Dropping it frees the port.
#[derive(Debug)]
pub struct Bound {
    pub(super) id: Identifier,
    pub(super) route: Arc<Route>,
    pub(super) reactor: Reactor,
    pub(super) local: Address,
}

impl Bound {
    /// Of the config, only the port space, `reuse_address` and `only_v6` count here.
    pub fn new(address: Address, config: &Config) -> Result<Self> {
        let route = Route::new();
        let (reactor, id) = Reactor::create_id(|channel| {
            config.id_builder(channel)?.context(Arc::clone(&route) as _).create()
        })?;
        config.set_bind_options(&id)?;
        id.bind(address)?;
        Ok(Self { local: id.local_addr()?, id, route, reactor })
    }

    /// Applies the config's `reuse_address` and `only_v6`, which a listen still takes into account.
    pub fn reconfigure(&self, config: &Config) -> Result<()> {
        config.set_bind_options(&self.id)
    }

    /// The address, with the port that the kernel chose if it was 0.
    pub fn local_addr(&self) -> Address {
        self.local
    }
}
