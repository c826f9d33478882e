//! Answering one request.

use std::sync::Arc;

use super::Acceptor;
use crate::cm::{AnswerError, DevicePort, Request};
use crate::net::Config;
use crate::net::link::{Endpoint, Facts, Link, Owner, Parts, Traffic};
use crate::net::queues::Queues;
use crate::net::runtime::{Disposal, Driver, Mailbox, Runtime};
use crate::{Address, ErrorKind, Result};

/// A request, with what its listener knew.
#[derive(Debug)]
pub struct Caller {
    pub request: Disposal<Request>,
    pub local: Address,
    pub peer: Address,
    pub device: DevicePort,
    driver: Driver,
    config: Arc<Config>,
    runtime: Runtime,
}

impl Caller {
    pub(super) fn new(request: Request, acceptor: &Acceptor) -> Result<Self> {
        let request = Disposal::new(request, acceptor.runtime.lane());
        let id = request.id();
        let (local, peer, device) = (id.local_addr()?, id.peer_addr()?, id.device()?);
        let (driver, config) = (acceptor.driver.clone(), Arc::clone(&acceptor.config));
        Ok(Self { request, local, peer, device, driver, config, runtime: acceptor.runtime })
    }

    /// Answers, and does not wait for the client's confirmation: so a vanished client delays no one.
    pub async fn accept<T: Traffic>(self, config: Option<&Config>) -> Result<Owner<T>, AnswerError<Self>> {
        let config = config.map_or_else(|| Arc::clone(&self.config), |config| Arc::new(config.clone()));
        self.runtime.lane().run(move || self.answer(config)).await
    }

    pub fn answer<T: Traffic>(self, config: Arc<Config>) -> Result<Owner<T>, AnswerError<Self>> {
        let facts = Facts {
            local: self.local,
            peer: self.peer,
            peer_private_data: T::in_request(self.peer, self.request.private_data()).into(),
            peer_params: self.request.peer_params(),
            setup_times: None,
        };
        let (traffic, queues, private_data) = match self.prepare::<T>(&config, &facts) {
            Ok(prepared) => prepared,
            Err(error) => {
                let is_gone = matches!(error.kind(), ErrorKind::ConnectionAborted | ErrorKind::DeviceRemoved);
                let error = error.with_local(self.local).with_peer(self.peer);
                return Err(AnswerError { error, request: (!is_gone).then(|| Box::new(self)) });
            }
        };
        let mailbox = Arc::new(Mailbox::default());
        self.request.id().set_context(Arc::clone(&mailbox) as _);
        let runtime = self.runtime;
        let accept = |request: Request| {
            request.accept(&queues.qp, &config.params.with_own_retry_limit().private_data(&private_data))
        };
        let (id, driver) = self.consume(accept)?;
        let parts = Parts { endpoint: Endpoint::new(id, queues), traffic, mailbox, driver, runtime, config };
        Ok(Link::adopt(parts, facts, false))
    }

    fn prepare<T: Traffic>(&self, config: &Config, facts: &Facts) -> Result<(T, Queues, Vec<u8>)> {
        let id = self.request.id();
        config.set_path_options(id)?;
        let (mut traffic, queues, private_data) = T::equip(id, config)?;
        traffic.meet(&queues.qp, config, facts)?;
        Ok((traffic, queues, private_data))
    }

    pub fn reject(self, private_data: &[u8]) -> Result<(), AnswerError<Self>> {
        // Not `Request::reject`, which would destroy the id on this thread.
        let Err(error) = self.request.id().reject(private_data) else { return Ok(()) };
        Err(AnswerError { request: (error.kind() == ErrorKind::TooLarge).then(|| Box::new(self)), error })
    }

    /// Hands the request to `answer`, and puts it back in its place if it comes back.
    fn consume<V>(
        self,
        answer: impl FnOnce(Request) -> Result<V, AnswerError>,
    ) -> Result<(V, Driver), AnswerError<Self>> {
        match answer(self.request.into_inner()) {
            Ok(value) => Ok((value, self.driver)),
            Err(failure) => {
                let Self { local, peer, device, driver, config, runtime, .. } = self;
                let request = |request| Disposal::new(request, runtime.lane());
                Err(failure.map(|back| Self {
                    request: request(back),
                    local,
                    peer,
                    device,
                    driver,
                    config,
                    runtime,
                }))
            }
        }
    }
}
