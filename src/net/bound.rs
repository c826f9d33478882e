//! An id that has its local address, and may go on to listen or to connect.

use std::sync::Arc;

use super::Config;
use super::runtime::{Driver, Mailbox};
use crate::cm::Identifier;
use crate::{Address, Result};

/// Dropping it frees the port.
#[derive(Debug)]
pub struct Bound {
    pub(super) id: Identifier,
    pub(super) mailbox: Arc<Mailbox>,
    pub(super) driver: Driver,
    pub(super) local: Address,
}

impl Bound {
    /// Of the config, only the port space, `reuse_address` and `only_v6` count here.
    pub fn new(address: Address, config: &Config) -> Result<Self> {
        let mailbox = Arc::new(Mailbox::default());
        let (driver, id) = Driver::create_id(|channel| {
            config.id_builder(channel)?.context(Arc::clone(&mailbox) as _).create()
        })?;
        config.set_bind_options(&id)?;
        id.bind(address)?;
        Ok(Self { local: id.local_addr()?, id, mailbox, driver })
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
