//! The layouts of NVMe 1.2.1 and NVMe over Fabrics 1.0. All numbers are little-endian.

use std::ops::Range;

use ucma::verbs::RemoteRegion;

pub const COMMAND_LEN: usize = 64;
pub const RESPONSE_LEN: usize = 16;
pub const CONNECT_DATA_LEN: usize = 1024;
pub const IDENTIFY_LEN: usize = 4096;
pub const NAMESPACE: u64 = 1;
/// The unit of a controller's transfer limit.
pub const PAGE: usize = 4096;

/// The bytes of a structure that hold one value.
pub struct Field(Range<usize>);

impl Field {
    pub fn get(&self, bytes: &[u8]) -> u64 {
        bytes[self.0.clone()].iter().rev().fold(0, |value, &byte| value << 8 | u64::from(byte))
    }

    pub fn set(&self, bytes: &mut [u8], value: u64) {
        bytes[self.0.clone()].copy_from_slice(&value.to_le_bytes()[..self.0.len()]);
    }

    pub fn has_text(&self, bytes: &[u8], text: &str) -> bool {
        bytes[self.0.clone()].split(|&byte| byte == 0).next() == Some(text.as_bytes())
    }

    pub fn set_text(&self, bytes: &mut [u8], text: &str, padding: u8) {
        let field = &mut bytes[self.0.clone()];
        field.fill(padding);
        field[..text.len()].copy_from_slice(text.as_bytes());
    }
}

/// A structure of zeros but for `fields`.
pub fn build<const N: usize>(fields: &[(Field, u64)]) -> [u8; N] {
    let mut bytes = [0; N];
    fields.iter().for_each(|(field, value)| field.set(&mut bytes, *value));
    bytes
}

/// The private data of a connect request, and of its acceptance or rejection.
pub mod handshake {
    use super::Field;

    pub const LEN: usize = 32;
    pub const FORMAT: Field = Field(0..2);
    pub const QUEUE: Field = Field(2..4);
    pub const HOST_RECEIVES: Field = Field(4..6);
    pub const HOST_SENDS_LESS_ONE: Field = Field(6..8);
    pub const CONTROLLER: Field = Field(8..10);
    pub const TARGET_RECEIVES: Field = Field(2..4);
    pub const REJECTION: Field = Field(2..4);

    pub const BAD_LENGTH: u64 = 1;
    pub const BAD_FORMAT: u64 = 2;
    pub const BAD_QUEUE: u64 = 3;
    pub const BAD_SIZE: u64 = 4;
}

pub mod command {
    use super::Field;

    pub const OPCODE: Field = Field(0..1);
    pub const FLAGS: Field = Field(1..2);
    pub const ID: Field = Field(2..4);
    pub const NAMESPACE: Field = Field(4..8);
    pub const FABRICS_TYPE: Field = Field(4..5);
    pub const DATA_ADDRESS: Field = Field(24..32);
    pub const DATA_LEN: Field = Field(32..35);
    pub const DATA_KEY: Field = Field(35..39);
    pub const DATA_TYPE: Field = Field(39..40);
    /// What to identify, or which feature to set.
    pub const SELECTOR: Field = Field(40..41);
    pub const QUEUE: Field = Field(42..44);
    pub const QUEUE_SIZE_LESS_ONE: Field = Field(44..46);
    pub const KEEP_ALIVE_MS: Field = Field(48..52);
    pub const PROPERTY_IS_WIDE: Field = Field(40..41);
    pub const PROPERTY: Field = Field(44..48);
    pub const PROPERTY_VALUE: Field = Field(48..56);
    pub const FIRST_BLOCK: Field = Field(40..48);
    pub const BLOCKS_LESS_ONE: Field = Field(48..50);
    pub const IO_FLAGS: Field = Field(50..52);

    pub const USES_SGL: u64 = 0x40;
    /// The low half of the type may ask the target to invalidate the key. If that does not, the host does.
    pub const KEYED_DATA: u64 = 0x40;
    pub const FORCE_UNIT_ACCESS: u64 = 1 << 14;
}

/// The two low bits say which way the data goes.
pub mod opcode {
    pub const FLUSH: u64 = 0x00;
    pub const WRITE: u64 = 0x01;
    pub const READ: u64 = 0x02;

    pub const GET_LOG_PAGE: u64 = 0x02;
    pub const IDENTIFY: u64 = 0x06;
    pub const SET_FEATURES: u64 = 0x09;
    pub const KEEP_ALIVE: u64 = 0x18;

    pub const FABRICS: u64 = 0x7f;
    pub const SET_PROPERTY: u64 = 0x00;
    pub const CONNECT: u64 = 0x01;
    pub const GET_PROPERTY: u64 = 0x04;
}

pub mod selector {
    pub const NAMESPACE: u64 = 0;
    pub const CONTROLLER: u64 = 1;
    pub const NAMESPACE_LIST: u64 = 2;
    pub const NUMBER_OF_QUEUES: u64 = 7;
}

pub mod property {
    pub const CAPABILITIES: u64 = 0x00;
    pub const VERSION: u64 = 0x08;
    pub const CONFIGURATION: u64 = 0x14;
    pub const STATUS: u64 = 0x1c;

    /// In the configuration, and as "ready" in the status.
    pub const ENABLE: u64 = 1;
    /// The sizes of a command and of a response, as powers of two.
    pub const ENTRY_SIZES: u64 = 6 << 16 | 4 << 20;
    pub const SHUT_DOWN: u64 = 3 << 14;
    pub const SHUTDOWN_COMPLETE: u64 = 2 << 2;
}

pub mod response {
    use super::Field;

    pub const RESULT: Field = Field(0..8);
    pub const QUEUE_HEAD: Field = Field(8..10);
    pub const QUEUE: Field = Field(10..12);
    pub const ID: Field = Field(12..14);
    /// A [`Status`](super::Status), above a bit that fabrics do not use.
    pub const STATUS: Field = Field(14..16);
}

pub mod connect_data {
    use super::Field;

    pub const HOST_ID: Field = Field(0..8);
    pub const CONTROLLER: Field = Field(16..18);
    pub const SUBSYSTEM: Field = Field(256..512);
    pub const HOST: Field = Field(512..768);

    pub const NEW_CONTROLLER: u64 = 0xffff;
}

pub mod identity {
    use super::Field;

    pub const SERIAL: Field = Field(4..24);
    pub const MODEL: Field = Field(24..64);
    pub const FIRMWARE: Field = Field(64..72);
    pub const MAX_TRANSFER_LOG2_PAGES: Field = Field(77..78);
    pub const CONTROLLER: Field = Field(78..80);
    pub const VERSION: Field = Field(80..84);
    pub const KEEP_ALIVE_GRANULARITY: Field = Field(320..322);
    pub const ENTRY_SIZES: Field = Field(512..514);
    pub const MAX_COMMANDS: Field = Field(514..516);
    pub const NAMESPACES: Field = Field(516..520);
    pub const HAS_WRITE_CACHE: Field = Field(525..526);
    pub const SGL_SUPPORT: Field = Field(536..540);
    pub const SUBSYSTEM: Field = Field(768..1024);
    pub const COMMAND_LEN_IN_16S: Field = Field(1792..1796);
    pub const RESPONSE_LEN_IN_16S: Field = Field(1796..1800);
    pub const MAX_DESCRIPTORS: Field = Field(1803..1804);

    pub const FIRST_NAMESPACE: Field = Field(0..4);

    pub const BLOCKS: Field = Field(0..8);
    pub const CAPACITY: Field = Field(8..16);
    pub const FORMAT_IN_USE: Field = Field(26..27);

    pub fn log2_block_size(format: u64) -> Field {
        let at = 130 + 4 * (format % 16) as usize;
        Field(at..at + 1)
    }
}

/// Why a command failed.
#[derive(Clone, Copy)]
pub enum Status {
    InvalidOpcode = 0x01,
    InvalidField = 0x02,
    InvalidNamespace = 0x0b,
    OutOfSequence = 0x0c,
    InvalidDataLength = 0x0f,
    InvalidDescriptor = 0x11,
    OutOfRange = 0x80,
    InvalidConnect = 0x182,
    WriteFault = 0x280,
    ReadError = 0x281,
}

impl Status {
    pub const DO_NOT_RETRY: u64 = 1 << 14;
}

/// A command, as the host sent it.
#[derive(Clone, Copy)]
pub struct Command(pub [u8; COMMAND_LEN]);

impl Command {
    pub fn get(&self, field: Field) -> u64 {
        field.get(&self.0)
    }

    /// The host's memory.
    pub fn data(&self) -> RemoteRegion {
        let key = self.get(command::DATA_KEY) as u32;
        RemoteRegion::new(self.get(command::DATA_ADDRESS), self.get(command::DATA_LEN), key)
    }

    /// The subtype of a fabrics command.
    pub fn fabrics_type(&self) -> Option<u64> {
        (self.get(command::OPCODE) == opcode::FABRICS).then(|| self.get(command::FABRICS_TYPE))
    }

    /// Whether its data goes from the host to the target.
    pub fn brings_data(&self) -> bool {
        self.fabrics_type().unwrap_or(self.get(command::OPCODE)) & 1 == 1 && !self.data().is_empty()
    }
}
