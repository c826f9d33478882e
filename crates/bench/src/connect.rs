//! Setting up and tearing down connections on `cm`, both ends in one thread. The peer is `c/connect.c`.

use std::collections::BTreeMap;

use ucma::Address;
use ucma::cm::{Event, EventKind, Events, Identifier, Key, Params};
use ucma::verbs::QueuePair;

use crate::pair::Host;
use crate::{Figures, Result, TIMEOUT};

struct End {
    qp: Option<QueuePair>,
    id: Identifier,
    is_client: bool,
}

struct Churn {
    host: Host,
    ends: BTreeMap<Key, Box<End>>,
    finished: usize,
}

pub fn churn(local: Address, in_flight: usize, count: usize) -> Result<Figures> {
    let mut churn = Churn { host: Host::new(local)?, ends: BTreeMap::new(), finished: 0 };
    let mut events = Events::new();
    Figures::of_rounds(count, || {
        let mut started = 0;
        churn.finished = 0;
        while churn.finished < count {
            while started < count && started - churn.finished < in_flight {
                churn.add(End { qp: None, id: churn.host.start_client()?, is_client: true });
                started += 1;
            }
            churn.host.channel.fetch(&mut events, None)?;
            for event in &mut events {
                match event.kind() {
                    EventKind::ConnectRequest => churn.accept(event)?,
                    kind => churn.advance(event.key(), kind)?,
                }
            }
        }
        Ok(())
    })
}

impl Churn {
    fn add(&mut self, end: End) {
        self.ends.insert(end.id.key(), Box::new(end));
    }

    fn accept(&mut self, event: Event) -> Result {
        let request = event.into_request().ok_or("the event has no request")?;
        // A real server has to learn the device, as the peers do.
        request.id().device()?;
        let qp = self.host.queue_pairs.build()?;
        let id = request.accept(&qp, &Params::new())?;
        self.add(End { qp: Some(qp), id, is_client: false });
        Ok(())
    }

    fn advance(&mut self, key: Key, kind: EventKind) -> Result {
        let end = self.ends.get_mut(&key).ok_or("an event came for an unknown id")?;
        match kind {
            EventKind::AddressResolved => end.id.resolve_route(TIMEOUT)?,
            EventKind::RouteResolved => {
                end.id.device()?;
                end.id.connect(end.qp.insert(self.host.queue_pairs.build()?), &Params::new())?;
            }
            EventKind::ConnectResponse => {
                end.id.establish(end.qp.as_ref().ok_or("a response came before the request")?)?;
                // Destroying the queue pair ends its work, so it needs no flush.
                end.id.disconnect_manual()?;
            }
            EventKind::Established => {}
            EventKind::Disconnected => {
                self.finished += usize::from(end.is_client);
                self.ends.remove(&key);
            }
            _ => return Err(format!("the event \"{kind}\" was not expected").into()),
        }
        Ok(())
    }
}
