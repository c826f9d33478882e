//! Machines joined by a simulated wire.

mod behaviour;
mod formats;
mod seeded;

use super::simulation::Device;
use super::wire::ByteOrder;
use super::{Hello, Machine, Plan, Settings, Transport};
use crate::Result;
use crate::net::proto::unsent::Unsent;

const TRANSPORTS: [Transport; 2] = [Transport::Immediate, Transport::Send];

struct End {
    machine: Machine,
    device: Device,
}

impl End {
    fn write(&mut self, bytes: &[u8]) -> Result<Option<usize>> {
        if self.machine.write_at_once(&mut self.device, bytes) {
            return Ok(Some(bytes.len()));
        }
        self.machine.write(&mut self.device, Unsent::of(bytes))
    }

    fn read(&mut self, len: usize) -> Result<Option<Vec<u8>>> {
        let mut bytes = vec![0; len];
        let at_once = self.machine.read_at_once(&self.device, &mut bytes);
        Ok(at_once
            .map_or_else(|| self.machine.read(&mut self.device, &mut bytes), |len| Ok(Some(len)))?
            .map(|len| bytes[..len].to_vec()))
    }

    fn shutdown(&mut self, how: std::net::Shutdown) {
        self.machine.shutdown(&mut self.device, how);
    }

    /// Handles up to `most` completions, and says whether there were any.
    fn poll(&mut self, most: usize) -> bool {
        let count = (0..most).take_while(|_| self.device.poll(&mut self.machine)).count();
        self.machine.advance(&mut self.device);
        count > 0
    }

    /// Moves up to `most` work requests to the peer, and says whether there were any.
    fn transmit(&mut self, peer: &mut Self, most: usize) -> bool {
        (0..most).map_while(|_| self.device.transmit().map(|packet| peer.device.accept(&packet))).count() > 0
    }
}

fn plan(settings: Settings, transport: Transport, order: ByteOrder) -> Plan {
    Plan { order, ..Plan::new(settings, transport, 1 << 16).unwrap() }
}

fn connect(plans: [Plan; 2]) -> [End; 2] {
    connect_as(plans, true)
}

fn connect_as(plans: [Plan; 2], is_ucma: bool) -> [End; 2] {
    let mut devices = plans.map(Device::new);
    let hellos = [0, 1].map(|end| Hello::parse(&plans[end].prepare(&mut devices[end]).unwrap()).unwrap());
    let hellos = hellos.map(|hello| Hello { is_ucma, ..hello });
    let [a, b] = devices;
    [(0, a), (1, b)].map(|(end, device)| End { machine: Machine::new(plans[end], hellos[1 - end]), device })
}

fn pair(settings: Settings, transport: Transport) -> [End; 2] {
    connect([plan(settings, transport, ByteOrder::Little); 2])
}

/// Runs the wire and both completion queues dry.
fn settle(a: &mut End, b: &mut End) {
    const ALL: usize = usize::MAX;
    while a.transmit(b, ALL) | b.transmit(a, ALL) | a.poll(ALL) | b.poll(ALL) {}
}
