//! Any sequence of calls, against the model, with faults.

use std::mem;
use std::net::SocketAddr;
use std::time::Duration;

use ucma::cm::{Event, EventChannel, EventKind, Membership, Params, PortSpace, QpState, Request};
use ucma::internal::{self, set_lock_hook};

use super::input::Input;
use super::ledger::{Batch, Ledger, Reach};
use crate::{Model, OneThread, PaperQp};

const TIMEOUT: Duration = Duration::from_secs(1);
const MOST_CHANNELS: usize = 3;
const MOST_IDS: usize = 24;

/// Makes the calls that `data` spells. After each, every event must have reached its own id exactly
/// once, and nothing may have leaked.
pub fn calls(data: &[u8]) -> Reach {
    set_lock_hook(Some(|is_held| assert!(!is_held(), "the library waits for a lock that it holds")));
    let mut program = Program { input: Input(data), ledger: Ledger::new(Model::new(OneThread)) };
    while !program.input.is_empty() {
        program.step();
        program.ledger.check_balance();
    }
    let reach = program.ledger.close();
    set_lock_hook(None);
    reach
}

struct Program<'a> {
    input: Input<'a>,
    ledger: Ledger,
}

impl Program<'_> {
    /// Most steps take a connection further, or few inputs would get past resolving. Calls may fail:
    /// what counts is the state that they leave.
    fn step(&mut self) -> Option<()> {
        let Self { input, ledger } = self;
        match input.below(32) {
            0..=11 => self.fetch_one()?,
            12 | 13 => self.fetch_batch()?,
            14..=16 => self.read_batch()?,
            17..=21 => self.create()?,
            22 | 23 => self.call()?,
            24 | 25 => {
                let owned = input.remove(&mut ledger.ids)?;
                ledger.drop_id(owned);
            }
            26 => {
                let request = input.remove(&mut ledger.requests)?;
                self.answer(request);
            }
            27 => {
                let event = input.remove(&mut ledger.held)?;
                ledger.requests.extend(event.into_request());
            }
            28 => self.migrate()?,
            29 => self.change_channels()?,
            _ => self.disturb()?,
        }
        Some(())
    }

    fn create(&mut self) -> Option<()> {
        let Self { input, ledger } = self;
        if ledger.ids.len() >= MOST_IDS {
            return None;
        }
        let channel = &ledger.channels[input.index(&ledger.channels)?];
        let space = if input.one_in(4) { PortSpace::Udp } else { PortSpace::Tcp };
        let id = match input.below(8) {
            0..=3 => channel.id_builder(space).resolve_addr(None, address(input), TIMEOUT).ok()?,
            role => {
                let id = channel.create_id(space).ok()?;
                if role > 4 {
                    id.bind(address(input)).ok()?;
                }
                if role > 5 {
                    id.listen(input.pick(&[0, 1, 2])).ok()?;
                }
                id
            }
        };
        ledger.own(id);
        Some(())
    }

    /// Any call on any id, whatever its state.
    fn call(&mut self) -> Option<()> {
        let Self { input, ledger } = self;
        let id = match input.one_in(8) {
            true => ledger.requests[input.index(&ledger.requests)?].id(),
            false => &ledger.ids[input.index(&ledger.ids)?].id,
        };
        let group = |input: &mut Input<'_>| SocketAddr::from(([239, 0, 0, input.pick(&[1, 2])], 0));
        let outcome = match input.below(16) {
            0 => id.bind(address(input)),
            1 => id.listen(1),
            2 => id.resolve_addr(input.one_in(2).then(|| address(input).into()), address(input), TIMEOUT),
            3 => id.resolve_route(TIMEOUT),
            4 => id.connect(queue_pair(input), &Params::new().private_data(private_data(input))),
            5 => id.establish(queue_pair(input)),
            6 => id.reject(private_data(input)),
            7 | 8 => id.disconnect(queue_pair(input)),
            9 => id.notify_established(),
            10 | 11 => id.join_multicast(group(input), Membership::Full),
            12 => id.leave_multicast(group(input)),
            13 => id.prepare(queue_pair(input)),
            14 => id.set_ack_timeout(input.byte()).and(id.qp_attributes(QpState::ReadyToSend)).map(drop),
            _ => id.local_addr().and(id.peer_addr()).and(id.device()).map(drop),
        };
        outcome.ok()
    }

    fn fetch_one(&mut self) -> Option<()> {
        let Self { input, ledger } = self;
        let channel = &ledger.channels[input.index(&ledger.channels)?];
        let outcome = channel.try_next();
        assert!(!matches!(outcome, Ok(None)) || ledger.model.queued(channel) == 0, "an event was overlooked");
        let (event, mut fetched) = (outcome.unwrap_or(None), ledger.model.take_fetched().into());
        let at = ledger.check_event(&mut fetched, event.as_ref());
        assert!(fetched.is_empty(), "events were fetched and lost");
        self.react(at?, event?);
        Some(())
    }

    fn fetch_batch(&mut self) -> Option<()> {
        let Self { input, ledger } = self;
        let channel = &ledger.channels[input.index(&ledger.channels)?];
        let outcome = channel.fetch(&mut ledger.batch.events, Some(Duration::ZERO));
        ledger.batch.unread.extend(ledger.model.take_fetched());
        outcome.ok()
    }

    fn read_batch(&mut self) -> Option<()> {
        let ledger = &mut self.ledger;
        let (event, mut unread) = (ledger.batch.events.next(), mem::take(&mut ledger.batch.unread));
        let at = ledger.check_event(&mut unread, event.as_ref());
        ledger.batch.unread = unread;
        self.react(at?, event?);
        Some(())
    }

    /// What a well-behaved program does next, most of the time.
    fn react(&mut self, at: usize, event: Event) {
        let Self { input, ledger } = self;
        if input.one_in(8) {
            return ledger.held.push(event);
        }
        let id = &ledger.ids[at].id;
        let _ = match event.kind() {
            EventKind::AddressResolved => id.resolve_route(TIMEOUT),
            EventKind::RouteResolved => id.connect(queue_pair(input), &Params::new()),
            EventKind::ConnectResponse => id.establish(queue_pair(input)),
            EventKind::Disconnected => id.disconnect(queue_pair(input)),
            _ => return event.into_request().into_iter().for_each(|request| self.answer(request)),
        };
    }

    fn answer(&mut self, request: Request) {
        let Self { input, ledger } = self;
        let failure = match input.below(8) {
            0..=4 => {
                let params = Params::new().private_data(private_data(input));
                request.accept(queue_pair(input), &params).map(|id| ledger.own(id)).err()
            }
            5 => request.reject(private_data(input)).err(),
            6 => return ledger.requests.push(request),
            _ => return drop(request),
        };
        ledger.requests.extend(failure.and_then(|failure| failure.into_request()));
    }

    fn migrate(&mut self) -> Option<()> {
        let Self { input, ledger } = self;
        let channel = &ledger.channels[input.index(&ledger.channels)?];
        let outcome = match input.below(4) {
            0 => input.index(&ledger.requests).map(|at| ledger.requests[at].migrate(channel)),
            1 => input.index(&ledger.ids).map(|at| ledger.ids[at].id.migrate(channel)),
            // The C library's form, which moves listeners too.
            _ => input.index(&ledger.ids).map(|at| internal::migrate(&mut ledger.ids[at].id, channel)),
        };
        outcome?.ok()
    }

    fn change_channels(&mut self) -> Option<()> {
        let Self { input, ledger } = self;
        match input.below(8) {
            0 => input.index(&ledger.channels).map(|at| ledger.channels[at].shutdown())?,
            1 | 2 => drop(input.remove(&mut ledger.channels)),
            3 => self.destroy_several()?,
            _ if ledger.channels.len() < MOST_CHANNELS => ledger.channels.push(ledger.model.channel()),
            _ => {}
        }
        if self.ledger.channels.is_empty() {
            self.ledger.channels.push(self.ledger.model.channel());
        }
        Some(())
    }

    fn destroy_several(&mut self) -> Option<()> {
        let Self { input, ledger } = self;
        let channel: &EventChannel = &ledger.channels[input.index(&ledger.channels)?];
        let doomed = ledger.ids.split_off(input.index(&ledger.ids)?);
        let others = channel.destroy_all(doomed.into_iter().map(|owned| owned.id));
        let mut fetched = ledger.model.take_fetched().into();
        for event in others.iter().map(Some).chain([None]) {
            ledger.check_event(&mut fetched, event);
        }
        ledger.held.extend(others);
        Some(())
    }

    fn disturb(&mut self) -> Option<()> {
        let Self { input, ledger } = self;
        let model = &ledger.model;
        match input.below(12) {
            0 => model.remove_device(input.below(Model::DEVICES)),
            1..=3 => model.add_device(input.below(Model::DEVICES)),
            4 | 5 => model.pass_time(),
            6..=8 => {
                let errnos = [libc::ENOMEM, libc::EINVAL, libc::EINTR, libc::ECONNRESET, libc::ENXIO];
                model.fail_command(input.below(6) as u32, input.pick(&errnos));
            }
            9 => {
                // Every kind but those that name a child or a join.
                let kind = input.pick(&[0, 1, 2, 3, 5, 6, 7, 8, 9, 10, 14, 15, 99]);
                model.raise(ledger.ids[input.index(&ledger.ids)?].serial, kind, -libc::ETIMEDOUT);
            }
            10 => input.index(&ledger.ids).map(|at| ledger.tag(at))?,
            _ => ledger.batch = Batch::default(),
        }
        Some(())
    }
}

/// One of a few, so that clients meet listeners and ports clash.
fn address(input: &mut Input<'_>) -> SocketAddr {
    match input.below(16) {
        0..=9 => Model::address(0, 7000),
        10 | 11 => Model::address(1, 7000),
        12 => Model::address(0, 0),
        13 => ([0, 0, 0, 0], 7000).into(),
        14 => ([127, 1, 0, 9], 7000).into(),
        _ => ([127, 9, 9, 9], 7000).into(),
    }
}

fn queue_pair(input: &mut Input<'_>) -> PaperQp {
    PaperQp::unique().failing_after(input.byte().wrapping_sub(1) as u32 / 4)
}

fn private_data(input: &mut Input<'_>) -> &'static [u8] {
    &[7; 300][..if input.one_in(4) { input.pick(&[56, 57, 137, 149, 181, 197, 256, 300]) } else { 0 }]
}
