//! When to probe the peer, and what the answers prove.
//!
//! A probe is an RDMA operation that the peer's device answers alone. So a peer whose program is busy or stopped
//! counts as alive, as with TCP's keep-alive. At most one is in flight.

use std::time::{Duration, Instant};

use crate::deadline::later;

/// The least time that an answer gets: several of TCP's retransmissions.
const LEAST_PATIENCE: Duration = Duration::from_secs(3);

/// A probe waits behind our own work, which is allowed to move this slowly.
const SLOWEST_BYTES_PER_SECOND: u64 = 1 << 20;

/// The delays of the probes that follow a client's first words. A Soft-iWARP server replies before it takes over
/// its socket, and overlooks data that arrives in between until more comes.
const FOLLOW_UPS: &[Duration] =
    &[Duration::from_millis(100), Duration::from_millis(400), Duration::from_secs(2)];

/// What the completion of a probe shows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Proof {
    /// That the peer has all that was sent before. The device itself gives up on a silent peer within seconds.
    Acknowledged,
    /// The same, but the device or TCP keeps trying for many minutes. So the deadline is ours.
    Answered,
    /// Only that the local TCP connection took it.
    Queued,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Wait,
    /// Post a probe that finds out whether the peer is there.
    Probe,
    /// Post any probe.
    FollowUp,
    Dead,
}

#[derive(Clone, Copy, Debug)]
struct Probe {
    proof: Proof,
    /// How much had been sent before it.
    covers: u64,
    /// When it was first found unanswered, since the peer was last heard.
    overdue_since: Option<Instant>,
}

#[derive(Debug, Default)]
pub struct Liveness {
    /// The interval, and the end of the present one.
    keep_alive: Option<(Duration, Instant)>,
    /// When the next one is due, and the delays of those after it.
    follow_up: Option<(Instant, &'static [Duration])>,
    probe: Option<Probe>,
    /// Whether the peer was heard in this interval.
    is_heard: bool,
}

impl Liveness {
    pub fn set_keep_alive(&mut self, interval: Option<Duration>, now: Instant) {
        self.keep_alive = interval.map(|interval| (interval, later(now, interval)));
    }

    pub fn follow_up(&mut self, now: Instant) {
        self.follow_up = Some((later(now, FOLLOW_UPS[0]), &FOLLOW_UPS[1..]));
    }

    /// Something has come from the peer.
    #[inline]
    pub fn hear(&mut self) {
        self.is_heard = true;
        self.follow_up = None;
    }

    pub fn is_probing(&self) -> bool {
        self.probe.is_some()
    }

    /// A probe was posted, behind all that was `sent` up to there.
    pub fn probe(&mut self, proof: Proof, sent: u64) {
        self.probe = Some(Probe { proof, covers: sent, overdue_since: None });
    }

    /// The probe has completed. Gives how much it has shown to have arrived.
    pub fn complete(&mut self, is_success: bool) -> Option<u64> {
        let probe = self.probe.take().filter(|probe| is_success && probe.proof != Proof::Queued)?;
        self.follow_up = None;
        Some(probe.covers)
    }

    pub fn timeout(&self) -> Option<Instant> {
        self.follow_up.map(|(due, _)| due).into_iter().chain(self.keep_alive.map(|(_, due)| due)).min()
    }

    /// `in_flight` counts the bytes of unfinished work.
    pub fn poll(&mut self, now: Instant, has_spoken: bool, in_flight: u64) -> Verdict {
        if let Some((_, delays)) = self.follow_up.take_if(|(due, _)| *due <= now)
            && has_spoken
        {
            self.follow_up = delays.split_first().map(|(&delay, rest)| (later(now, delay), rest));
            if !self.is_probing() {
                return Verdict::FollowUp;
            }
        }
        let Some((interval, _)) = self.keep_alive.filter(|&(_, due)| due <= now) else {
            return Verdict::Wait;
        };
        self.set_keep_alive(Some(interval), now);

        let was_heard = std::mem::take(&mut self.is_heard);
        match &mut self.probe {
            None if was_heard => Verdict::Wait,
            None => Verdict::Probe,
            Some(probe) if was_heard || probe.proof != Proof::Answered => {
                probe.overdue_since = None;
                Verdict::Wait
            }
            Some(probe) => {
                let transfer = Duration::from_secs(in_flight / SLOWEST_BYTES_PER_SECOND);
                let patience = interval.saturating_mul(3).max(LEAST_PATIENCE).saturating_add(transfer);
                let since = *probe.overdue_since.get_or_insert(now);
                if now >= later(since, patience) { Verdict::Dead } else { Verdict::Wait }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const INTERVAL: Duration = Duration::from_secs(10);

    /// How long a peer that falls silent takes to be given up. `heard` says at which ticks it speaks after all.
    fn time_to_death(proof: Proof, in_flight: u64, heard: impl Fn(u32) -> bool) -> Option<Duration> {
        let (mut liveness, start) = (Liveness::default(), Instant::now());
        liveness.set_keep_alive(Some(INTERVAL), start);
        liveness.hear();
        (0..1000).find_map(|tick| {
            let now = liveness.timeout()?;
            if heard(tick) {
                liveness.hear();
            }
            match liveness.poll(now, true, in_flight) {
                Verdict::Probe => liveness.probe(proof, 0),
                Verdict::Dead => return Some(now - start),
                Verdict::Wait | Verdict::FollowUp => {}
            }
            None
        })
    }

    #[test]
    fn a_silent_peer_is_given_up_within_a_minute_and_no_other_ever() {
        assert_eq!(time_to_death(Proof::Answered, 0, |_| false), Some(6 * INTERVAL));
        assert_eq!(time_to_death(Proof::Answered, 100 << 20, |_| false), Some(16 * INTERVAL));
        assert_eq!(time_to_death(Proof::Answered, 0, |tick| tick % 4 == 0), None);
        assert_eq!(time_to_death(Proof::Acknowledged, 0, |_| false), None);
        assert_eq!(time_to_death(Proof::Queued, 0, |_| false), None);
    }

    #[test]
    fn only_an_answer_confirms_and_only_what_went_before() {
        let mut liveness = Liveness::default();
        for (proof, is_success, confirmed) in
            [(Proof::Queued, true, None), (Proof::Answered, false, None), (Proof::Answered, true, Some(7))]
        {
            liveness.probe(proof, 7);
            assert_eq!((liveness.complete(is_success), liveness.is_probing()), (confirmed, false));
        }
    }

    #[test]
    fn a_client_follows_up_only_if_it_has_spoken_and_heard_nothing() {
        for (has_spoken, is_heard, expected) in [(true, false, 3), (false, false, 0), (true, true, 0)] {
            let mut liveness = Liveness::default();
            liveness.follow_up(Instant::now());
            if is_heard {
                liveness.hear();
            }
            let verdicts =
                std::iter::from_fn(|| liveness.timeout().map(|now| liveness.poll(now, has_spoken, 0)));
            assert_eq!(verdicts.filter(|&verdict| verdict == Verdict::FollowUp).count(), expected);
        }
    }
}
