//! The simulator's faults, made with `tc netem` on the guest's rails.

use std::thread::{self, sleep};
use std::time::Duration;

use testkit::{Fabric, Rails, assert_offsets, eventually, on_both, on_roce, shell};
use ucma::ErrorKind;
use ucma_transfer::{Config, Transfer};

use crate::common::churn::{self, Churn, Rules};
use crate::common::{End, connect, send_checked};
use crate::on_rails;

on_both!(guest: no_byte_is_late_in_a_storm);
on_roce!(guest: loss_and_reordering_spoil_no_byte);
mod long {
    use super::*;
    on_both!(guest: the_first_rail_is_cut_and_heals, a_port_goes_down_and_a_device_is_removed);
    on_both!(guest: with_no_rail_left_both_ends_name_each_rail, cancels_stop_delayed_packets);
}

const LEN: usize = 1 << 20;

/// A transfer that is under way on both of two slow rails.
fn begin(rails: &Rails, from: &End, to: &End) -> (Transfer, Transfer) {
    (0..2).for_each(|rail| rails.impair(rail, "rate 2mbit delay 2ms"));
    let before = [0, 1].map(|rail| to.session.rails()[rail].bytes_received);
    let sending = from.session.send(b"", vec![from.block(1, LEN)]);
    let receiving = to.request().receive(vec![to.block(2, LEN)]);
    eventually("both rails carry it", || {
        (0..2).all(|rail| to.session.rails()[rail].bytes_received > before[rail])
    });
    (sending, receiving)
}

fn ends_whole((sending, receiving): (Transfer, Transfer)) {
    assert_offsets(1, 0, &receiving.wait().unwrap()[0]);
    sending.wait().unwrap();
}

fn the_first_rail_is_cut_and_heals(fabric: Fabric) {
    let rails = Rails::new(fabric.transport, 2);
    let [client, server] = on_rails(&rails);
    let transfers = begin(&rails, &client, &server);
    rails.impair_from(0, 0, "loss 100%");
    ends_whole(transfers);
    client.await_rails(1);

    (0..2).for_each(|rail| rails.impair(rail, "delay 1ms"));
    [&client, &server].iter().for_each(|end| end.await_rails(2));
    let before = [0, 1].map(|rail| rails.bytes_sent(rail, 1));
    ends_whole(begin(&rails, &server, &client));
    let crossed = [0, 1].map(|rail| rails.bytes_sent(rail, 1) - before[usize::from(rail)]);
    assert!(crossed[0] + crossed[1] > LEN as u64 && crossed.iter().all(|&bytes| bytes > 8192), "{crossed:?}");
}

/// On Soft-RoCE this makes reads fail with the status of a success.
fn loss_and_reordering_spoil_no_byte(fabric: Fabric) {
    let rails = Rails::new(fabric.transport, 2);
    let [client, server] = on_rails(&rails);
    rails.impair(0, "delay 2ms 1ms");
    rails.impair(1, "delay 2ms reorder 2% loss 0.5%");
    (0..3).for_each(|_| send_checked(&client, &server, LEN / 4));
}

fn a_port_goes_down_and_a_device_is_removed(fabric: Fabric) {
    let rails = Rails::new(fabric.transport, 2);
    let [client, server] = on_rails(&rails);
    let transfers = begin(&rails, &client, &server);
    shell(&format!("rdma link delete {}", rails.device(0, 1)));
    ends_whole(transfers);
    client.await_rails(1);

    let driver = if fabric.is_iwarp() { "siw" } else { "rxe" };
    shell(&format!("rdma link add {} type {driver} netdev {}", rails.device(0, 1), rails.interface(0, 1)));
    [&client, &server].iter().for_each(|end| end.await_rails(2));
    let transfers = begin(&rails, &server, &client);
    shell(&format!("ip link set {} down", rails.interface(1, 0)));
    ends_whole(transfers);
    client.await_rails(1);
}

fn with_no_rail_left_both_ends_name_each_rail(fabric: Fabric) {
    let rails = Rails::new(fabric.transport, 2);
    let [client, server] = connect(&Config::new(), &rails.addresses(0), &rails.addresses(1));
    let (sending, receiving) = begin(&rails, &client, &server);
    (0..2).for_each(|rail| rails.impair(rail, "loss 100%"));
    for (transfer, end) in [(sending, 0), (receiving, 1)] {
        let error = transfer.wait().unwrap_err();
        assert_eq!(error.kind(), ErrorKind::ConnectionReset);
        for (local, peer) in rails.addresses(end).into_iter().zip(rails.addresses(1 - end)) {
            assert!(error.to_string().contains(&format!("{local} to {peer}: cannot")), "{error}");
        }
    }
    // On iWARP a dial is blocked until then, and keeps its device open.
    (0..2).for_each(|rail| rails.impair(rail, "delay 1ms"));
}

fn cancels_stop_delayed_packets(fabric: Fabric) {
    const DELAY: Duration = Duration::from_millis(1500);
    let rails = Rails::new(fabric.transport, 2);
    // Only a cancel may fence these rails.
    let config = crate::patient().rail_timeout(Duration::from_secs(20));
    let [client, server] = connect(&config, &rails.addresses(0), &rails.addresses(1));
    for is_receivers in [true, false] {
        let (sending, receiving) = begin(&rails, &client, &server);
        // Either the answers to reads are late, or the reads themselves.
        (0..2).for_each(|rail| {
            rails.impair_from(rail, (!is_receivers).into(), &format!("delay {}ms", DELAY.as_millis()))
        });
        sleep(Duration::from_millis(if is_receivers { 0 } else { 300 }));
        let (stopped, other) = if is_receivers { (receiving, sending) } else { (sending, receiving) };
        stopped.cancel();
        let (error, mut blocks) = stopped.wait().unwrap_err().into_parts();
        blocks[0].fill(0xee);
        assert_eq!(error.kind(), ErrorKind::Cancelled);
        sleep(DELAY + DELAY / 4);
        (0..2).for_each(|rail| rails.impair(rail, "delay 1ms"));

        let (error, others) = other.wait().unwrap_err().into_parts();
        assert_eq!(error.kind(), ErrorKind::Cancelled);
        assert!(blocks[0].iter().all(|&byte| byte == 0xee), "late bytes");
        assert!(fabric.is_iwarp() || !others[0].chunks(8).any(|word| word == [0xee; 8]), "late bytes");
        [&client, &server].iter().for_each(|end| end.await_rails(2));
    }
    send_checked(&client, &server, 100_000);
}

fn no_byte_is_late_in_a_storm(fabric: Fabric) {
    let (rails, mut rng) = (Rails::new(fabric.transport, 2), testkit::rng());
    let ends = on_rails(&rails);
    let rules =
        Rules { seed: rng.u64(..1 << 32), is_iwarp: fabric.is_iwarp(), stop_limit: testkit::PATIENCE };
    let churns = [0, 1].map(|side| Churn::new(&ends[side].endpoint, rules));
    rails.impair(1, "delay 10ms");
    thread::scope(|scope| {
        let (churns, ends) = (&churns, &ends);
        let runs = [0, 1].map(|side| scope.spawn(move || churns[side].run(&ends[side].session, side as u64)));
        while !runs.iter().all(|run| run.is_finished()) {
            let faults =
                ["delay 1ms", "delay 200ms", "delay 450ms", "loss 100%", "delay 20ms loss 5%", "rate 1mbit"];
            rails.impair_from(0, rng.u8(..2), faults[rng.usize(..faults.len())]);
            sleep(Duration::from_millis(rng.u64(..600)));
        }
    });
    sleep(Duration::from_secs(1));
    churn::compare(&churns.map(Churn::finish), true);
}
