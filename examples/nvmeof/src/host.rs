//! The host: an admin queue, and one queue for reads and writes.

use std::hash::{BuildHasher, RandomState};
use std::time::{Duration, Instant};
use std::{fmt, thread};

use anyhow::{Context, Result, ensure};
use ucma::Address;
use ucma::verbs::{Access, Opcode, Region, Work};

use crate::queue::{DEPTH, Queue, TIMEOUT};
use crate::wire::{
    self, Field, command, connect_data, handshake, identity, opcode, property, response, selector,
};
use crate::{MAX_TRANSFER, SUBSYSTEM};

const HOST: &str = "nqn.2014-08.org.example:ucma-host";

/// A connection to a target's first namespace. Commands in flight may run in any order.
pub struct Host {
    io: Client,
    /// The controller lasts as long as this does.
    _admin: Client,
    block_size: u64,
    size: u64,
    max_transfer: usize,
}

/// A command that the target has carried out.
#[derive(Debug)]
pub struct Finished {
    /// Where it started in the namespace, in bytes.
    pub offset: u64,
    /// What a read has read. Empty for any other command.
    pub data: Vec<u8>,
    result: u64,
}

impl Host {
    /// Connects to [`SUBSYSTEM`] at `target`, and enables a controller there.
    pub fn connect(target: Address) -> Result<Self> {
        let host_id = RandomState::new().hash_one(HOST);
        let (mut admin, controller) = Client::connect(target, 0, host_id, connect_data::NEW_CONTROLLER)?;
        let capabilities = admin.property(opcode::GET_PROPERTY, property::CAPABILITIES, 0)?;
        ensure!(
            capabilities & 0xffff >= DEPTH as u64 - 1,
            "the target's queues hold fewer than {DEPTH} commands"
        );
        admin.property(
            opcode::SET_PROPERTY,
            property::CONFIGURATION,
            property::ENABLE | property::ENTRY_SIZES,
        )?;
        let start = Instant::now();
        while admin.property(opcode::GET_PROPERTY, property::STATUS, 0)? & property::ENABLE == 0 {
            ensure!(start.elapsed() < TIMEOUT, "the controller does not become ready");
            thread::sleep(Duration::from_millis(10));
        }

        let max_transfer =
            match identity::MAX_TRANSFER_LOG2_PAGES.get(&admin.identify(selector::CONTROLLER, 0)?) {
                0 => MAX_TRANSFER,
                log2 => MAX_TRANSFER.min(wire::PAGE << log2.min(16)),
            };
        let namespace = admin.identify(selector::NAMESPACE, wire::NAMESPACE)?;
        let log2_block_size =
            identity::log2_block_size(identity::FORMAT_IN_USE.get(&namespace)).get(&namespace);
        ensure!((9..=12).contains(&log2_block_size), "namespace 1 is missing, or has blocks of over 4 KiB");
        let block_size = 1 << log2_block_size;
        let size = identity::BLOCKS.get(&namespace).saturating_mul(block_size);

        // A count of 0 means one queue.
        let one_queue =
            [(command::OPCODE, opcode::SET_FEATURES), (command::SELECTOR, selector::NUMBER_OF_QUEUES)];
        admin.call(&one_queue, Data::None)?;
        let (io, _) = Client::connect(target, 1, host_id, controller)?;
        Ok(Self { io, _admin: admin, block_size, size, max_transfer })
    }

    /// The bytes in the namespace.
    pub fn size(&self) -> u64 {
        self.size
    }

    /// Every offset and length is a multiple of this.
    pub fn block_size(&self) -> usize {
        self.block_size as usize
    }

    /// The most bytes that one command moves.
    pub fn max_transfer(&self) -> usize {
        self.max_transfer
    }

    /// Whether a command has to [finish](Self::finish) before another can start.
    pub fn is_full(&self) -> bool {
        self.io.free_slots.is_empty()
    }

    /// Starts to write `data` at `offset`.
    pub fn start_write(&mut self, offset: u64, data: &[u8]) -> Result<()> {
        self.start(opcode::WRITE, offset, data.len(), Data::Out(data))
    }

    /// Starts to read `len` bytes at `offset`.
    pub fn start_read(&mut self, offset: u64, len: usize) -> Result<()> {
        self.start(opcode::READ, offset, len, Data::In(len))
    }

    /// Waits for any command, or gives `None` if there is none in flight.
    pub fn finish(&mut self) -> Result<Option<Finished>> {
        self.io.finish()
    }

    /// Waits for all commands, and then until their writes are on stable storage.
    pub fn flush(&mut self) -> Result<()> {
        while self.finish()?.is_some() {}
        let flush = [(command::OPCODE, opcode::FLUSH), (command::NAMESPACE, wire::NAMESPACE)];
        self.io.call(&flush, Data::None).map(drop)
    }

    fn start(&mut self, opcode: u64, offset: u64, len: usize, data: Data<'_>) -> Result<()> {
        let (block, most) = (self.block_size, self.max_transfer);
        ensure!((1..=most).contains(&len), "a command moves 1 to {most} bytes, not {len}");
        let is_aligned = offset.is_multiple_of(block) && (len as u64).is_multiple_of(block);
        ensure!(is_aligned, "{len} bytes at {offset} are not whole blocks of {block}");
        let fields = [
            (command::OPCODE, opcode),
            (command::NAMESPACE, wire::NAMESPACE),
            (command::FIRST_BLOCK, offset / block),
            (command::BLOCKS_LESS_ONE, len as u64 / block - 1),
        ];
        self.io.start(&fields, data, offset)
    }
}

impl fmt::Debug for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Host").field("size", &self.size).finish_non_exhaustive()
    }
}

#[derive(Clone, Copy)]
enum Data<'a> {
    None,
    Out(&'a [u8]),
    In(usize),
}

/// One queue. A command's id is its slot, which has a place in each region.
struct Client {
    queue: Queue,
    commands: Region,
    /// The target reads and writes it.
    data: Region,
    free_slots: Vec<usize>,
    in_flight: [Option<InFlight>; DEPTH],
}

/// A command keeps its slot until it has its response and its send has completed, in whichever order.
#[derive(Clone, Copy)]
struct InFlight {
    offset: u64,
    read_len: usize,
    is_sent: bool,
    response: Option<[u8; wire::RESPONSE_LEN]>,
}

impl Client {
    /// Connects queue `number` to `controller`, and gives the controller's id too.
    fn connect(target: Address, number: u64, host_id: u64, controller: u64) -> Result<(Self, u64)> {
        let request = wire::build::<{ handshake::LEN }>(&[
            (handshake::QUEUE, number),
            (handshake::HOST_RECEIVES, DEPTH as u64),
            (handshake::HOST_SENDS_LESS_ONE, DEPTH as u64 - 1),
            (handshake::CONTROLLER, if number == 0 { 0 } else { controller }),
        ]);
        let queue = Queue::connect(target, &request, wire::RESPONSE_LEN)?;
        let pd = queue.qp.protection_domain();
        let mut client = Self {
            commands: Region::new(pd, DEPTH * wire::COMMAND_LEN, Access::NONE)?,
            data: Region::new(pd, DEPTH * MAX_TRANSFER, Access::REMOTE_READ | Access::REMOTE_WRITE)?,
            free_slots: (1..DEPTH).collect(),
            in_flight: [None; DEPTH],
            queue,
        };

        let ids = [(connect_data::HOST_ID, host_id), (connect_data::CONTROLLER, controller)];
        let mut names = wire::build::<{ wire::CONNECT_DATA_LEN }>(&ids);
        connect_data::SUBSYSTEM.set_text(&mut names, SUBSYSTEM, 0);
        connect_data::HOST.set_text(&mut names, HOST, 0);
        let connect = [
            (command::OPCODE, opcode::FABRICS),
            (command::FABRICS_TYPE, opcode::CONNECT),
            (command::QUEUE, number),
            (command::QUEUE_SIZE_LESS_ONE, DEPTH as u64 - 1),
        ];
        let connected =
            client.call(&connect, Data::Out(&names)).with_context(|| format!("cannot join {SUBSYSTEM}"))?;
        Ok((client, connected.result & 0xffff))
    }

    fn property(&mut self, access: u64, property: u64, value: u64) -> Result<u64> {
        let fields = [
            (command::OPCODE, opcode::FABRICS),
            (command::FABRICS_TYPE, access),
            (command::PROPERTY_IS_WIDE, (property == property::CAPABILITIES).into()),
            (command::PROPERTY, property),
            (command::PROPERTY_VALUE, value),
        ];
        Ok(self.call(&fields, Data::None)?.result)
    }

    fn identify(&mut self, what: u64, namespace: u64) -> Result<Vec<u8>> {
        let fields =
            [(command::OPCODE, opcode::IDENTIFY), (command::NAMESPACE, namespace), (command::SELECTOR, what)];
        Ok(self.call(&fields, Data::In(wire::IDENTIFY_LEN))?.data)
    }

    /// Runs a command on a queue that has no other.
    fn call(&mut self, fields: &[(Field, u64)], data: Data<'_>) -> Result<Finished> {
        self.start(fields, data, 0)?;
        self.finish()?.context("the command has vanished")
    }

    fn start(&mut self, fields: &[(Field, u64)], data: Data<'_>, offset: u64) -> Result<()> {
        let slot = self.free_slots.pop().context("the queue is full")?;
        let (len, read_len) = match data {
            Data::None => (0, 0),
            Data::In(len) => (len, len),
            Data::Out(bytes) => self.data.write_at(slot * MAX_TRANSFER, bytes).map(|()| (bytes.len(), 0))?,
        };
        let memory = self.data.remote().slice(slot * MAX_TRANSFER..)?;
        let mut bytes = wire::build::<{ wire::COMMAND_LEN }>(fields);
        command::FLAGS.set(&mut bytes, command::USES_SGL);
        command::ID.set(&mut bytes, slot as u64);
        command::DATA_TYPE.set(&mut bytes, command::KEYED_DATA);
        command::DATA_ADDRESS.set(&mut bytes, memory.address());
        command::DATA_LEN.set(&mut bytes, len as u64);
        command::DATA_KEY.set(&mut bytes, memory.key().into());

        let place = slot * wire::COMMAND_LEN;
        self.commands.write_at(place, &bytes)?;
        self.queue
            .qp
            .post(Work::send(self.commands.slice(place..place + bytes.len())?).token(slot as u64))?;
        self.in_flight[slot] = Some(InFlight { offset, read_len, is_sent: false, response: None });
        Ok(())
    }

    fn finish(&mut self) -> Result<Option<Finished>> {
        if self.in_flight.iter().all(Option::is_none) {
            return Ok(None);
        }
        let (slot, offset, read_len, response) = loop {
            let slot = self.take_completion()?;
            if let Some(InFlight { offset, read_len, is_sent: true, response: Some(response) }) =
                self.in_flight[slot]
            {
                break (slot, offset, read_len, response);
            }
        };
        self.in_flight[slot] = None;
        self.free_slots.push(slot);
        let status = response::STATUS.get(&response) >> 1 & 0x7ff;
        ensure!(status == 0, "the target failed the command, with NVMe status {status:#x}");
        let mut data = vec![0; read_len];
        self.data.read_at(slot * MAX_TRANSFER, &mut data)?;
        Ok(Some(Finished { offset, data, result: response::RESULT.get(&response) }))
    }

    /// Waits for a send to complete or a response to arrive, and gives the slot of its command.
    fn take_completion(&mut self) -> Result<usize> {
        let completion = self.queue.next(TIMEOUT)?.context("the target does not answer")?;
        if completion.opcode() == Opcode::Send {
            let slot = completion.token() as usize;
            self.in_flight[slot].as_mut().context("a send has lost its command")?.is_sent = true;
            return Ok(slot);
        }
        let buffer = completion.into_buffer().context("a receive has lost its buffer")?;
        let response: [u8; wire::RESPONSE_LEN] = buffer[..].try_into().context("the response is short")?;
        self.queue.qp.post_receive(0, buffer)?;

        let slot = response::ID.get(&response) as usize;
        let command = self
            .in_flight
            .get_mut(slot)
            .and_then(Option::as_mut)
            .filter(|command| command.response.is_none());
        command.context("the target answered a command that is not in flight")?.response = Some(response);
        Ok(slot)
    }
}
