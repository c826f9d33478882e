//! The limits of simulated devices.

/// The kind of device that a host has: its transport, its driver and its limits.
///
/// The library takes it for that driver's, and behaves as it would there. The driver's faults are not imitated.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Adapter {
    name: &'static str,
    /// A value of `enum rdma_driver_id`.
    pub(crate) driver: u32,
    pub(crate) is_iwarp: bool,
    pub(crate) queue_depth: u32,
    pub(crate) send_ranges: u32,
    pub(crate) receive_ranges: u32,
    pub(crate) read_ranges: u32,
    pub(crate) read_depth: u8,
    pub(crate) inline: u32,
    pub(crate) has_atomics: bool,
    pub(crate) has_shared_queues: bool,
}

const CXGB4: u32 = 4;
const SIW: u32 = 18;

const ROCE: Adapter = Adapter {
    name: "rxe",
    driver: 14,
    is_iwarp: false,
    queue_depth: 16_384,
    send_ranges: 32,
    receive_ranges: 32,
    read_ranges: 32,
    read_depth: 128,
    inline: 512,
    has_atomics: true,
    has_shared_queues: true,
};

const IWARP: Adapter = Adapter {
    name: "siw",
    driver: SIW,
    is_iwarp: true,
    send_ranges: 6,
    receive_ranges: 6,
    read_ranges: 1,
    inline: 80,
    has_atomics: false,
    ..ROCE
};

const E810: Adapter =
    Adapter { driver: 9, inline: 101, read_depth: 127, has_atomics: false, has_shared_queues: false, ..ROCE };
const E810_IWARP: Adapter = Adapter { name: "irdma_e810_iwarp", is_iwarp: true, read_ranges: 1, ..E810 };

impl Adapter {
    /// Soft-RoCE's limits. This is the default.
    pub const ROCE: Self = ROCE;

    /// Soft-iWARP's limits.
    pub const IWARP: Self = IWARP;

    /// Those two, and the hardware whose drivers the library knows. A limit that only firmware knows is the
    /// soft device's.
    pub const ALL: &[Self] = &[
        ROCE,
        IWARP,
        Self { name: "mlx5", driver: 1, inline: 476, ..ROCE },
        Self { name: "mlx4", driver: 2, inline: 1024, ..ROCE },
        Self { name: "bnxt_re", driver: 6, inline: 96, read_depth: 126, ..ROCE },
        Self { name: "irdma_e810_roce", ..E810 },
        E810_IWARP,
        Self {
            name: "irdma_x722",
            inline: 48,
            send_ranges: 3,
            receive_ranges: 3,
            read_depth: 63,
            ..E810_IWARP
        },
        Self { name: "cxgb4", driver: CXGB4, inline: 280, receive_ranges: 4, read_depth: 32, ..IWARP },
        Self { name: "qedr_roce", driver: 11, inline: 256, ..ROCE },
        Self { name: "qedr_iwarp", driver: 11, inline: 128, read_depth: 32, ..IWARP },
        Self {
            name: "erdma",
            driver: 19,
            inline: 96,
            queue_depth: 8192,
            receive_ranges: 1,
            has_shared_queues: false,
            ..IWARP
        },
        Self { name: "hns", driver: 12, inline: 32, ..ROCE },
        Self { name: "mana", driver: 20, has_atomics: false, has_shared_queues: false, ..ROCE },
        Self { name: "ionic", driver: 21, has_shared_queues: false, ..ROCE },
    ];

    /// The one of [`ALL`](Self::ALL) with that name, such as `mlx5`.
    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.iter().copied().find(|adapter| adapter.name.eq_ignore_ascii_case(name.trim()))
    }

    /// Its name.
    pub fn name(&self) -> &'static str {
        self.name
    }

    /// Whether it speaks iWARP, and not RoCE.
    pub fn is_iwarp(&self) -> bool {
        self.is_iwarp
    }

    pub(crate) fn swaps_depths(&self) -> bool {
        self.is_iwarp && self.driver != CXGB4
    }

    /// Whether TCP gets the very pages of an unsignalled message of that length, and no copy. This is
    /// `use_sendpage` in siw.
    pub(crate) fn splices(&self, len: u32) -> bool {
        self.driver == SIW && len >= 4096
    }

    /// siw stores a queue pair's access flags, and never looks at them.
    pub(crate) fn heeds_queue_pair_access(&self) -> bool {
        self.driver != SIW
    }
}
