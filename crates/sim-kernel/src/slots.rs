//! Handles, issued as the kernel issues them.

use std::ops::{Index, IndexMut};

/// A table that gives out the lowest free handle, so that a freed one returns at once.
#[derive(Debug)]
pub struct Slots<T>(Vec<Option<T>>);

impl<T> Slots<T> {
    pub fn insert(&mut self, value: T) -> u32 {
        let free = self.0.iter().position(Option::is_none).unwrap_or(self.0.len());
        if free == self.0.len() {
            self.0.push(None);
        }
        self.0[free] = Some(value);
        free as u32
    }

    pub fn remove(&mut self, handle: u32) {
        self.0[handle as usize] = None;
    }

    pub fn get(&self, handle: u32) -> Option<&T> {
        self.0.get(handle as usize)?.as_ref()
    }

    pub fn values(&self) -> impl Iterator<Item = &T> {
        self.0.iter().flatten()
    }

    /// The lowest handle whose value is wanted.
    pub fn find(&self, is_wanted: impl Fn(&T) -> bool) -> Option<u32> {
        self.0.iter().position(|slot| slot.as_ref().is_some_and(&is_wanted)).map(|at| at as u32)
    }

    /// All such handles.
    pub fn select(&self, is_wanted: impl Fn(&T) -> bool) -> Vec<u32> {
        (0..self.0.len() as u32).filter(|&handle| self.get(handle).is_some_and(&is_wanted)).collect()
    }
}

impl<T> Default for Slots<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T> Index<u32> for Slots<T> {
    type Output = T;

    fn index(&self, handle: u32) -> &T {
        self.get(handle).expect("the model keeps no stale handle")
    }
}

impl<T> IndexMut<u32> for Slots<T> {
    fn index_mut(&mut self, handle: u32) -> &mut T {
        self.0[handle as usize].as_mut().expect("the model keeps no stale handle")
    }
}
