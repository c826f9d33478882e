//! A connection's life, from the answer to its request until its queue pair is released.
//!
//! The driver reports each [`Event`] to [`Lifecycle::handle`]. Unless the connection is [`State::Open`], it then
//! calls [`Lifecycle::poll`], and again at each [`Lifecycle::timeout`] and completion.

use std::time::{Duration, Instant};

use crate::Error;
use crate::deadline::later;

/// A peer that closes on receiving our last message can be heard before its acknowledgement is.
pub const LAST_ACKNOWLEDGEMENTS: Duration = Duration::from_millis(200);

/// How long a close waits for what it cannot verify to arrive: several of TCP's retransmissions.
const LINGER: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    /// A server awaits the client's confirmation. Until then the kernel can only reject, not disconnect.
    /// A message that overtakes the confirmation shows that the client's queue pair is ready.
    Accepting {
        deadline: Instant,
        is_heard: bool,
    },
    /// A server lets the client speak first, because its driver needs that.
    Pausing {
        until: Instant,
    },
    Open,
    /// What was sent is being delivered.
    Closing {
        linger_until: Option<Instant>,
    },
    /// Nothing more is sent. Acknowledgements may still come until `quiet_at`. Then it is released, closed or not.
    Ended {
        disconnect: Disconnect,
        quiet_at: Instant,
    },
    /// The queue pair is to be stopped. Only if both ends saw the disconnect may it serve another connection.
    Releasing {
        is_reusable: bool,
    },
    Released,
}

/// How far the kernel's exchange of disconnects has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Disconnect {
    /// The kernel has ignored it, since the client's confirmation has yet to come.
    Ignored,
    Sent,
    Answered,
    /// No answer will come.
    Failed,
}

/// Why a connection has ended.
#[derive(Clone, Debug)]
pub enum End {
    /// This end closed it, with everything delivered.
    Closed,
    /// This end closed it, and the deadline came first.
    GaveUp,
    /// The peer disconnected, or its kernel did.
    Disconnected,
    /// The client never confirmed.
    Unconfirmed,
    Failed(Error),
}

#[derive(Clone, Debug)]
pub enum Event {
    /// The kernel has finished the handshake.
    Confirmed,
    /// Work has succeeded, so the peer's queue pair is ready.
    Heard,
    /// The kernel reports a disconnect. It is `mutual` unless the peer never answered ours.
    Disconnected {
        is_mutual: bool,
    },
    /// The kernel has given the connection up.
    Aborted(Error),
    /// The queue pair has failed, or the peer has broken a rule.
    Broken(End),
    Close(Close),
    Released,
}

/// A request to close. Of several, the earliest deadline counts.
#[derive(Clone, Copy, Debug)]
pub struct Close {
    pub deadline: Instant,
    /// Whether to wait for the peer's answer to the disconnect.
    pub awaits_answer: bool,
}

/// What has become of all that was sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Delivery {
    InFlight,
    /// Nothing can show that it has arrived, and a disconnect could still do harm.
    Lingering,
    /// The peer has closed. It disconnects once it knows that its own has arrived.
    PeersTurn,
    Done,
}

/// What the driver has to do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    StartSending,
    /// Post the protocol's goodbye.
    Finish,
    /// Send a disconnect, or answer the peer's.
    Disconnect,
}

#[derive(Debug)]
pub struct Lifecycle {
    state: State,
    /// The length of [`State::Pausing`], until the client has been heard.
    pause: Duration,
    close: Option<Close>,
    /// The first cause. It is set from [`State::Ended`] on.
    end: Option<End>,
}

impl Lifecycle {
    /// A client's, whose handshake is over.
    pub fn connected() -> Self {
        Self { state: State::Open, pause: Duration::ZERO, close: None, end: None }
    }

    /// A server's, which has just answered.
    pub fn accepted(deadline: Instant, pause: Duration) -> Self {
        Self { state: State::Accepting { deadline, is_heard: false }, pause, close: None, end: None }
    }

    #[inline]
    pub fn state(&self) -> State {
        self.state
    }

    /// Whether it is in the steady state, in which [`Self::poll`] has nothing to do.
    #[inline]
    pub fn is_open(&self) -> bool {
        matches!(self.state, State::Open) && self.close.is_none()
    }

    /// Whether work may be posted to the send queue.
    #[inline]
    pub fn may_post(&self) -> bool {
        matches!(self.state, State::Open | State::Closing { .. } | State::Accepting { is_heard: true, .. })
    }

    #[inline]
    pub fn is_close_requested(&self) -> bool {
        self.close.is_some()
    }

    #[inline]
    pub fn end(&self) -> Option<&End> {
        self.end.as_ref()
    }

    pub fn handle(&mut self, event: Event, now: Instant) -> Option<Action> {
        match (event, self.state) {
            (Event::Confirmed, State::Accepting { is_heard: true, .. }) => self.enter(State::Open, None),
            (Event::Confirmed, State::Accepting { .. }) if !self.pause.is_zero() => {
                self.enter(State::Pausing { until: later(now, self.pause) }, None)
            }
            (Event::Confirmed, State::Accepting { .. }) | (Event::Heard, State::Pausing { .. }) => {
                self.enter(State::Open, Some(Action::StartSending))
            }
            (Event::Heard, State::Accepting { deadline, is_heard: false }) => {
                self.enter(State::Accepting { deadline, is_heard: true }, Some(Action::StartSending))
            }
            (Event::Confirmed, State::Ended { disconnect: Disconnect::Ignored, quiet_at }) => {
                self.enter(State::Ended { disconnect: Disconnect::Sent, quiet_at }, Some(Action::Disconnect))
            }
            (Event::Confirmed | Event::Heard, _) => None,
            (Event::Disconnected { is_mutual }, _) => {
                let outcome = if is_mutual { Disconnect::Answered } else { Disconnect::Failed };
                self.conclude(End::Disconnected, outcome, now)
            }
            (Event::Aborted(error), _) => self.conclude(End::Failed(error), Disconnect::Failed, now),
            (Event::Broken(end), _) => self.disconnect(end, now),
            (Event::Close(close), _) => {
                let earlier = self.close.unwrap_or(close);
                let deadline = earlier.deadline.min(close.deadline);
                self.close =
                    Some(Close { deadline, awaits_answer: earlier.awaits_answer | close.awaits_answer });
                None
            }
            (Event::Released, State::Releasing { .. }) => self.enter(State::Released, None),
            (Event::Released, _) => None,
        }
    }

    /// Takes one step that the time or `delivery` allows. Repeat it until the state stays as it is.
    pub fn poll(&mut self, now: Instant, delivery: Delivery) -> Option<Action> {
        let is_overdue = self.close.is_some_and(|close| now >= close.deadline);
        match (self.state, delivery) {
            (State::Accepting { deadline, is_heard: false }, _) if now >= deadline => {
                self.disconnect(End::Unconfirmed, now)
            }
            (State::Pausing { until }, _) if now >= until => {
                self.enter(State::Open, Some(Action::StartSending))
            }
            (State::Accepting { .. } | State::Pausing { .. } | State::Closing { .. }, Delivery::InFlight)
                if is_overdue =>
            {
                self.disconnect(End::GaveUp, now)
            }
            (State::Accepting { .. } | State::Pausing { .. } | State::Closing { .. }, _) if is_overdue => {
                self.disconnect(End::Closed, now)
            }
            (State::Open, _) if self.close.is_some() => {
                self.enter(State::Closing { linger_until: None }, Some(Action::Finish))
            }
            (State::Closing { .. }, Delivery::Done) => self.disconnect(End::Closed, now),
            (State::Closing { linger_until: None }, Delivery::Lingering) => {
                self.enter(State::Closing { linger_until: Some(later(now, LINGER)) }, None)
            }
            (State::Closing { linger_until: Some(until) }, Delivery::Lingering) if now >= until => {
                self.disconnect(End::Closed, now)
            }
            (State::Closing { linger_until: Some(_) }, Delivery::InFlight | Delivery::PeersTurn) => {
                self.enter(State::Closing { linger_until: None }, None)
            }
            (State::Ended { disconnect, quiet_at }, _) => {
                let awaits_answer =
                    disconnect == Disconnect::Sent && self.close.is_some_and(|close| close.awaits_answer);
                // A busy queue pair would go on resending, perhaps to the next user of the peer's number.
                let is_done = now >= quiet_at || (self.close.is_some() && delivery != Delivery::InFlight);
                if is_overdue || (is_done && !awaits_answer) {
                    self.state = State::Releasing { is_reusable: disconnect == Disconnect::Answered };
                }
                None
            }
            _ => None,
        }
    }

    /// When [`Self::poll`] next has something to do, if nothing else happens after `now`.
    pub fn timeout(&self, now: Instant) -> Option<Instant> {
        let own = match self.state {
            State::Accepting { deadline, is_heard } => (!is_heard).then_some(deadline),
            State::Pausing { until } => Some(until),
            State::Closing { linger_until } => linger_until,
            State::Ended { quiet_at, .. } => (now < quiet_at).then_some(quiet_at),
            State::Open => None,
            State::Releasing { .. } | State::Released => return None,
        };
        own.into_iter().chain(self.close.map(|close| close.deadline)).min()
    }

    fn enter(&mut self, state: State, action: Option<Action>) -> Option<Action> {
        self.state = state;
        action
    }

    /// Ends the connection from this side, unless it has ended.
    fn disconnect(&mut self, end: End, now: Instant) -> Option<Action> {
        if self.end.is_some() {
            return None;
        }
        let is_confirmed = !matches!(self.state, State::Accepting { .. });
        let disconnect = if is_confirmed { Disconnect::Sent } else { Disconnect::Ignored };
        self.end = Some(end);
        self.enter(
            State::Ended { disconnect, quiet_at: later(now, LAST_ACKNOWLEDGEMENTS) },
            Some(Action::Disconnect),
        )
    }

    /// Takes the kernel's last word on the connection.
    fn conclude(&mut self, end: End, outcome: Disconnect, now: Instant) -> Option<Action> {
        let action = self.disconnect(end, now);
        if let State::Ended { disconnect: open @ (Disconnect::Ignored | Disconnect::Sent), .. } =
            &mut self.state
        {
            *open = outcome;
        }
        action
    }
}

#[cfg(test)]
mod tests {
    use testkit::Rng;

    use super::*;
    use crate::ErrorKind;

    const SECOND: Duration = Duration::from_secs(1);

    /// Drives a lifecycle as a connection does, and checks each step.
    struct Driver {
        life: Lifecycle,
        now: Instant,
        delivery: Delivery,
        actions: Vec<Action>,
        is_confirmed: bool,
        is_disconnect_mutual: bool,
        close_by: Option<Instant>,
    }

    impl Driver {
        fn new(rng: &mut Rng) -> Self {
            let (now, is_client) = (Instant::now(), rng.bool());
            let pause = if rng.bool() { SECOND / 10 } else { Duration::ZERO };
            Self {
                life: if is_client {
                    Lifecycle::connected()
                } else {
                    Lifecycle::accepted(now + 3 * SECOND, pause)
                },
                now,
                delivery: Delivery::Done,
                actions: if is_client { vec![Action::StartSending] } else { Vec::new() },
                is_confirmed: is_client,
                is_disconnect_mutual: false,
                close_by: None,
            }
        }

        fn random_event(&mut self, rng: &mut Rng) -> Event {
            let error = Error::new(ErrorKind::Other, "test", "a fault");
            match rng.u8(..16) {
                0..4 => Event::Confirmed,
                4..7 => Event::Heard,
                7 => Event::Disconnected { is_mutual: rng.bool() },
                8 => Event::Aborted(error),
                9 => Event::Broken(End::Failed(error)),
                10..13 => Event::Close(Close {
                    deadline: self.now + SECOND * rng.u32(..4),
                    awaits_answer: rng.bool(),
                }),
                _ => Event::Released,
            }
        }

        fn handle(&mut self, event: Event) {
            match event {
                Event::Confirmed => self.is_confirmed = true,
                Event::Disconnected { is_mutual } => self.is_disconnect_mutual |= is_mutual,
                Event::Close(close) => {
                    self.close_by = self.close_by.into_iter().chain([close.deadline]).min()
                }
                _ => {}
            }
            self.step(|life, now| life.handle(event, now));
            self.settle();
        }

        fn settle(&mut self) {
            let delivery = self.delivery;
            let moves = (0..10).take_while(|_| self.step(|life, now| life.poll(now, delivery))).count();
            assert!(moves < 10, "it does not come to rest");
            assert!(self.life.timeout(self.now).is_none_or(|timeout| timeout > self.now));
            if self.close_by.is_some_and(|deadline| deadline <= self.now) {
                assert!(matches!(self.life.state(), State::Releasing { .. } | State::Released));
            }
        }

        /// Tells whether the state changed.
        fn step(&mut self, step: impl FnOnce(&mut Lifecycle, Instant) -> Option<Action>) -> bool {
            let (before, cause) = (self.life.state(), format!("{:?}", self.life.end()));
            let had_ended = self.life.end().is_some();
            self.actions.extend(step(&mut self.life, self.now));
            let (state, end) = (self.life.state(), self.life.end());
            let count = |action| self.actions.iter().filter(|&&other| other == action).count();

            let is_over = matches!(state, State::Ended { .. } | State::Releasing { .. } | State::Released);
            assert_eq!(end.is_some(), is_over);
            assert!(!had_ended || cause == format!("{end:?}"), "the first cause stays");
            assert!(count(Action::StartSending) <= 1 && count(Action::Finish) <= count(Action::StartSending));
            assert!(!self.life.may_post() || (count(Action::StartSending) == 1 && !is_over));
            assert_eq!(count(Action::Disconnect) > 0, is_over, "the peer is told");
            if !had_ended && matches!(end, Some(End::Closed)) {
                assert_ne!(self.delivery, Delivery::InFlight, "a close is clean only once all is delivered");
            }
            if self.is_confirmed {
                assert!(!matches!(
                    state,
                    State::Accepting { .. } | State::Ended { disconnect: Disconnect::Ignored, .. }
                ));
            }
            if state == (State::Releasing { is_reusable: true }) {
                assert!(self.is_disconnect_mutual);
            }
            state != before
        }
    }

    #[test]
    fn any_order_of_events_keeps_the_rules_and_a_close_ends_by_its_deadline() {
        let mut rng = testkit::rng();
        for _ in 0..20_000 {
            let mut driver = Driver::new(&mut rng);
            for _ in 0..rng.u8(..12) {
                match rng.u8(..4) {
                    0 => {
                        driver.delivery =
                            [Delivery::InFlight, Delivery::Lingering, Delivery::PeersTurn, Delivery::Done]
                                [rng.usize(..4)]
                    }
                    1 => driver.now += Duration::from_millis(rng.u64(..1500)),
                    _ => {
                        let event = driver.random_event(&mut rng);
                        driver.handle(event);
                    }
                }
                driver.settle();
            }

            // From here on only its own timeouts drive it.
            driver.handle(Event::Close(Close { deadline: driver.now + 5 * SECOND, awaits_answer: true }));
            while let Some(timeout) = driver.life.timeout(driver.now) {
                driver.now = timeout;
                driver.settle();
            }
            driver.handle(Event::Released);
            assert_eq!(driver.life.state(), State::Released);
        }
    }

    #[test]
    fn a_close_waits_for_delivery_and_then_for_the_answer() {
        let (mut life, now) = (Lifecycle::connected(), Instant::now());
        life.handle(Event::Close(Close { deadline: now + SECOND, awaits_answer: true }), now);
        assert_eq!(life.poll(now, Delivery::InFlight), Some(Action::Finish));
        assert_eq!(life.poll(now, Delivery::InFlight), None);
        assert_eq!(life.poll(now, Delivery::Done), Some(Action::Disconnect));
        life.poll(now, Delivery::Done);
        assert!(matches!(life.state(), State::Ended { disconnect: Disconnect::Sent, .. }));
        life.handle(Event::Disconnected { is_mutual: true }, now);
        life.poll(now, Delivery::Done);
        assert_eq!(life.state(), State::Releasing { is_reusable: true });
        assert!(matches!(life.end(), Some(End::Closed)));
    }
}
