//! Cuts, delays, freezes, kills and cancels, as a seed chooses them. `UCMA_SIM_SEED=0..1000` runs more.

use std::thread;
use std::time::Duration;

use ucma_sim::{Adapter, Fabric, Simulation};
use ucma_transfer::{Endpoint, Listener, Session};

use crate::common::churn::{self, Churn, Record, Rules};
use crate::support::{ADDRESS, Rig, ms};

#[test]
fn every_transfer_is_whole_or_reported_and_no_byte_is_late_on_roce() {
    Simulation::new().seeds(0..16).run(storm);
}

#[test]
fn every_transfer_is_whole_or_reported_and_no_byte_is_late_on_iwarp() {
    Simulation::new().adapter(Adapter::IWARP).seeds(0..8).run(storm);
}

fn take_part(rules: Rules, side: u64, open: fn(&Endpoint) -> ucma::Result<Session>) -> Vec<Record> {
    let endpoint = Endpoint::new().unwrap();
    let churn = Churn::new(&endpoint, rules);
    churn.run(&open(&endpoint).unwrap(), side);
    // Longer than any fault holds a packet back.
    thread::sleep(Duration::from_secs(30));
    churn.finish()
}

fn storm(fabric: &Fabric) {
    let rails = fabric.random(1..4);
    let rig = Rig::new(fabric, rails as u8);
    // With a rail that only gets slow, nothing but a stop may fail a transfer.
    let spared = (fabric.random(0..2) == 0).then(|| fabric.random(0..rails));
    let victim = fabric.random(0..2) as usize;
    let rules = |side| {
        let stop_limit =
            if side == victim && spared.is_none() { Duration::MAX } else { Duration::from_secs(1) };
        Rules { seed: fabric.seed(), is_iwarp: fabric.adapter().is_iwarp(), stop_limit }
    };
    let [client, server] = [0, 1].map(rules);
    let server = rig.server.spawn(move || take_part(server, 1, |it| Listener::bind(it, ADDRESS)?.accept()));
    let client = rig.client.spawn(move || take_part(client, 0, |it| Session::connect(it, ADDRESS)));
    let (mut processes, hosts) = ([Some(client), Some(server)], [&rig.client, &rig.server]);

    thread::sleep(ms(100));
    for _ in 0..fabric.random(5..30) {
        let (rail, from) = (fabric.random(0..rails), fabric.random(0..2) as usize);
        let device = hosts[from].device(rail as usize);
        let link = fabric.link(&device, &hosts[1 - from].device(rail as usize));
        let part = if fabric.random(0..2) == 0 { link.one_way() } else { link.clone() };
        let process = processes[victim].as_ref().filter(|_| spared.is_none());
        match fabric.random(0..40) {
            _ if spared == Some(rail) => part.delay(ms(fabric.random(0..150))),
            0..10 => part.delay(ms(fabric.random(0..450))),
            10..15 => part.cut(),
            15..20 => part.hold(),
            20..22 => device.port_down(),
            22 if fabric.random(0..3) == 0 => device.remove(),
            23..27 => process.into_iter().for_each(|process| process.freeze()),
            27 if process.is_some() && fabric.random(0..2) == 0 => processes[victim].take().unwrap().kill(),
            28 if process.is_some() && fabric.random(0..4) == 0 => {
                processes[victim] = None;
                hosts[victim].crash();
            }
            _ => {
                link.heal();
                hosts.iter().for_each(|host| host.device(rail as usize).port_up());
                process.into_iter().for_each(|process| process.thaw());
            }
        }
        thread::sleep(ms(fabric.random(0..500)));
    }
    fabric.heal(&rig.client, &rig.server);
    processes.iter().flatten().for_each(|process| process.thaw());
    let records = processes.map(|process| process.map(|process| process.join()).unwrap_or_default());
    churn::compare(&records, spared.is_some());
}
