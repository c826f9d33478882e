//! Listeners, connections and byte streams under `futures` and `tokio_util`.

use futures_util::{SinkExt, StreamExt, TryStreamExt, stream};
use testkit::{Fabric, ScratchDevice, on_both, on_roce};
use tokio_util::codec::{Framed, LinesCodec};
use ucma::ErrorKind;
use ucma::net::tokio::{Connection, Listener, Stream, StreamListener};
use ucma::net::{Config, Protocol};

on_both!(messages_are_forwarded_to_their_end, lines_pass_through_a_codec);
on_roce!(closing_a_plain_sink_closes_the_connection);
on_roce!(guest: a_removed_device_ends_the_streams);

async fn pair(fabric: Fabric, config: &Config) -> (Connection, Connection) {
    let listener = Listener::bind_with(fabric.v4(0), config).await.unwrap();
    let address = listener.local_addr();
    let mut incoming = listener.into_incoming();
    let (client, server) = tokio::join!(Connection::connect_with(address, config), incoming.next());
    (client.unwrap(), server.unwrap().unwrap())
}

/// More is sent than the peer holds unread, so each sink has to wait.
#[tokio::main(flavor = "current_thread")]
async fn messages_are_forwarded_to_their_end(fabric: Fabric) {
    let (client, server) = pair(fabric, &Config::new().max_unread(64 << 10)).await;
    let (sink, stream) = server.into_messages().split();
    let echo = tokio::spawn(stream.forward(sink));

    let sent: Vec<_> = (0..100_u8).map(|number| vec![number; usize::from(number) * 100]).collect();
    let (sink, stream) = client.into_messages().split();
    let sending = stream::iter(sent.clone()).map(Ok).forward(sink);
    let receiving = stream.map_ok(|message| message.to_vec()).try_collect::<Vec<_>>();
    let ((), echoed) = tokio::try_join!(sending, receiving).unwrap();
    assert!(echoed == sent);
    echo.await.unwrap().unwrap();
}

#[tokio::main(flavor = "current_thread")]
async fn closing_a_plain_sink_closes_the_connection(fabric: Fabric) {
    let (client, server) = pair(fabric, &Config::new().protocol(Protocol::Plain)).await;
    let mut client = client.into_messages();
    client.feed("last").await.unwrap();
    client.close().await.unwrap();
    client.close().await.unwrap();

    let mut server = server.into_messages::<Vec<u8>>();
    assert_eq!(&*server.next().await.unwrap().unwrap(), b"last");
    assert!(server.next().await.is_none() && server.next().await.is_none());
}

#[tokio::main(flavor = "current_thread")]
async fn lines_pass_through_a_codec(fabric: Fabric) {
    let listener = StreamListener::bind(fabric.v4(0)).await.unwrap();
    let address = listener.local_addr();
    let mut incoming = listener.into_incoming();
    let (client, server) = tokio::join!(Stream::connect(address), incoming.next());

    let mut client = Framed::new(client.unwrap(), LinesCodec::new());
    client.send("one").await.unwrap();
    client.send("two").await.unwrap();
    SinkExt::<&str>::close(&mut client).await.unwrap();
    let lines: Vec<_> = Framed::new(server.unwrap().unwrap(), LinesCodec::new()).try_collect().await.unwrap();
    assert_eq!(lines, ["one", "two"]);
}

#[tokio::main(flavor = "current_thread")]
async fn a_removed_device_ends_the_streams(fabric: Fabric) {
    let device = ScratchDevice::new(fabric.transport);
    let incoming = Listener::bind(device.fabric().v4(0)).await.unwrap().into_incoming();
    let (client, server) = pair(device.fabric(), &Config::new()).await;
    let removal = tokio::task::spawn_blocking(move || device.delete());

    let [client, server] = [client, server].map(|end| end.into_messages::<Vec<u8>>().collect::<Vec<_>>());
    let (accepted, client, server) = tokio::join!(incoming.collect::<Vec<_>>(), client, server);
    assert!(
        matches!(&accepted[..], [Err(error)] if error.kind() == ErrorKind::DeviceRemoved),
        "{accepted:?}"
    );
    assert!(matches!((&client[..], &server[..]), ([Err(_)], [Err(_)])), "{client:?} {server:?}");
    removal.await.unwrap();
}
