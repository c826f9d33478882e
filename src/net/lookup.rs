//! Names, for callers who connect with `cm`.

use super::reactor::{Executor, block_on};
use super::target::{Target, ToAddresses};
use crate::{Address, Result};

/// A name or some addresses, checked and owned, so that another thread can wait for the resolver.
///
/// ```
/// let addresses = ucma::net::Lookup::new(" 192.0.2.1:7471")?.resolve()?;
/// assert_eq!(addresses[0].port(), 7471);
/// # Ok::<(), ucma::Error>(())
/// ```
#[derive(Debug)]
#[doc(alias = "rdma_getaddrinfo")]
pub struct Lookup(Target);

impl Lookup {
    /// Takes what a connect or a bind takes. It never blocks.
    pub fn new(target: impl ToAddresses) -> Result<Self> {
        target.to_target().map(Self)
    }

    /// At least one address. For a name, this blocks until the system's resolver answers.
    pub fn resolve(self) -> Result<Vec<Address>> {
        block_on(self.0.resolve(Executor::Inline))
    }
}
