//! The limits of simulated devices.

use crate::table::{Row, Rows};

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
    pub(crate) swaps_depths: bool,
    /// Whether it never looks at a queue pair's access flags.
    pub(crate) ignores_rights: bool,
    lends_pages: bool,
}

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
    swaps_depths: false,
    ignores_rights: false,
    lends_pages: false,
};

const IWARP: Adapter = Adapter {
    name: "siw",
    driver: 18,
    is_iwarp: true,
    send_ranges: 6,
    receive_ranges: 6,
    read_ranges: 1,
    inline: 80,
    has_atomics: false,
    swaps_depths: true,
    ignores_rights: true,
    lends_pages: true,
    ..ROCE
};

const TABLE: Rows = Rows(include_str!("adapters.txt"));

const ALL: [Adapter; TABLE.count()] = {
    let (mut all, mut rows, mut at) = ([ROCE; TABLE.count()], TABLE, 0);
    while let Some(row) = rows.next() {
        all[at] = Adapter::of(row);
        at += 1;
    }
    all
};

impl Adapter {
    /// Soft-RoCE's limits. This is the default.
    pub const ROCE: Self = ROCE;

    /// Soft-iWARP's limits.
    pub const IWARP: Self = IWARP;

    /// Those two, and the hardware whose drivers the library knows. A limit that only firmware knows is the
    /// soft device's.
    pub const ALL: &[Self] = &ALL;

    const fn of(mut row: Row) -> Self {
        let (name, _provider, driver) = (row.word(), row.word(), row.number_or(0));
        let soft = if row.has("iwarp") { IWARP } else { ROCE };
        let _transport = row.word();
        Self {
            name,
            driver,
            is_iwarp: soft.is_iwarp,
            queue_depth: row.number_or(soft.queue_depth),
            send_ranges: row.number_or(soft.send_ranges),
            receive_ranges: row.number_or(soft.receive_ranges),
            read_ranges: row.number_or(soft.read_ranges),
            read_depth: row.number_or(soft.read_depth as u32) as u8,
            inline: row.number_or(soft.inline),
            has_atomics: soft.has_atomics && !row.has("lacks_atomics"),
            has_shared_queues: !row.has("lacks_shared_queues"),
            swaps_depths: soft.swaps_depths && !row.has("swaps_reply_depths"),
            ignores_rights: row.has("ignores_rights"),
            lends_pages: row.has("lends_pages"),
        }
    }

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

    /// Whether TCP gets the very pages of an unsignalled message of that length, and no copy.
    pub(crate) fn splices(&self, len: u32) -> bool {
        self.lends_pages && len >= 4096
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_table_is_read_by_its_columns() {
        assert_eq!(Adapter::ALL[..2], [ROCE, IWARP]);
        let x722 = Adapter { send_ranges: 3, receive_ranges: 3, read_depth: 63, inline: 48, ..IWARP };
        let x722 = Adapter { name: "irdma_x722", driver: 9, has_shared_queues: false, ..x722 };
        let x722 = Adapter { ignores_rights: false, lends_pages: false, ..x722 };
        assert_eq!(Adapter::named("irdma_x722"), Some(x722));
        assert!(!Adapter::named("cxgb4").unwrap().swaps_depths);
    }
}
