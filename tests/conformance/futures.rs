//! Every future of `net::tokio` can be spawned. Signatures do not say so, and so neither does `api/ucma.txt`.

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use ucma::Result;
use ucma::net::Config;
use ucma::net::tokio::{Connection, Listener, Stream, StreamListener};
use ucma::verbs::{Buffer, RemoteRegion, Work};

const ADDRESS: &str = "storage-3:7471";

/// The compiler makes the check. The future never runs.
fn can_be_spawned(_: impl Future<Output = Result<()>> + Send + 'static) {}

#[test]
fn those_of_connections_are_send() {
    can_be_spawned(async {
        let (config, remote, mut bytes) = (Config::new(), RemoteRegion::new(0, 1, 0), [0]);
        let listener = Listener::bind(ADDRESS).await?;
        Listener::bind_with(ADDRESS, &config).await?.accept().await?;
        listener.next().await?.accept().await?;
        listener.next().await?.accept_with(&config).await?;
        let names = vec![ADDRESS.to_owned()];
        Connection::connect_many(&names, &config, 2).await;
        Connection::connect_many([ADDRESS], &config, 2).await;
        Connection::connect_with(("storage-3", 7471), &config).await?.close().await?;

        let connection = Connection::connect(ADDRESS).await?;
        let buffer = || Buffer::new(connection.protection_domain(), 1);
        connection.send(&connection.recv().await?).await?;
        connection.write(&bytes, remote).await?;
        connection.read(&mut bytes, remote).await?;
        connection.start(Work::send(&bytes)).await?.wait().await?;
        connection.start_recv(buffer()?)?.wait().await?;
        connection.flush().await?;

        let (sender, receiver) = connection.into_split();
        sender.send(&receiver.recv().await?).await?;
        sender.write(&bytes, remote).await?;
        sender.read(&mut bytes, remote).await?;
        sender.start(Work::send(&bytes)).await?.wait().await?;
        sender.flush().await
    });
}

#[test]
fn those_of_streams_are_send() {
    can_be_spawned(async {
        let (config, mut bytes) = (Config::new(), [0]);
        StreamListener::bind(ADDRESS).await?;
        StreamListener::bind_with(ADDRESS, &config).await?.accept().await?;
        Stream::connect_with(ADDRESS, &config).await?.close().await?;
        let mut stream = Stream::connect(ADDRESS).await?;
        let _ = (stream.readable().await, stream.writable().await, stream.peek(&mut bytes).await);
        let _ = (stream.read(&mut bytes).await, stream.write(&bytes).await, stream.shutdown().await);
        Ok(())
    });
}
