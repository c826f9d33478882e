//! Every call in every state that it does not fit: it names the state, and harms nothing.

use testkit::{Fabric, KernelLog, PATIENCE, on_both};
use ucma::ErrorKind;
use ucma::cm::{EventKind, Identifier, Membership, Params, PathRecord, PortSpace, QpState};

use crate::pair::{Dialling, End, Pair, Queues};
use crate::support::*;

on_both!(guest: wrong_calls_fail_and_leave_the_id_usable);

/// Makes each call but those in `fitting`, and expects it to fail and mention `state`.
#[track_caller]
fn refuse_all_but(fabric: Fabric, spare: &mut Queues, id: &Identifier, state: &str, fitting: &str) {
    type Call = fn(&Identifier, &mut Queues, Fabric) -> ucma::Result<()>;
    let calls: [(&str, Call); 19] = [
        ("bind", |id, _, fabric| id.bind(fabric.v4(0))),
        ("listen", |id, _, _| id.listen(1)),
        ("address", |id, _, fabric| id.resolve_addr(None, fabric.v4(7), PATIENCE)),
        ("route", |id, _, _| id.resolve_route(PATIENCE)),
        ("route", |id, _, _| id.set_path(&PathRecord::from_bytes([0; 64]))),
        ("connect", |id, qp, _| id.connect(qp, &Params::new())),
        ("connect", |id, _, _| id.connect_manual(1, &Params::new())),
        ("establish", |id, qp, _| id.establish(qp)),
        ("establish", |id, _, _| id.establish_manual()),
        ("reject", |id, _, _| id.reject(b"")),
        ("reject", |id, _, _| id.reject_ece(b"")),
        ("disconnect", |id, qp, _| id.disconnect(qp)),
        ("notify", |id, _, _| id.notify_established()),
        ("join", |id, _, _| id.join_multicast(([239, 1, 2, 3], 0), Membership::Full)),
        ("reuse", |id, _, _| id.set_reuse_address(false)),
        ("only_v6", |id, _, _| id.set_only_v6(true)),
        ("local", |id, _, _| id.local_addr().map(drop)),
        ("peer", |id, _, _| id.peer_addr().map(drop)),
        ("device", |id, _, _| id.device().map(drop).or(id.qp_attributes(QpState::Init).map(drop))),
    ];
    for (name, call) in calls {
        // On iWARP, notifying does nothing, and may succeed at that.
        if fitting.split(' ').any(|fits| fits == name) || (name == "notify" && fabric.is_iwarp()) {
            continue;
        }
        let Err(error) = call(id, spare, fabric) else { panic!("{name} worked on an id that {state}") };
        assert_says(&error, ErrorKind::InvalidState, &["this needs", state]);
    }
    assert_fails(id.leave_multicast(([239, 1, 2, 3], 0)), ErrorKind::InvalidInput, &["not joined"]);
    assert_eq!(spare.modifies, []);
}

fn wrong_calls_fail_and_leave_the_id_usable(fabric: Fabric) {
    let mut log = KernelLog::mark();
    let mut spare = Queues::unprepared(&Server::new(fabric.v4(0)).listener);
    let mut check = |id: &Identifier, state: &str, fitting: &str| {
        refuse_all_but(fabric, &mut spare, id, state, fitting);
    };
    // Only InfiniBand and RoCE can withdraw from a handshake.
    let withdraw = if fabric.is_iwarp() { "" } else { "reject" };

    let (channel, server_channel) = (channel(), channel());
    let listener = server_channel.create_id(PortSpace::Tcp).unwrap();
    check(&listener, "is neither bound nor resolved", "bind listen address reuse only_v6");
    listener.bind(fabric.v4(0)).unwrap();
    check(&listener, "is bound", "listen address only_v6 local device");
    listener.listen(1).unwrap();
    check(&listener, "is listening", "local device");
    let address = listener.local_addr().unwrap().as_socket_addr().unwrap();
    let server = Server { channel: server_channel, listener, address };

    let id = resolved(&channel, PortSpace::Tcp, address);
    check(&id, "has resolved an address", "route local peer device");
    route(&channel, &id);
    check(&id, "has resolved a route", "connect local peer device");
    let mut dialling = Dialling::new(Client { channel, id }, Params::new());
    let request = server.request();
    check(&dialling.client.id, "is connecting", &format!("{withdraw} disconnect local peer device"));
    check(request.id(), "is an unanswered connect request", "reject disconnect local peer device");

    let mut queues = Queues::new(request.id());
    let child = request.accept(&mut queues, &Params::new()).unwrap();
    check(&child, "is connecting", &format!("{withdraw} notify disconnect local peer device"));
    let response = dialling.response().unwrap();
    let fitting = format!("{withdraw} establish disconnect local peer device");
    check(&dialling.client.id, "has the server's response", &fitting);
    dialling.client.id.establish(&mut dialling.queues).unwrap();
    expect(&server.channel, EventKind::Established);

    let (client, client_channel) =
        (End { id: dialling.client.id, queues: dialling.queues }, dialling.client.channel);
    let mut pair = Pair { client, client_channel, server: End { id: child, queues }, response };
    for end in [&pair.client, &pair.server] {
        check(&end.id, "is connected", "notify disconnect local peer device");
    }
    pair.exchange();

    pair.client.id.disconnect(&mut pair.client.queues).unwrap();
    expect(&server.channel, EventKind::Disconnected);
    check(&pair.server.id, "has failed or been disconnected", "disconnect local peer device");

    let fresh = server.channel.create_id(PortSpace::Tcp).unwrap();
    let outcome = fresh.resolve_addr(Some(fabric.v4(0).into()), fabric.v6(7), PATIENCE);
    assert_fails(outcome, ErrorKind::InvalidInput, &["families"]);
    log.assert_clean();
}
