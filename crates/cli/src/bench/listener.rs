//! `ucma bench --listen`.

use serde_json::json;
use ucma::net::{Config, Incoming};
use ucma::verbs::{Access, Device, ProtectionDomain, Region};

use super::protocol::{self, LISTENER_PATTERN, Request, Test};
use crate::endpoint::Endpoint;
use crate::failure::Result;
use crate::output::Output;
use crate::pattern;
use crate::server::{self, Server};

pub fn run(local: &Endpoint, config: &Config, output: Output) -> Result {
    let server = Server::bind(local, super::PORT, config, output)?;
    server.serve_all(|incoming| {
        let peer = incoming.peer_addr();
        let (request, outcome) = match Request::decode(incoming.private_data()) {
            Ok(request) => (Some(request), serve(incoming, request, config)),
            Err(failure) => (None, Err(server::reject(incoming, failure))),
        };
        if outcome.is_err() || request.is_some_and(|request| !request.is_repeat) {
            let test = request.map(|request| request.test.name());
            server.report(peer, json!({ "test": test }), test.unwrap_or("no test"), &outcome);
        }
    })
}

fn serve(incoming: Incoming, request: Request, config: &Config) -> Result {
    let needs_memory = matches!(request.test, Test::Write | Test::Read);
    let memory = match needs_memory.then(|| expose(&incoming, request.size)).transpose() {
        Ok(memory) => memory,
        Err(failure) => return Err(server::reject(incoming, failure)),
    };
    let reply = protocol::encode_reply(memory.as_ref().map(Region::remote));
    let mut config = request.configure(config.clone()).private_data(reply);
    if let Some(memory) = &memory {
        config = config.protection_domain(memory.protection_domain());
    }
    server::accept(incoming, &config, |connection| {
        while let Some(message) = server::next_message(connection)? {
            connection.send(&message)?;
        }
        Ok(())
    })
}

/// Memory in a domain of its own, so that no other client can reach it.
fn expose(incoming: &Incoming, size: usize) -> Result<Region> {
    let domain = ProtectionDomain::new(&Device::open(incoming.device())?)?;
    let memory = Region::new(&domain, size, Access::REMOTE_READ | Access::REMOTE_WRITE)?;
    memory.write_at(0, &pattern::generate(LISTENER_PATTERN, size))?;
    Ok(memory)
}
