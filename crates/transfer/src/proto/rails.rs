//! A session's rails, and the choice among them.

use std::cmp::Reverse;
use std::ops::{Index, IndexMut};
use std::time::Instant;

use ucma::{Error, ErrorKind};

use super::plan::Pair;
use super::rail::{Link, Rail, RailState, RailStats, Setback};

/// Every pair of eight ports at each end.
const MAX_RAILS: usize = 64;

/// A rail keeps its index for as long as the session lasts.
#[derive(Debug, Default)]
pub struct Rails(Vec<Rail>);

impl Rails {
    /// The index of the rail between these addresses, which is added if it is new and there is room.
    pub fn find_or_add(&mut self, pair: Pair, is_guess: bool, now: Instant) -> Option<usize> {
        self.0.iter().position(|rail| rail.pair() == pair).or_else(|| {
            (self.0.len() < MAX_RAILS).then(|| self.0.push(Rail::new(pair, is_guess, now)))?;
            Some(self.0.len() - 1)
        })
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn links(&self) -> impl Iterator<Item = (usize, &Link)> {
        self.0.iter().enumerate().filter_map(|(index, rail)| Some((index, rail.link.as_ref()?)))
    }

    pub fn links_mut(&mut self) -> impl Iterator<Item = &mut Link> {
        self.0.iter_mut().filter_map(|rail| rail.link.as_mut())
    }

    pub fn is_any_up(&self) -> bool {
        self.links().any(|(_, link)| link.is_up && link.carries_blocks())
    }

    /// Whether the peer is gone. One refusal proves little: it may come from a port whose device was removed, or for a
    /// guess from some other host.
    pub fn all_refuse(&self) -> bool {
        let mut known = self.0.iter().filter(|rail| rail.is_wanted && !rail.is_guess);
        known.all(|rail| rail.setback == Some(Setback::Refusal))
    }

    /// Of the `eligible` links, the one that is least likely to have failed unnoticed.
    pub fn freshest(&self, eligible: impl Fn(usize, &Link) -> bool) -> Option<usize> {
        let links = self.links().filter(|&(index, link)| eligible(index, link));
        links.max_by_key(|(_, link)| link.heard_at).map(|(index, _)| index)
    }

    /// Of the `eligible` links that have room for a slice, the one that is likely to finish it first.
    pub fn idlest(&self, eligible: impl Fn(&Link) -> bool) -> Option<usize> {
        let links = self.links().filter(|(_, link)| link.can_read() && eligible(link));
        links.min_by_key(|(_, link)| (link.load(), Reverse(link.heard_at))).map(|(index, _)| index)
    }

    pub fn stats(&self) -> Vec<RailStats> {
        self.0.iter().filter(|rail| rail.is_wanted).map(|rail| rail.stats.clone()).collect()
    }

    /// Names each rail and its cause.
    pub fn none_left(&self) -> Error {
        let describe = |RailStats { local, peer, state, last_error, .. }| match last_error {
            Some(cause) if state == RailState::Down => format!("{local} to {peer}: {cause}"),
            _ => format!("{local} to {peer}: it has not connected"),
        };
        let causes: Vec<_> = self.stats().into_iter().map(describe).collect();
        let (kind, cause) = match causes.is_empty() {
            true => {
                (ErrorKind::Unreachable, "the addresses that the two ends may use make no rail".to_owned())
            }
            false => (ErrorKind::ConnectionReset, format!("no rail is left ({})", causes.join("; "))),
        };
        Error::new(kind, "reach the peer", cause)
    }
}

impl Index<usize> for Rails {
    type Output = Rail;

    fn index(&self, index: usize) -> &Rail {
        &self.0[index]
    }
}

impl IndexMut<usize> for Rails {
    fn index_mut(&mut self, index: usize) -> &mut Rail {
        &mut self.0[index]
    }
}
