//! One fault at a time, against its deadline.

use std::thread::sleep;
use std::time::Instant;

use testkit::assert_offsets;
use ucma::ErrorKind;
use ucma_sim::Fabric;
use ucma_transfer::{Memory, RailState, Transfer};

use crate::common::{End, gather, send_checked};
use crate::support::{Rig, ms, on_both};

const LEN: usize = 4 << 20;

/// A transfer that is under way, on links that take 5 ms.
fn begin(fabric: &Fabric, rig: &Rig, from: &End, to: &End) -> (Transfer, Transfer) {
    fabric.delay(&rig.client, &rig.server, ms(5));
    let sending = from.session.send(b"", vec![from.block(1, LEN)]);
    let receiving = to.request().receive(vec![to.block(2, LEN)]);
    sleep(ms(15));
    assert!((1..LEN).contains(&receiving.progress()));
    (sending, receiving)
}

fn survives(fabric: &Fabric, harm: impl Fn(&Rig), heal: Option<fn(&Rig)>) {
    let rig = Rig::new(fabric, 2);
    let [client, server] = rig.connect();
    let (sending, receiving) = begin(fabric, &rig, &client, &server);
    harm(&rig);
    let harmed = Instant::now();
    assert_offsets(1, 0, &receiving.wait().unwrap()[0]);
    sending.wait().unwrap();
    assert!(harmed.elapsed() < ms(1500), "{:?}", harmed.elapsed());
    sleep(ms(7000));
    let rail = &client.session.rails()[0];
    assert!(rail.state == RailState::Down && rail.failures == 1 && rail.last_error.is_some(), "{rail:?}");
    send_checked(&server, &client, 100_000);

    let Some(heal) = heal else { return };
    heal(&rig);
    sleep(ms(2000));
    let before = server.session.rails()[0].bytes_received;
    send_checked(&client, &server, LEN);
    assert!(server.session.rails()[0].bytes_received > before);
}

#[test]
fn the_first_rail_is_cut_and_heals() {
    on_both(|fabric| survives(fabric, |rig| rig.links[0].cut(), Some(|rig| rig.links[0].heal())));
    on_both(|fabric| survives(fabric, |rig| rig.links[0].one_way().cut(), Some(|rig| rig.links[0].heal())));
}

#[test]
fn a_port_goes_down_and_comes_up() {
    on_both(|fabric| {
        survives(fabric, |rig| rig.server.device(0).port_down(), Some(|rig| rig.server.device(0).port_up()))
    });
    on_both(|fabric| {
        survives(fabric, |rig| rig.client.device(0).port_down(), Some(|rig| rig.client.device(0).port_up()))
    });
}

#[test]
fn a_device_is_removed() {
    on_both(|fabric| survives(fabric, |rig| rig.client.device(0).remove(), None));
    on_both(|fabric| survives(fabric, |rig| rig.server.device(0).remove(), None));
}

#[test]
fn a_rail_that_refuses_does_not_end_a_session_whose_other_rail_may_heal() {
    on_both(|fabric| {
        let rig = Rig::new(fabric, 2);
        let [client, server] = rig.connect();
        rig.server.device(0).remove();
        rig.links[1].cut();
        sleep(ms(2500));
        rig.links[1].heal();
        send_checked(&client, &server, 100_000);
    });
}

#[test]
fn a_transfer_outlasts_a_short_cut_of_its_only_rail() {
    on_both(|fabric| {
        let rig = Rig::new(fabric, 1);
        let [client, server] = rig.connect();
        let (sending, receiving) = begin(fabric, &rig, &server, &client);
        rig.links[0].cut();
        sleep(ms(3000));
        rig.links[0].heal();
        assert_offsets(1, 0, &receiving.wait().unwrap()[0]);
        sending.wait().unwrap();
    });
}

#[test]
fn with_no_rail_left_both_ends_name_each_rail() {
    on_both(|fabric| {
        let rig = Rig::new(fabric, 2);
        let [client, server] = rig.connect();
        let (sending, receiving) = begin(fabric, &rig, &client, &server);
        fabric.cut(&rig.client, &rig.server);
        let cut = Instant::now();
        for (transfer, end) in [(sending, client), (receiving, server)] {
            let (error, blocks) = transfer.wait().unwrap_err().into_parts();
            assert_eq!((error.kind(), blocks[0].len()), (ErrorKind::ConnectionReset, LEN));
            for rail in end.session.rails() {
                let words = format!("{} to {}: {}", rail.local, rail.peer, rail.last_error.unwrap());
                assert!(error.to_string().contains(&words), "{error}");
            }
            assert_eq!(end.session.next_request().unwrap_err().to_string(), error.to_string());
        }
        assert!(cut.elapsed() < ms(5100));
    });
}

#[test]
fn a_killed_or_frozen_peer_is_noticed() {
    on_both(|fabric| {
        let ([client, server], [_, process]) = Rig::new(fabric, 2).connect_processes();
        let sending = client.session.send(b"", vec![client.block(1, 100)]);
        process.freeze();
        let frozen = Instant::now();
        assert!(sending.wait().unwrap_err().to_string().contains("it was silent for 1s"));
        assert!(frozen.elapsed() < ms(5100));
        process.thaw();
        assert_eq!(server.session.close().map_err(|error| error.kind()), Ok(()));
    });
    on_both(|fabric| {
        let ([client, server], [_, process]) = Rig::new(fabric, 2).connect_processes();
        std::mem::forget(server);
        process.kill();
        let killed = Instant::now();
        assert_eq!(client.session.next_request().unwrap_err().kind(), ErrorKind::ConnectionReset);
        assert!(killed.elapsed() < ms(500));
    });
}

#[test]
fn a_receivers_cancel_stops_answers_that_are_still_on_their_way() {
    on_both(|fabric| {
        let rig = Rig::new(fabric, 2);
        let [client, server] = rig.connect();
        let (sending, receiving) = begin(fabric, &rig, &client, &server);
        let (other, other_end) = begin(fabric, &rig, &server, &client);
        rig.links.iter().for_each(|link| link.one_way().hold());
        receiving.cancel();
        assert!(receiving.wait_for(ms(400)));
        let mut blocks = receiving.wait().unwrap_err().into_parts().1;
        blocks[0].fill(0xcc);
        fabric.heal(&rig.client, &rig.server);
        assert_eq!(sending.wait().unwrap_err().kind(), ErrorKind::Cancelled);
        assert_offsets(1, 0, &other_end.wait().unwrap()[0]);
        other.wait().unwrap();
        sleep(ms(5000));
        assert!(blocks[0].iter().all(|&byte| byte == 0xcc), "late bytes");
    });
}

#[test]
fn a_senders_cancel_needs_no_word_from_a_frozen_receiver() {
    on_both(|fabric| {
        let rig = Rig::new(fabric, 2);
        let ([client, server], [_, process]) = rig.connect_processes();
        let (sending, receiving) = begin(fabric, &rig, &client, &server);
        // Its next reads are held on their way to the sender.
        (0..2).for_each(|rail| {
            fabric.link(&rig.server.device(rail), &rig.client.device(rail)).one_way().hold()
        });
        sleep(ms(20));
        process.freeze();
        sending.cancel();
        assert!(sending.wait_for(ms(900)));
        let mut blocks = sending.wait().unwrap_err().into_parts().1;
        blocks[0].fill(0xee);
        fabric.heal(&rig.client, &rig.server);
        sleep(ms(50));
        process.thaw();
        let (error, sink) = receiving.wait().unwrap_err().into_parts();
        assert_eq!(error.kind(), ErrorKind::Cancelled);
        assert!(!sink[0].chunks(8).any(|word| word == [0xee; 8]), "late bytes");
        send_checked(&client, &server, LEN);
    });
}

#[test]
fn short_reads_on_a_long_link_hold_up_no_heartbeat() {
    on_both(|fabric| {
        let rig = Rig::new(fabric, 1);
        let [client, server] = rig.connect();
        fabric.delay(&rig.client, &rig.server, ms(100));
        let sending = client.session.send(b"", vec![client.block(1, 8000)]);
        let mut sink = Memory::new(&server.endpoint, 8000).unwrap().blocks(8).unwrap();
        sink.reverse();
        assert_offsets(1, 0, &gather(&server.request().receive(sink).wait().unwrap()));
        sending.wait().unwrap();
        assert_eq!(client.session.rails()[0].failures, 0);
    });
}

#[test]
fn a_small_transfer_overtakes_a_large_one_and_both_ends_see_progress() {
    on_both(|fabric| {
        const COUNT: usize = 100_000;
        let rig = Rig::new(fabric, 1);
        let [client, server] = rig.connect();
        fabric.delay(&rig.client, &rig.server, ms(1));
        let mut scattered = Memory::new(&client.endpoint, COUNT * 8).unwrap().blocks(8).unwrap();
        scattered.reverse();
        let sending = client.session.send(b"", scattered);
        let receiving = server.request().receive(vec![server.block(2, COUNT * 8)]);
        for pause in [0, 200] {
            sleep(ms(pause));
            let started = Instant::now();
            send_checked(&client, &server, 4096);
            // A few turns in a queue of 14 ms. The large one takes over ten seconds.
            assert!(started.elapsed() < ms(100), "{:?}", started.elapsed());
        }
        assert!((1..=receiving.progress()).contains(&sending.progress()) && !receiving.is_finished());
    });
}
