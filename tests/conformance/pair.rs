//! Connections with real queue pairs, made by the same code on every transport.

use std::io;
use std::os::fd::AsFd;

use nix::poll::{PollFd, PollFlags, poll};
use testkit::{Fabric, PATIENCE};
use ucma::Error;
use ucma::cm::{self, Event, EventChannel, EventKind, Identifier, Params, QpAttributes, ReadDepths, Request};
use ucma::verbs::{
    Buffer, Completion, CompletionChannel, CompletionQueue, Device, ProtectionDomain, QueuePair,
    QueuePairBuilder, Work,
};

use crate::support::*;

/// A queue pair that remembers how the connection manager modified it.
#[derive(Debug)]
pub struct Queues {
    pub qp: QueuePair,
    pub modifies: Vec<QpAttributes>,
}

impl Queues {
    /// A builder on the id's device, with a completion queue for each direction.
    pub fn builder(id: &Identifier) -> (ProtectionDomain, QueuePairBuilder) {
        let device = Device::open(id.device().unwrap()).unwrap();
        let pd = ProtectionDomain::new(&device).unwrap();
        let new_cq = || CompletionQueue::with_channel(&CompletionChannel::new(&device).unwrap(), 32).unwrap();
        let builder = QueuePair::builder(&pd, &new_cq()).receive_cq(&new_cq());
        (pd, if id.qp_type() == cm::QpType::UnreliableDatagram { builder.datagram() } else { builder })
    }

    pub fn unprepared(id: &Identifier) -> Self {
        Self::from(Self::builder(id).1)
    }

    /// With two receives posted.
    pub fn new(id: &Identifier) -> Self {
        let mut queues = Self::unprepared(id);
        id.prepare(&mut queues).unwrap();
        queues.post_receives();
        queues
    }

    pub fn pd(&self) -> &ProtectionDomain {
        self.qp.protection_domain()
    }

    pub fn post_receives(&self) {
        for buffer in Buffer::many(self.pd(), 2, 128).unwrap() {
            self.qp.post_receive(0, buffer).unwrap();
        }
    }

    pub fn buffer(&self, bytes: &[u8]) -> Buffer {
        let mut buffer = Buffer::new(self.pd(), bytes.len()).unwrap();
        buffer.extend_from_slice(bytes).unwrap();
        buffer
    }

    /// Posts `work` and waits for its end, good or bad.
    #[track_caller]
    pub fn attempt(&self, work: Work<'_>) -> Completion {
        self.qp.post(work).unwrap();
        complete(self.qp.send_cq())
    }

    #[track_caller]
    pub fn run(&self, work: Work<'_>) -> Completion {
        let completion = self.attempt(work);
        completion.result().unwrap();
        completion
    }

    #[track_caller]
    pub fn send(&self, bytes: &[u8]) {
        self.run(Work::send(self.buffer(bytes)));
    }

    #[track_caller]
    pub fn receive(&self) -> Vec<u8> {
        let completion = complete(self.qp.receive_cq());
        completion.result().unwrap();
        completion.buffer().unwrap().to_vec()
    }
}

impl From<QueuePairBuilder> for Queues {
    fn from(builder: QueuePairBuilder) -> Self {
        Self { qp: builder.build().unwrap(), modifies: Vec::new() }
    }
}

impl cm::QueuePair for Queues {
    fn number(&self) -> u32 {
        self.qp.number()
    }

    fn modify(&mut self, attributes: &QpAttributes) -> io::Result<()> {
        self.modifies.push(*attributes);
        Ok(self.qp.modify(attributes)?)
    }

    fn has_shared_receive_queue(&self) -> bool {
        cm::QueuePair::has_shared_receive_queue(&self.qp)
    }

    fn is_ready_to_send(&self) -> bool {
        cm::QueuePair::is_ready_to_send(&self.qp)
    }

    fn max_read_depths(&self) -> ReadDepths {
        cm::QueuePair::max_read_depths(&self.qp)
    }
}

#[track_caller]
pub fn complete(cq: &CompletionQueue) -> Completion {
    loop {
        cq.arm().unwrap();
        if let Some(completion) = cq.poll().unwrap() {
            return completion;
        }
        cq.channel().unwrap().next_timeout(PATIENCE).expect("a completion");
    }
}

/// A client that has called `connect`.
#[derive(Debug)]
pub struct Dialling {
    pub queues: Queues,
    pub client: Client,
    outcome: ucma::Result<()>,
}

impl Dialling {
    pub fn new(client: Client, params: Params<'_>) -> Self {
        Self::with(Queues::new(&client.id), client, params)
    }

    pub fn with(mut queues: Queues, client: Client, params: Params<'_>) -> Self {
        let outcome = client.id.connect(&mut queues, &params);
        Self { queues, client, outcome }
    }

    /// The server's response, or why there is none, whether the call or an event said so.
    pub fn response(&self) -> ucma::Result<Event> {
        self.outcome.clone()?;
        self.client.channel.next_timeout(PATIENCE)?.require(EventKind::ConnectResponse)
    }

    #[track_caller]
    pub fn failure(self) -> Error {
        self.response().unwrap_err()
    }

    #[track_caller]
    pub fn establish(&mut self) -> Event {
        let response = self.response().unwrap();
        self.client.id.establish(&mut self.queues).unwrap();
        response
    }
}

/// One end of a connection.
#[derive(Debug)]
pub struct End {
    pub id: Identifier,
    pub queues: Queues,
}

/// Both ends of a connection. The server's events come on its listener's channel.
#[derive(Debug)]
pub struct Pair {
    pub client: End,
    pub client_channel: EventChannel,
    pub server: End,
    pub response: Event,
}

impl Pair {
    #[track_caller]
    pub fn on(fabric: Fabric) -> (Server, Self) {
        let server = Server::new(fabric.v4(0));
        let pair = Self::to(&server);
        (server, pair)
    }

    #[track_caller]
    pub fn to(server: &Server) -> Self {
        Self::join(server, Client::new(server.address), Params::new(), Params::new())
    }

    #[track_caller]
    pub fn join(server: &Server, client: Client, offer: Params<'_>, answer: Params<'_>) -> Self {
        let dialling = Dialling::new(client, offer);
        dialling.outcome.as_ref().unwrap();
        // If the client is turned away, say why rather than wait for its request.
        let mut channels =
            [&server.channel, &dialling.client.channel].map(|it| PollFd::new(it.as_fd(), PollFlags::POLLIN));
        poll(&mut channels, PATIENCE.as_millis() as u16).unwrap();
        assert_no_event(&dialling.client.channel);
        Self::accept(&server.channel, server.request(), dialling, answer)
    }

    #[track_caller]
    pub fn accept(channel: &EventChannel, request: Request, client: Dialling, answer: Params<'_>) -> Self {
        let mut queues = Queues::new(request.id());
        let id = request.accept(&mut queues, &answer).unwrap();
        Self::finish(channel, End { id, queues }, client)
    }

    #[track_caller]
    pub fn finish(channel: &EventChannel, server: End, mut dialling: Dialling) -> Self {
        let response = dialling.establish();
        assert_eq!(expect(channel, EventKind::Established).key(), server.id.key());
        let Dialling { queues, client, .. } = dialling;
        Self { client: End { id: client.id, queues }, client_channel: client.channel, server, response }
    }

    /// A message each way. It takes one of each end's two receives.
    #[track_caller]
    pub fn exchange(&self) {
        self.client.queues.send(b"ping");
        assert_eq!(self.server.queues.receive(), b"ping");
        self.server.queues.send(b"pong");
        assert_eq!(self.client.queues.receive(), b"pong");
    }
}
