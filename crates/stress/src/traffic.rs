//! Every kind of traffic, in mixed sizes, with bytes that show their own offset, over a link with delay and loss.

use std::io::{Read, Write};
use std::net::Shutdown;
use std::ops::Range;
use std::thread;

use testkit::{Fabric, PATIENCE, Rng, assert_offsets, mixed_pieces, offsets};
use ucma::net::{Config, Connection, Listener, Stream, StreamListener};
use ucma::verbs::{Access, Buffer, Region, Work};

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// The link to use, in the words of `tc netem`.
pub const LINK: &str = "delay 2ms loss 0.05%";

/// Moves `total` bytes in each way.
pub fn check(fabric: Fabric, total: usize, rng: &mut Rng) {
    let config = Config::new().io_timeout(PATIENCE).close_timeout(PATIENCE);
    let listener = Listener::bind_with(fabric.v4(0), &config).unwrap();
    let (client, server) = thread::scope(|scope| {
        let server = scope.spawn(|| listener.accept().unwrap());
        (Connection::connect_with(listener.local_addr(), &config).unwrap(), server.join().unwrap())
    });
    let listener = StreamListener::bind_with(fabric.v4(0), &config).unwrap();
    let streams = (Stream::connect_with(listener.local_addr(), &config).unwrap(), listener.accept().unwrap());

    let (pieces, salt) = (&mixed_pieces(rng, total, 100_000), rng.u64(..1 << 20));
    thread::scope(|scope| {
        for (salt, from, to) in [(salt, &client, &server), (salt + 1, &server, &client)] {
            scope.spawn(move || send(from, salt, pieces).unwrap());
            scope.spawn(move || {
                pieces.iter().for_each(|piece| {
                    assert!(*to.recv().unwrap() == offsets(salt, piece.clone()), "a message differs")
                })
            });
        }
        for (salt, mut from, mut to) in
            [(salt + 2, &streams.0, &streams.1), (salt + 3, &streams.1, &streams.0)]
        {
            scope.spawn(move || {
                pieces.iter().for_each(|piece| from.write_all(&offsets(salt, piece.clone())).unwrap());
                from.shutdown(Shutdown::Write).unwrap();
            });
            scope.spawn(move || {
                let mut bytes = Vec::new();
                assert_eq!(to.read_to_end(&mut bytes).unwrap(), total);
                assert_offsets(salt, 0, &bytes);
            });
        }
        write_and_read_back(&client, &server, salt + 4, pieces).unwrap();
    });
    client.close().and_then(|()| server.close()).unwrap();
}

/// Some go with no copy.
fn send(from: &Connection, salt: u64, pieces: &[Range<usize>]) -> Result {
    for piece in pieces {
        let bytes = offsets(salt, piece.clone());
        if piece.len() % 8 == 0 && piece.len() <= 4096 {
            let buffer =
                Buffer::register(from.protection_domain(), bytes, 4096).map_err(ucma::Error::from)?.remove(0);
            drop(from.start(Work::send(buffer))?);
        } else {
            from.send(&bytes)?;
        }
    }
    Ok(())
}

fn write_and_read_back(
    client: &Connection,
    server: &Connection,
    salt: u64,
    pieces: &[Range<usize>],
) -> Result {
    let total = pieces.last().map_or(0, |piece| piece.end);
    let far = Region::new(server.protection_domain(), total, Access::REMOTE_READ | Access::REMOTE_WRITE)?;
    let near = Region::new(client.protection_domain(), total, Access::READ_SINK)?;
    let places = pieces.iter().map(|piece| Ok((piece.clone(), far.remote().slice(piece.clone())?)));
    let (copied, direct): (Vec<_>, Vec<_>) =
        places.collect::<Result<Vec<_>>>()?.into_iter().partition(|(piece, _)| piece.len() % 4 == 0);

    let mut back = vec![0; total];
    near.write_at(0, &offsets(salt, 0..total))?;
    client.write_ranges(&near, &direct, PATIENCE)?;
    // A source that was still being read would now send zeros.
    near.write_at(0, &back)?;
    copied.iter().try_for_each(|(piece, to)| client.write(&offsets(salt, piece.clone()), *to))?;
    client.read_ranges(&near, &direct, PATIENCE)?;
    near.read_at(0, &mut back)?;
    copied.iter().try_for_each(|(piece, from)| client.read(&mut back[piece.clone()], *from))?;
    assert_offsets(salt, 0, &back);
    Ok(())
}
