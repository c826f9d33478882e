//! What a connection is for: the handshake must leave queue pairs on which all of this works.

use testkit::{Fabric, PATIENCE, on_both, on_roce};
use ucma::cm::{Params, ReadDepths};
use ucma::verbs::{Access, AsyncEventKind, Buffer, Region, RemoteRegion, SharedReceiveQueue, Work};

use crate::pair::{Dialling, End, Pair, Queues};
use crate::support::*;

on_both!(each_end_reads_and_writes_the_other, connections_share_a_receive_queue);
on_roce!(a_server_runs_atomics_on_its_client, a_client_that_serves_no_reads_refuses_them);

fn contents(region: &Region) -> Vec<u8> {
    let mut bytes = vec![0; region.len()];
    region.read_at(0, &mut bytes).unwrap();
    bytes
}

/// The client's receives are posted before it connects, when the kernel grants the peer no access yet.
fn each_end_reads_and_writes_the_other(fabric: Fabric) {
    let (_server, pair) = Pair::on(fabric);
    pair.exchange();
    // An empty write needs no key and takes no receive.
    pair.client.queues.run(Work::write((), RemoteRegion::new(0, 0, 0)));
    for (active, passive) in [(&pair.server, &pair.client), (&pair.client, &pair.server)] {
        let (active, passive) = (&active.queues, &passive.queues);
        let mut data = pattern(10_000);
        let target =
            Region::new(passive.pd(), data.len(), Access::REMOTE_READ | Access::REMOTE_WRITE).unwrap();
        target.write_at(0, &data).unwrap();
        let sink = Region::new(active.pd(), data.len(), Access::READ_SINK).unwrap();
        active.run(Work::read(sink.slice(..).unwrap(), target.remote()));
        assert_eq!(contents(&sink), data);

        data.reverse();
        active.run(Work::write(active.buffer(&data), target.remote()));
        active.send(b"written");
        assert_eq!(passive.receive(), b"written");
        assert_eq!(contents(&target), data);
    }
}

fn a_server_runs_atomics_on_its_client(fabric: Fabric) {
    let (_server, pair) = Pair::on(fabric);
    let server = &pair.server.queues;
    let counter = Region::new(pair.client.queues.pd(), 8, Access::REMOTE_ATOMIC).unwrap();
    let sink = || Buffer::new(server.pd(), 8).unwrap();
    let previous = |work| server.run(work).buffer().unwrap().to_vec();

    assert_eq!(previous(Work::fetch_add(sink(), counter.remote(), 5)), 0_u64.to_ne_bytes());
    assert_eq!(previous(Work::compare_swap(sink(), counter.remote(), 5, 9)), 5_u64.to_ne_bytes());
    assert_eq!(contents(&counter), 9_u64.to_ne_bytes());
}

fn a_client_that_serves_no_reads_refuses_them(fabric: Fabric) {
    let server = Server::new(fabric.v4(0));
    let offer = Params::new().read_depths(ReadDepths::new(1, 0));
    let pair = Pair::join(&server, Client::new(server.address), offer, Params::new());
    let (write, read, atomic) = (2, 4, 8);
    let granted = |end: &End| end.queues.qp.query().unwrap().access_flags & (write | read | atomic);
    assert_eq!(granted(&pair.client), write);
    assert_eq!(granted(&pair.server), write | read | atomic);
}

fn connections_share_a_receive_queue(fabric: Fabric) {
    let server = Server::new(fabric.v4(0));
    let (pd, builder) = Queues::builder(&server.listener);
    let shared = SharedReceiveQueue::new(&pd, 4).unwrap();
    for buffer in Buffer::many(&pd, 3, 16).unwrap() {
        shared.post_receive(0, buffer).unwrap();
    }
    shared.arm(2).unwrap();
    let builder = builder.shared_receive_queue(&shared);

    let pairs = [(); 2].map(|()| {
        let dialling = Dialling::new(Client::new(server.address), Params::new());
        let mut queues = Queues::from(builder.clone());
        let id = server.request().accept(&mut queues, &Params::new()).unwrap();
        Pair::finish(&server.channel, End { id, queues }, dialling)
    });
    for pair in &pairs {
        // iWARP's handshake has no such field.
        assert_eq!(pair.response.peer_params().unwrap().has_shared_receive_queue, !fabric.is_iwarp());
        pair.exchange();
    }
    let event = pd.device().next_event_timeout(PATIENCE).unwrap();
    assert_eq!((event.kind(), event.key()), (AsyncEventKind::SharedQueueLimitReached, Some(shared.key())));
}
