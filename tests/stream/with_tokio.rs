//! The async twins.

use std::io::ErrorKind;
use std::time::{Duration, Instant};

use testkit::{Fabric, PATIENCE, Resources, Rng, eventually_eq, on_both, on_roce, rng};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::runtime::Builder;
use tokio::time::{sleep, timeout};
use ucma::net::Config;
use ucma::net::tokio::{ReadHalf, Stream, StreamListener, WriteHalf};

use crate::pair::{config, random_bytes};
use crate::seeded::{random_config, random_size};

on_both!(halves_echo_despite_cancelled_calls, a_drop_flushes_in_the_background);
on_roce!(readiness_and_peeking, a_wait_ends_at_the_configured_timeout, a_cancelled_call_leaves_no_deadline);

fn run(mut builder: Builder, test: impl Future<Output = ()>) {
    builder.enable_all().build().unwrap().block_on(async { timeout(PATIENCE, test).await.unwrap() });
}

async fn pair(fabric: Fabric, config: &Config) -> (Stream, Stream) {
    let listener = StreamListener::bind_with(fabric.v4(0), config).await.unwrap();
    assert!(timeout(Duration::from_millis(1), listener.accept()).await.is_err());
    let client = Stream::connect_with(listener.local_addr(), config).await.unwrap();
    (client, listener.accept().await.unwrap())
}

async fn write_impatiently(mut writer: WriteHalf, bytes: Vec<u8>, mut rng: Rng) {
    let mut rest = &bytes[..];
    while !rest.is_empty() {
        let piece = &rest[..random_size(&mut rng).min(rest.len())];
        if let Ok(len) = timeout(Duration::from_millis(rng.u64(..200).pow(2)), writer.write(piece)).await {
            rest = &rest[len.unwrap()..];
        }
    }
    writer.shutdown().await.unwrap();
}

async fn read_impatiently(mut reader: ReadHalf, mut rng: Rng) -> Vec<u8> {
    let (mut bytes, mut piece) = (Vec::new(), vec![0; 1 << 17]);
    loop {
        let read = reader.read(&mut piece[..random_size(&mut rng)]);
        match timeout(Duration::from_millis(rng.u64(..3)), read).await.map(Result::unwrap) {
            Ok(0) => return bytes,
            Ok(len) => bytes.extend_from_slice(&piece[..len]),
            Err(_) => {}
        }
    }
}

fn halves_echo_despite_cancelled_calls(fabric: Fabric) {
    let mut rng = rng();
    for builder in [Builder::new_current_thread(), Builder::new_multi_thread()] {
        run(builder, async {
            let (client, server) = pair(fabric, &random_config(&mut rng)).await;
            let (mut from, mut to) = server.into_split();
            let echo = tokio::spawn(async move { tokio::io::copy(&mut from, &mut to).await.unwrap() });
            let (bytes, (reader, writer)) = (random_bytes(&mut rng, 400_000), client.into_split());
            let writer = tokio::spawn(write_impatiently(writer, bytes.clone(), rng.fork()));
            assert!(read_impatiently(reader, rng.fork()).await == bytes, "wrong bytes arrived");
            writer.await.unwrap();
            assert_eq!(echo.await.unwrap(), 400_000);
        });
    }
}

fn a_drop_flushes_in_the_background(fabric: Fabric) {
    run(Builder::new_current_thread(), async {
        let (mut client, mut server) = pair(fabric, &config()).await;
        let (bytes, mut arrived) = (random_bytes(&mut rng(), 60_000), Vec::new());
        server.write_all(&bytes).await.unwrap();
        drop(server);
        client.read_to_end(&mut arrived).await.unwrap();
        assert!(arrived == bytes, "wrong bytes arrived");
        client.close().await.unwrap();
    });
    eventually_eq(Resources::current, Resources::default());
}

fn readiness_and_peeking(fabric: Fabric) {
    run(Builder::new_current_thread(), async {
        let (client, server) = pair(fabric, &config()).await;
        let mut bytes = [0; 8];
        assert_eq!(client.try_read(&mut bytes).unwrap_err().kind(), ErrorKind::WouldBlock);
        server.writable().await.unwrap();
        assert_eq!(server.try_write(b"hi").unwrap(), 2);
        client.readable().await.unwrap();
        assert_eq!(client.peek(&mut bytes).await.unwrap(), 2);
        assert_eq!((client.try_read(&mut bytes).unwrap(), &bytes[..2]), (2, &b"hi"[..]));
    });
}

fn a_wait_ends_at_the_configured_timeout(fabric: Fabric) {
    run(Builder::new_current_thread(), async {
        let brief = config().io_timeout(Duration::from_millis(100)).stream_buffers(4096, 4096);
        let (mut client, mut server) = pair(fabric, &brief).await;
        assert_eq!(client.read(&mut [0]).await.unwrap_err().kind(), ErrorKind::TimedOut);
        assert_eq!(client.readable().await.unwrap_err().kind(), ErrorKind::TimedOut);
        assert_eq!(client.write_all(&[7; 20_000]).await.unwrap_err().kind(), ErrorKind::TimedOut);
        assert_eq!(server.read_u8().await.unwrap(), 7);
    });
}

fn a_cancelled_call_leaves_no_deadline(fabric: Fabric) {
    const LIMIT: Duration = Duration::from_millis(800);
    run(Builder::new_current_thread(), async {
        let (mut client, _server) =
            pair(fabric, &config().io_timeout(LIMIT).stream_buffers(4096, 4096)).await;
        assert_eq!(client.write_all(&[7; 20_000]).await.unwrap_err().kind(), ErrorKind::TimedOut);
        // The next call comes just before the cancelled one's deadline, or after it.
        for pause in [LIMIT * 3 / 4, LIMIT * 5 / 4] {
            for is_read in [true, false] {
                let mut call =
                    async || if is_read { client.read(&mut [0]).await } else { client.write(&[7]).await };
                assert!(timeout(Duration::from_millis(1), call()).await.is_err());
                sleep(pause).await;
                let start = Instant::now();
                assert_eq!(call().await.unwrap_err().kind(), ErrorKind::TimedOut);
                assert!(start.elapsed() >= LIMIT, "it timed out after {:?}", start.elapsed());
            }
        }
    });
}
