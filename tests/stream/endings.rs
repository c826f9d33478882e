//! Half a job never passes for the whole.

use std::io::{ErrorKind, Read, Write};
use std::{panic, thread};

use testkit::{Fabric, offsets, on_both};
use tokio::io::AsyncWriteExt;
use ucma::net::StreamListener;

use crate::pair::{config, pair, read_out};

on_both!(a_panic_gives_the_bytes_and_then_a_reset, so_does_a_task_that_panics, an_abort_resets_the_peer);

fn panic_quietly() -> ! {
    panic::resume_unwind(Box::new(()))
}

fn a_panic_gives_the_bytes_and_then_a_reset(fabric: Fabric) {
    for handle in ["the stream", "a clone", "the half that writes"] {
        let ((client, server), bytes) = (pair(fabric), offsets(1, 0..50_000));
        let (mut writer, mut clone, mut reader): (Box<dyn Write + Send>, _, _) = match handle {
            "the stream" => (Box::new(client), None, None),
            "a clone" => (Box::new(client.try_clone().unwrap()), Some(client), None),
            _ => {
                let (reader, writer) = client.into_split();
                (Box::new(writer), None, Some(reader))
            }
        };
        thread::scope(|scope| {
            let half_done = scope.spawn(|| {
                bytes.chunks(50).for_each(|piece| writer.write_all(piece).unwrap());
                let _writer = writer;
                panic_quietly()
            });
            assert!(half_done.join().is_err());
        });
        clone.take();
        assert!(read_out(server) == (bytes, Err(ErrorKind::ConnectionReset)), "{handle}");
        assert!(reader.as_mut().is_none_or(|reader| reader.read(&mut [0]).is_err()));
    }
}

fn so_does_a_task_that_panics(fabric: Fabric) {
    let listener = StreamListener::bind_with(fabric.v4(0), &config()).unwrap();
    let (address, runtime) = (listener.local_addr(), tokio::runtime::Runtime::new().unwrap());
    for splits in [false, true] {
        let half_done = runtime.spawn(async move {
            let mut stream = ucma::net::tokio::Stream::connect_with(address, &config()).await.unwrap();
            stream.write_all(b"first of two").await.unwrap();
            let _writer = if splits { Ok(stream.into_split().1) } else { Err(stream) };
            panic_quietly()
        });
        assert!(runtime.block_on(half_done).is_err());
        assert_eq!(
            read_out(listener.accept().unwrap()),
            (b"first of two".into(), Err(ErrorKind::ConnectionReset))
        );
    }
}

fn an_abort_resets_the_peer(fabric: Fabric) {
    let (client, mut server) = pair(fabric);
    let (mut reader, mut writer) = client.into_split();
    writer.write_all(b"so far").unwrap();
    server.read_exact(&mut [0; 6]).unwrap();
    thread::scope(|scope| {
        let waiter = scope.spawn(|| reader.read(&mut [0]).unwrap_err().kind());
        writer.abort();
        assert_eq!(waiter.join().unwrap(), ErrorKind::ConnectionAborted);
    });
    drop((reader, writer));
    assert_eq!(read_out(server), (Vec::new(), Err(ErrorKind::ConnectionReset)));

    let listener = StreamListener::bind_with(fabric.v4(0), &config()).unwrap();
    tokio::runtime::Runtime::new().unwrap().block_on(async {
        let client = ucma::net::tokio::Stream::connect_with(listener.local_addr(), &config()).await.unwrap();
        let server = listener.accept().unwrap();
        let (reader, _writer) = client.into_split();
        reader.abort();
        assert!(read_out(server).1.is_err());
    });
}
