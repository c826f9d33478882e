//! A kernel to run steps on, be it the model or the real one, and the steps that tests share.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use testkit::{PATIENCE, Resources, ScratchDevice, Transport};
use ucma::cm::{Event, EventChannel, EventKind, Identifier, Params, PortSpace, Request};
use ucma_model::{Model, OneThread, PaperQp};

pub const RESOLVE_TIMEOUT: Duration = PATIENCE;

pub enum World {
    Model(Arc<Model>),
    Kernel(ScratchDevice),
}

impl World {
    /// Runs `scenario` on the model, and checks that it leaves nothing behind.
    pub fn on_model(scenario: fn(&Self)) {
        let model = Model::new(OneThread);
        scenario(&Self::Model(Arc::clone(&model)));
        model.assert_empty();
    }

    /// The same, on a Soft-RoCE device of its own.
    pub fn on_kernel(scenario: fn(&Self)) {
        let world = Self::Kernel(ScratchDevice::new(Transport::Roce));
        scenario(&world);
        assert_eq!(Resources::cm_ids(), 0);
    }

    pub fn channel(&self) -> EventChannel {
        match self {
            Self::Model(model) => model.channel(),
            Self::Kernel(_) => EventChannel::open().unwrap(),
        }
    }

    pub fn address(&self, port: u16) -> SocketAddr {
        match self {
            Self::Model(_) => Model::address(0, port),
            Self::Kernel(device) => device.fabric().v4(port),
        }
    }

    pub fn remove_device(&self) {
        match self {
            Self::Model(model) => model.remove_device(0),
            Self::Kernel(device) => device.delete(),
        }
    }

    pub fn add_device(&self) {
        match self {
            Self::Model(model) => model.add_device(0),
            Self::Kernel(device) => device.add(),
        }
    }

    /// The real kernel's timers run by themselves.
    pub fn pass_time(&self) {
        if let Self::Model(model) = self {
            model.pass_time();
        }
    }

    /// Returns once all that was sent so far has arrived. The real kernel handles a port's messages in
    /// order, so it is enough to have one more answered.
    pub fn settle(&self) {
        let channel = self.channel();
        let _probe = dial(&channel, PortSpace::Tcp, self.address(9));
        expect(&channel, EventKind::Rejected);
    }

    pub fn listen(&self, channel: &EventChannel, space: PortSpace, backlog: u32) -> (Identifier, SocketAddr) {
        let listener = channel.create_id(space).unwrap();
        listener.bind(self.address(0)).unwrap();
        listener.listen(backlog).unwrap();
        let address = self.address(listener.local_addr().unwrap().port());
        (listener, address)
    }

    /// A listener and its client, each with a channel, just after the client has sent its request.
    pub fn call(&self, space: PortSpace) -> (End, End) {
        let (near, far) = (self.channel(), self.channel());
        let (listener, address) = self.listen(&near, space, 0);
        let client = dial(&far, space, address);
        (End { channel: near, id: listener }, End { channel: far, id: client })
    }

    /// The server's and the client's end of a connection.
    pub fn connection(&self) -> (End, End) {
        let (mut server, client) = self.call(PortSpace::Tcp);
        server.id = accept(request(&server.channel));
        expect(&client.channel, EventKind::ConnectResponse);
        client.id.establish(PaperQp::unique()).unwrap();
        expect(&server.channel, EventKind::Established);
        (server, client)
    }
}

pub struct End {
    pub channel: EventChannel,
    pub id: Identifier,
}

/// The next event, which must be of this kind.
#[track_caller]
pub fn expect(channel: &EventChannel, kind: EventKind) -> Event {
    let event = channel.next_timeout(PATIENCE).unwrap();
    assert_eq!(event.kind(), kind, "{event:?}");
    event
}

#[track_caller]
pub fn expect_nothing(channel: &EventChannel) {
    let event = channel.try_next().unwrap();
    assert!(event.is_none(), "{event:?}");
}

#[track_caller]
pub fn request(channel: &EventChannel) -> Request {
    expect(channel, EventKind::ConnectRequest).into_request().unwrap()
}

#[track_caller]
pub fn accept(request: Request) -> Identifier {
    request.accept(PaperQp::unique(), &Params::new().private_data(b"welcome")).unwrap()
}

/// An id that has sent its request.
#[track_caller]
pub fn dial(channel: &EventChannel, space: PortSpace, server: SocketAddr) -> Identifier {
    let id = channel.id_builder(space).resolve_addr(None, server, RESOLVE_TIMEOUT).unwrap();
    expect(channel, EventKind::AddressResolved);
    id.resolve_route(RESOLVE_TIMEOUT).unwrap();
    expect(channel, EventKind::RouteResolved);
    id.connect(PaperQp::unique(), &Params::new().private_data(b"hello")).unwrap();
    id
}
