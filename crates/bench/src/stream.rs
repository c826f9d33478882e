//! `Stream`, doing what rdma-core's `rstream` does, and `rstream` itself. Each has a process for either end.

use std::env;
use std::io::{Read, Write};
use std::net::IpAddr;
use std::process::Command;

use testkit::{Child, free_port};
use ucma::net::{Stream, StreamListener};

use crate::figures::ROUNDS;
use crate::{Figures, Result};

/// In each of the `turns`, the client sends `count` pieces of `size` bytes, and then the server does.
#[derive(Clone, Copy)]
pub struct Run {
    pub size: usize,
    pub count: usize,
    pub turns: usize,
}

impl Run {
    /// What precedes the timed part.
    const GREETING: Self = Self { size: 16, count: 1, turns: 1 };

    fn play(self, mut stream: &Stream, piece: &mut [u8], is_client: bool) -> Result {
        let piece = &mut piece[..self.size];
        for is_writing in [is_client, !is_client].into_iter().cycle().take(2 * self.turns) {
            for _ in 0..self.count {
                if is_writing { stream.write_all(piece) } else { stream.read_exact(piece) }?;
            }
        }
        Ok(())
    }
}

/// Gives each round a new server, since `rstream` serves once. The figure is the time for one piece.
fn rounds(
    server: impl Fn(u16) -> Result<Command>,
    client: impl Fn(u16, &mut Figures) -> Result,
) -> Result<Figures> {
    let [mut warm_up, mut figures] = Default::default();
    for round in 0..=ROUNDS {
        let port = free_port();
        let mut server = Child::spawn(&mut server(port)?);
        server.wait_until_listening(port);
        client(port, if round == 0 { &mut warm_up } else { &mut figures })?;
        server.wait().assert_success();
    }
    Ok(figures)
}

pub fn ours(ip: IpAddr, run: Run) -> Result<Figures> {
    let Run { size, count, turns } = run;
    let server = |port| {
        let mut command = Command::new(env::current_exe()?);
        command.args(format!("stream-peer {ip} {port} {size} {count} {turns}").split(' '));
        Ok(command)
    };
    rounds(server, |port, figures| {
        let (stream, mut piece) = (Stream::connect((ip, port))?, vec![0; size.max(Run::GREETING.size)]);
        Run::GREETING.play(&stream, &mut piece, true)?;
        figures.time(2 * count * turns, || run.play(&stream, &mut piece, true))
    })
}

pub fn serve(ip: IpAddr, port: usize, run: Run) -> Result<Figures> {
    let stream = StreamListener::bind((ip, u16::try_from(port)?))?.accept()?;
    let mut piece = vec![0; run.size.max(Run::GREETING.size)];
    Run::GREETING.play(&stream, &mut piece, false)?;
    run.play(&stream, &mut piece, false).map(|()| Figures::default())
}

pub fn stock(ip: IpAddr, Run { size, count, turns }: Run) -> Result<Figures> {
    let rstream = |address_option: &str, port: u16| {
        // Blocking calls, and buffers of 128 KiB: the default of both libraries.
        let options =
            format!("{address_option} {ip} -p {port} -S {size} -C {count} -I {turns} -T b -B 65536");
        let mut command = Command::new("rstream");
        command.args(options.split(' '));
        command
    };
    rounds(
        |port| Ok(rstream("-b", port)),
        |port, figures| {
            let output = rstream("-s", port).output()?;
            let last = str::from_utf8(&output.stdout)?.split_whitespace().last();
            let time = last.and_then(|word| word.parse().ok());
            figures.add("time", time.ok_or_else(|| format!("rstream gave no time: {output:?}"))?);
            Ok(())
        },
    )
}
