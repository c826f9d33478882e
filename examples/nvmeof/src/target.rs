//! The target's side of the transport: a thread for each queue, with many commands in flight.

use std::collections::VecDeque;
use std::fs::File;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use ucma::Address;
use ucma::cm::{EventChannel, Identifier, PortSpace, Request};
use ucma::verbs::{Access, Batch, Buffer, Completion, Opcode, Region, Work};

use crate::MAX_TRANSFER;
use crate::controller::{Controller, IO_QUEUES, Outcome, Subsystem};
use crate::queue::{DEPTH, Queue};
use crate::wire::{self, Command, Status, command, handshake, response};

/// Serves one file as a block device.
#[derive(Debug)]
pub struct Target {
    listener: Identifier,
    events: EventChannel,
    subsystem: Arc<Subsystem>,
}

impl Target {
    /// Listens at `address`. The file must be open for reading and writing.
    pub fn bind(address: Address, file: File) -> Result<Self> {
        let subsystem = Arc::new(Subsystem::new(file)?);
        let events = EventChannel::open()?;
        let listener = events.create_id(PortSpace::Tcp)?;
        listener.bind(address)?;
        listener.listen(128)?;
        Ok(Self { listener, events, subsystem })
    }

    /// The address that it listens at.
    pub fn local_addr(&self) -> Result<Address> {
        Ok(self.listener.local_addr()?)
    }

    /// Serves until the listener fails, and prints why each queue ends.
    pub fn run(&self) -> Result<()> {
        loop {
            let event = self.events.next()?;
            if let Some(error) = event.error().filter(|_| event.key() == self.listener.key()) {
                return Err(error.into());
            }
            let Some(request) = event.into_request() else { continue };
            let subsystem = Arc::clone(&self.subsystem);
            thread::spawn(move || {
                if let Err(error) = serve(request, &subsystem) {
                    println!("{error:#}");
                }
            });
        }
    }
}

fn serve(request: Request, subsystem: &Subsystem) -> Result<()> {
    let host = request.id().peer_addr()?;
    let number = match queue_number(request.private_data()) {
        Ok(number) => number,
        Err(reason) => {
            request
                .reject(&wire::build::<4>(&[(handshake::REJECTION, reason)]))
                .map_err(ucma::Error::from)?;
            bail!("rejected {host}, with status {reason}");
        }
    };
    let size = handshake::HOST_SENDS_LESS_ONE.get(request.private_data()) + 1;
    let acceptance = wire::build::<{ handshake::LEN }>(&[(handshake::TARGET_RECEIVES, DEPTH as u64)]);
    Queue::accept(request, &acceptance, wire::COMMAND_LEN)
        .and_then(|queue| Server::new(queue, number, size, subsystem)?.run())
        .with_context(|| format!("queue {number} of {host} has ended"))
}

/// The queue that a request is for, or the status to reject it with.
fn queue_number(private_data: &[u8]) -> Result<u64, u64> {
    let request = private_data.get(..handshake::LEN).ok_or(handshake::BAD_LENGTH)?;
    match handshake::QUEUE.get(request) {
        _ if handshake::FORMAT.get(request) != 0 => Err(handshake::BAD_FORMAT),
        _ if handshake::HOST_SENDS_LESS_ONE.get(request) >= DEPTH as u64 => Err(handshake::BAD_SIZE),
        number if number > IO_QUEUES => Err(handshake::BAD_QUEUE),
        number => Ok(number),
    }
}

/// A command takes one of `DEPTH` slots until its response is sent. The slot is the token of its work.
struct Server<'a> {
    queue: Queue,
    number: u64,
    /// The entries that the host takes the queue to have.
    size: u64,
    controller: Controller<'a>,
    /// The host can send a command before we learn that the response which made room for it has gone.
    waiting: VecDeque<Command>,
    free_slots: Vec<usize>,
    commands: [Command; DEPTH],
    /// Where each slot's data from the host lands. It is a region because on iWARP the host writes it.
    inbound: Region,
    buffers: Vec<Buffer>,
    batches: Vec<Batch>,
    received: u64,
}

impl<'a> Server<'a> {
    fn new(queue: Queue, number: u64, size: u64, subsystem: &'a Subsystem) -> Result<Self> {
        let pd = queue.qp.protection_domain();
        Ok(Self {
            number,
            size,
            controller: Controller::new(subsystem, number),
            waiting: VecDeque::new(),
            free_slots: (0..DEPTH).collect(),
            commands: [Command([0; wire::COMMAND_LEN]); DEPTH],
            inbound: Region::new(pd, DEPTH * MAX_TRANSFER, Access::READ_SINK)?,
            buffers: Buffer::many(pd, DEPTH, MAX_TRANSFER)?,
            batches: (0..DEPTH).map(|_| Batch::new(&queue.qp, 2)).collect::<ucma::Result<_>>()?,
            received: 0,
            queue,
        })
    }

    fn run(&mut self) -> Result<()> {
        let mut last_heard = Instant::now();
        loop {
            let completion = self.queue.next(Duration::from_secs(1))?;
            ensure!(
                !self.controller.has_expired(last_heard.elapsed()),
                "its host has left, or fallen silent"
            );
            let Some(completion) = completion else { continue };
            last_heard = Instant::now();
            self.complete(completion)?;
            while !self.free_slots.is_empty()
                && let Some(command) = self.waiting.pop_front()
            {
                self.start(command)?;
            }
        }
    }

    fn complete(&mut self, mut completion: Completion) -> Result<()> {
        let slot = completion.token() as usize;
        if let Some(mut batch) = completion.take_batch() {
            self.buffers.extend(batch.drain().filter_map(Completion::into_buffer));
            self.batches.push(batch);
            self.free_slots.push(slot);
        } else if completion.opcode() == Opcode::Read {
            self.execute(slot)?;
        } else {
            let buffer = completion.into_buffer().context("a receive has lost its buffer")?;
            let command = buffer[..].try_into().context("the host sent less than a command")?;
            ensure!(self.waiting.len() < DEPTH, "the host sent more commands than the queue holds");
            self.waiting.push_back(Command(command));
            self.received += 1;
            self.queue.qp.post_receive(0, buffer)?;
        }
        Ok(())
    }

    fn start(&mut self, command: Command) -> Result<()> {
        let slot = self.free_slots.pop().context("no slot is free")?;
        self.commands[slot] = command;
        let data = command.data();
        if !data.is_empty() && command.get(command::DATA_TYPE) & 0xf0 != command::KEYED_DATA {
            self.respond(slot, Err(Status::InvalidDescriptor), None)
        } else if data.len() > MAX_TRANSFER as u64 {
            self.respond(slot, Err(Status::InvalidDataLength), None)
        } else if command.brings_data() {
            let sink = self.inbound.slice(slot * MAX_TRANSFER..)?;
            Ok(self.queue.qp.post(Work::read(sink, data).token(slot as u64))?)
        } else {
            self.execute(slot)
        }
    }

    fn execute(&mut self, slot: usize) -> Result<()> {
        let command = self.commands[slot];
        let mut data = self.buffers.pop().context("no buffer is free")?;
        data.set_len(command.data().len() as usize)?;
        if command.brings_data() {
            self.inbound.read_at(slot * MAX_TRANSFER, &mut data)?;
        }
        let outcome = self.controller.execute(&command, &mut data);
        if outcome.is_ok() && !command.brings_data() && !data.is_empty() {
            return self.respond(slot, outcome, Some(data));
        }
        self.buffers.push(data);
        self.respond(slot, outcome, None)
    }

    /// Posts the data and the response together. They arrive in that order.
    fn respond(&mut self, slot: usize, outcome: Outcome, data: Option<Buffer>) -> Result<()> {
        let command = &self.commands[slot];
        let status = outcome.map_or_else(|status| status as u64 | Status::DO_NOT_RETRY, |_| 0);
        let response = wire::build::<{ wire::RESPONSE_LEN }>(&[
            (response::RESULT, outcome.unwrap_or(0)),
            (response::QUEUE_HEAD, self.received % self.size),
            (response::QUEUE, self.number),
            (response::ID, command.get(command::ID)),
            (response::STATUS, status << 1),
        ]);
        let mut batch = self.batches.pop().context("no batch is free")?;
        if let Some(data) = data {
            batch.push(Work::write(data, command.data()))?;
        }
        batch.push(Work::send(&response))?;
        Ok(self.queue.qp.post_batch(slot as u64, batch)?)
    }
}
