//! Messages one way, through each interface. A round ends when the server has said that it has them all.

use std::io::{Read, Write};
use std::thread;
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use ucma::net::{self, Config, Connection, Protocol};
use ucma::{Address, ErrorKind};

use crate::figures::ROUNDS;
use crate::messages::{connect, connect_with, converse};
use crate::{Figures, Result, items};

pub fn through(interface: &str, local: Address, size: usize, count: usize) -> Result<Figures> {
    let message = vec![1; size];
    let send = |client: &Connection, count| (0..count).try_for_each(|_| client.send(&message));
    let ask = |client: &Connection| Ok(send(client, count).and_then(|()| client.recv()).map(drop)?);
    let answer = |server: &Connection| {
        let mut message = Vec::new();
        for _ in 0..count {
            server.recv_into(&mut message)?;
            assert_eq!(message.len(), size);
        }
        Ok(server.send(&[])?)
    };
    match interface {
        "blocking" => converse(&connect(local)?, count, ask, answer),
        "shared" => {
            let config = Config::new().shared_queues(true).protocol(Protocol::Ucma);
            converse(&connect_with(local, config)?, count, ask, answer)
        }
        "halves" => {
            let (client, server) = connect(local)?;
            let ((sender, asker), (answerer, receiver)) = (client.into_split(), server.into_split());
            let ask = |_: &()| {
                Ok((0..count)
                    .try_for_each(|_| sender.send(&message))
                    .and_then(|()| asker.recv())
                    .map(drop)?)
            };
            let answer = |_: &()| {
                Ok((0..count)
                    .try_for_each(|_| receiver.recv().map(drop))
                    .and_then(|()| answerer.send(&[]))?)
            };
            converse(&((), ()), count, ask, answer)
        }
        "threads" => {
            let ask = |client: &Connection| {
                thread::scope(|scope| {
                    let senders =
                        [0, 1, 2, 3].map(|index| scope.spawn(move || send(client, (count + index) / 4)));
                    senders.into_iter().try_for_each(|sender| sender.join().expect("a sender panicked"))
                })?;
                Ok(client.recv().map(drop)?)
            };
            converse(&connect(local)?, count, ask, answer)
        }
        "poll" => with_descriptors(local, &message, count),
        "tokio" => with_tokio(local, &message, count),
        "stream" => {
            let ask = |mut client: &net::Stream| {
                Ok((0..count)
                    .try_for_each(|_| client.write_all(&message))
                    .and_then(|()| client.read_exact(&mut [0]))?)
            };
            let answer = |mut server: &net::Stream| {
                let mut piece = vec![0; size];
                Ok((0..count)
                    .try_for_each(|_| server.read_exact(&mut piece))
                    .and_then(|()| server.write_all(&[0]))?)
            };
            converse(&items::connect_streams(local)?, count, ask, answer)
        }
        _ => Err(format!("there is no interface {interface:?}").into()),
    }
}

fn with_descriptors(local: Address, message: &[u8], count: usize) -> Result<Figures> {
    let wait = |end: &Connection| {
        Ok::<_, Box<dyn std::error::Error + Send + Sync>>(poll(
            &mut [PollFd::new(end.poll_fd()?, PollFlags::POLLIN)],
            PollTimeout::NONE,
        )?)
    };
    let receive = |end: &Connection| -> Result {
        while end.try_recv()?.is_none() {
            wait(end)?;
        }
        Ok(())
    };
    let ask = |client: &Connection| {
        for _ in 0..count {
            while let Err(error) = client.try_send(message) {
                if error.kind() != ErrorKind::QueueFull {
                    return Err(error.into());
                }
                wait(client)?;
                client.try_recv()?;
            }
        }
        Ok(client.recv().map(drop)?)
    };
    let answer = |server: &Connection| {
        (0..count).try_for_each(|_| receive(server)).and_then(|()| Ok(server.send(&[])?))
    };
    converse(&connect(local)?, count, ask, answer)
}

fn with_tokio(local: Address, message: &[u8], count: usize) -> Result<Figures> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build()?;
    let listener = runtime.block_on(net::tokio::Listener::bind(local))?;
    let address = listener.local_addr();
    runtime.spawn(async move {
        let server = listener.accept().await?;
        for _ in 0..=ROUNDS {
            for _ in 0..count {
                server.recv().await?;
            }
            server.send(&[]).await?;
        }
        server.closed().await
    });
    let config = Config::new().local_addr(local);
    let client = runtime.block_on(net::tokio::Connection::connect_with(address, &config))?;
    let round = async || {
        for _ in 0..count {
            client.send(message).await?;
        }
        Ok(client.recv().await.map(drop)?)
    };
    Figures::of_rounds(count, || runtime.block_on(round()))
}

/// The microseconds from the return of a burst's last send to that message's arrival, while the sender sleeps.
pub fn tail(local: Address, size: usize, count: usize) -> Result<Figures> {
    let ((client, server), message, mut figures) = (connect(local)?, vec![1; size], Figures::default());
    for _ in 0..ROUNDS {
        let (left, arrived) = thread::scope(|scope| -> Result<_> {
            let reader =
                scope.spawn(|| (0..count).try_for_each(|_| server.recv().map(drop)).map(|()| Instant::now()));
            (0..count).try_for_each(|_| client.send(&message))?;
            let left = Instant::now();
            thread::sleep(Duration::from_secs(1));
            Ok((left, reader.join().expect("the reader panicked")?))
        })?;
        figures.add("time", (arrived - left).as_secs_f64() * 1e6);
    }
    Ok(figures)
}
