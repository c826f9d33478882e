//! What the target's commands do. Nothing here knows of RDMA.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use crate::queue::{DEPTH, TIMEOUT};
use crate::wire::{self, Command, Status, command, connect_data, identity, opcode, property, selector};
use crate::{MAX_TRANSFER, SUBSYSTEM};

pub const IO_QUEUES: u64 = 8;
const BLOCK: u64 = 512;
const VERSION: u64 = 0x01_02_01;

/// The result for the response, or why there is none.
pub type Outcome = Result<u64, Status>;

/// One file, and the hosts that use it.
#[derive(Debug)]
pub struct Subsystem {
    file: File,
    blocks: u64,
    /// A host has one controller, which lasts as long as its admin queue.
    controllers: Mutex<HashMap<u64, Weak<()>>>,
}

impl Subsystem {
    pub fn new(file: File) -> io::Result<Self> {
        match file.metadata()?.len() / BLOCK {
            0 => Err(io::Error::other("the file has no whole block; give it a size with `truncate -s 1G`")),
            blocks => Ok(Self { file, blocks, controllers: Mutex::default() }),
        }
    }
}

/// One queue's view of its controller.
pub struct Controller<'a> {
    subsystem: &'a Subsystem,
    queue: u64,
    role: Role,
}

enum Role {
    Unconnected,
    Admin { id: u64, configuration: u64, keep_alive: Option<Duration>, _life: Arc<()> },
    Io { admin: Weak<()> },
}

impl<'a> Controller<'a> {
    pub fn new(subsystem: &'a Subsystem, queue: u64) -> Self {
        Self { subsystem, queue, role: Role::Unconnected }
    }

    /// Whether the queue is to be closed, when its host has been silent for so long.
    pub fn has_expired(&self, silence: Duration) -> bool {
        match &self.role {
            Role::Unconnected => silence > TIMEOUT,
            // Linux allows as much again, since its host spreads the keep-alives over the period.
            Role::Admin { keep_alive, .. } => keep_alive.is_some_and(|period| silence > 2 * period),
            Role::Io { admin } => admin.strong_count() == 0,
        }
    }

    /// Runs `command`. `data` has what the host sent, or is to be filled for it.
    pub fn execute(&mut self, command: &Command, data: &mut [u8]) -> Outcome {
        match (&self.role, command.fabrics_type()) {
            (Role::Unconnected, Some(opcode::CONNECT)) => self.connect(command, data),
            (Role::Unconnected, _) | (_, Some(opcode::CONNECT)) => Err(Status::OutOfSequence),
            (_, Some(_)) => self.access_property(command),
            (&Role::Admin { id, .. }, None) => self.administer(id, command, data),
            (Role::Io { .. }, None) => self.transfer(command, data),
        }
    }

    fn connect(&mut self, command: &Command, data: &[u8]) -> Outcome {
        if data.len() != wire::CONNECT_DATA_LEN {
            return Err(Status::InvalidDataLength);
        }
        if !connect_data::SUBSYSTEM.has_text(data, SUBSYSTEM) || command.get(command::QUEUE) != self.queue {
            return Err(Status::InvalidConnect);
        }
        let mut controllers = self.subsystem.controllers.lock().expect("nothing panics under the lock");
        controllers.retain(|_, admin| admin.strong_count() > 0);
        if self.queue != 0 {
            let id = connect_data::CONTROLLER.get(data);
            self.role = Role::Io { admin: controllers.get(&id).ok_or(Status::InvalidConnect)?.clone() };
            return Ok(id);
        }
        let id = (1..0xffef).find(|id| !controllers.contains_key(id)).ok_or(Status::InvalidConnect)?;
        let life = Arc::new(());
        controllers.insert(id, Arc::downgrade(&life));
        let period = Duration::from_millis(command.get(command::KEEP_ALIVE_MS));
        let keep_alive = (!period.is_zero()).then_some(period);
        self.role = Role::Admin { id, configuration: 0, keep_alive, _life: life };
        Ok(id)
    }

    fn access_property(&mut self, command: &Command) -> Outcome {
        const READY_WITHIN_15_SECONDS: u64 = 30 << 24;
        const NVM_COMMAND_SET: u64 = 1 << 37;
        let Role::Admin { configuration, .. } = &mut self.role else { return Err(Status::InvalidOpcode) };
        match (command.get(command::FABRICS_TYPE), command.get(command::PROPERTY)) {
            (opcode::GET_PROPERTY, property::CAPABILITIES) => {
                Ok(NVM_COMMAND_SET | READY_WITHIN_15_SECONDS | (DEPTH as u64 - 1))
            }
            (opcode::GET_PROPERTY, property::VERSION) => Ok(VERSION),
            (opcode::GET_PROPERTY, property::CONFIGURATION) => Ok(*configuration),
            (opcode::GET_PROPERTY, property::STATUS) if *configuration & property::SHUT_DOWN != 0 => self
                .subsystem
                .flush()
                .map(|_| property::SHUTDOWN_COMPLETE | *configuration & property::ENABLE),
            (opcode::GET_PROPERTY, property::STATUS) => Ok(*configuration & property::ENABLE),
            (opcode::SET_PROPERTY, property::CONFIGURATION) => {
                *configuration = command.get(command::PROPERTY_VALUE);
                Ok(0)
            }
            _ => Err(Status::InvalidField),
        }
    }

    fn administer(&self, id: u64, command: &Command, data: &mut [u8]) -> Outcome {
        data.fill(0);
        match (command.get(command::OPCODE), command.get(command::SELECTOR)) {
            (opcode::KEEP_ALIVE | opcode::GET_LOG_PAGE, _) => {}
            (opcode::SET_FEATURES, selector::NUMBER_OF_QUEUES) => {
                return Ok((IO_QUEUES - 1) << 16 | (IO_QUEUES - 1));
            }
            (opcode::IDENTIFY, _) if data.len() != wire::IDENTIFY_LEN => {
                return Err(Status::InvalidDataLength);
            }
            (opcode::IDENTIFY, selector::CONTROLLER) => identify_controller(id, data),
            (opcode::IDENTIFY, selector::NAMESPACE_LIST) => {
                let is_listed = command.get(command::NAMESPACE) < wire::NAMESPACE;
                identity::FIRST_NAMESPACE.set(data, if is_listed { wire::NAMESPACE } else { 0 });
            }
            (opcode::IDENTIFY, selector::NAMESPACE) => {
                check_namespace(command)?;
                identity::BLOCKS.set(data, self.subsystem.blocks);
                identity::CAPACITY.set(data, self.subsystem.blocks);
                identity::log2_block_size(0).set(data, BLOCK.ilog2().into());
            }
            (opcode::IDENTIFY | opcode::SET_FEATURES, _) => return Err(Status::InvalidField),
            _ => return Err(Status::InvalidOpcode),
        }
        Ok(0)
    }

    fn transfer(&self, command: &Command, data: &mut [u8]) -> Outcome {
        check_namespace(command)?;
        let file = &self.subsystem.file;
        match command.get(command::OPCODE) {
            opcode::FLUSH => self.subsystem.flush(),
            opcode::READ => {
                let offset = self.subsystem.locate(command, data.len())?;
                file.read_exact_at(data, offset).map(|()| 0).map_err(|_| Status::ReadError)
            }
            opcode::WRITE => {
                let offset = self.subsystem.locate(command, data.len())?;
                file.write_all_at(data, offset).map_err(|_| Status::WriteFault)?;
                let is_forced = command.get(command::IO_FLAGS) & command::FORCE_UNIT_ACCESS != 0;
                if is_forced { self.subsystem.flush() } else { Ok(0) }
            }
            _ => Err(Status::InvalidOpcode),
        }
    }
}

impl Subsystem {
    /// Where in the file the command's blocks start, if they are `len` bytes and within it.
    fn locate(&self, command: &Command, len: usize) -> Result<u64, Status> {
        let (first, count) = (command.get(command::FIRST_BLOCK), command.get(command::BLOCKS_LESS_ONE) + 1);
        if count * BLOCK != len as u64 {
            return Err(Status::InvalidDataLength);
        }
        if first.saturating_add(count) > self.blocks {
            return Err(Status::OutOfRange);
        }
        Ok(first * BLOCK)
    }

    fn flush(&self) -> Outcome {
        self.file.sync_data().map(|()| 0).map_err(|_| Status::WriteFault)
    }
}

fn check_namespace(command: &Command) -> Result<(), Status> {
    if command.get(command::NAMESPACE) == wire::NAMESPACE { Ok(()) } else { Err(Status::InvalidNamespace) }
}

fn identify_controller(id: u64, data: &mut [u8]) {
    const SGLS_WITH_KEYS: u64 = 0b101;
    data.copy_from_slice(&wire::build::<{ wire::IDENTIFY_LEN }>(&[
        (identity::MAX_TRANSFER_LOG2_PAGES, (MAX_TRANSFER / wire::PAGE).ilog2().into()),
        (identity::CONTROLLER, id),
        (identity::VERSION, VERSION),
        (identity::KEEP_ALIVE_GRANULARITY, 10),
        (identity::ENTRY_SIZES, 0x44_66),
        (identity::MAX_COMMANDS, DEPTH as u64),
        (identity::NAMESPACES, 1),
        (identity::HAS_WRITE_CACHE, 1),
        (identity::SGL_SUPPORT, SGLS_WITH_KEYS),
        (identity::COMMAND_LEN_IN_16S, wire::COMMAND_LEN as u64 / 16),
        (identity::RESPONSE_LEN_IN_16S, wire::RESPONSE_LEN as u64 / 16),
        (identity::MAX_DESCRIPTORS, 1),
    ]));
    identity::SERIAL.set_text(data, "1", b' ');
    identity::MODEL.set_text(data, "ucma example", b' ');
    identity::FIRMWARE.set_text(data, "1", b' ');
    identity::SUBSYSTEM.set_text(data, SUBSYSTEM, 0);
}
