//! Buffers that one end maps so that the other can write to them directly.

use std::collections::VecDeque;

use super::io::{Io, Region, Remote};
use super::plan::Plan;
use super::violation;
use super::wire::{Mapping, TARGETS, mapping_offset};
use crate::Result;

/// An entry of the peer's mapping table that one of our buffers holds.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct MapSlot(usize);

/// Our buffers in the peer's table.
#[derive(Debug, Default)]
pub(super) struct Exports {
    taken: Vec<bool>,
    unannounced: VecDeque<(usize, Mapping)>,
}

impl Exports {
    /// Uses the lowest free entry: rdma-core takes the first match, which must not be a stale one.
    pub fn add(&mut self, mapping: Mapping, capacity: usize) -> Option<MapSlot> {
        self.taken.resize(capacity, false);
        let index = self.taken.iter().position(|taken| !taken)?;
        self.taken[index] = true;
        self.unannounced.push_back((index, mapping));
        Some(MapSlot(index))
    }

    pub fn remove(&mut self, MapSlot(index): MapSlot) {
        if let Some(taken) = self.taken.get_mut(index) {
            *taken = false;
        }
        self.unannounced.retain(|&(waiting, _)| waiting != index);
    }

    #[inline]
    pub fn all_announced(&self) -> bool {
        self.unannounced.is_empty()
    }

    pub fn next_announcement(&mut self) -> Option<(usize, Mapping)> {
        self.unannounced.pop_front()
    }
}

/// Checked copies of the entries that the peer has announced in our table, oldest first.
#[derive(Debug)]
pub(super) struct Imports(Vec<(u32, Mapping)>);

impl Imports {
    pub fn new(plan: &Plan) -> Self {
        Self(Vec::with_capacity(plan.settings.mappings as usize))
    }

    pub fn update(&mut self, io: &impl Io, plan: &Plan, index: u32) -> Result<()> {
        let entries = plan.settings.mappings;
        if index >= entries {
            return Err(violation(format_args!("announced mapping {index} in a table of {entries}")));
        }
        let mut entry = [0; Mapping::SIZE];
        io.load(Region::Targets, mapping_offset(TARGETS, index as usize), &mut entry);
        let mapping = Mapping::decode(entry, plan.order)?;
        self.0.retain(|&(known, _)| known != index);
        self.0.push((index, mapping));
        Ok(())
    }

    /// Where `offset` lies, and how many bytes follow it. Unmapping is silent, so the newest entry wins.
    pub fn find(&self, offset: u64) -> Option<(Remote, usize)> {
        self.0.iter().rev().find_map(|(_, Mapping { offset: first, buffer })| {
            let within = u32::try_from(offset.checked_sub(*first)?).ok()?;
            (within < buffer.len).then(|| (buffer.start.add(within as usize), (buffer.len - within) as usize))
        })
    }
}
