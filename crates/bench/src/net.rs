//! Setting up connections on `net`.

use std::thread;
use std::time::Duration;

use ucma::net::{Config, Connection, Listener, Pool};
use ucma::verbs::Device;
use ucma::{Address, ErrorKind};

use crate::figures::ROUNDS;
use crate::pair::Host;
use crate::{Figures, Result};

/// Longer than a queue pair rests, with the default acknowledgement timeout.
const REST: Duration = Duration::from_secs(3);

/// Waves of `in_flight` connections from a warm pool. Each round ends when all is back in the pool.
pub fn pool(local: Address, in_flight: usize, count: usize, receives: usize) -> Result<Figures> {
    let pool = Pool::new(2 * count);
    let config = Config::new().local_addr(local).receive_buffers(receives as u32, 4096).pool(&pool);
    pool.warm_up(&config, &device(local)?, 2 * count)?;
    let listener = Listener::bind_with(local, &config)?;
    let serve = || -> Result {
        let wave = (0..in_flight).map(|_| listener.accept()).collect::<ucma::Result<Vec<_>>>()?;
        wave.into_iter().try_for_each(await_disconnect)
    };
    let dial = || connect_all(&listener, &config, in_flight, in_flight).map(drop);
    let round = || -> Result {
        let waves = 0..count / in_flight;
        thread::scope(|scope| {
            let server = scope.spawn(|| waves.clone().try_for_each(|_| serve()));
            waves.clone().try_for_each(|_| dial()).inspect_err(|_| listener.shutdown())?;
            server.join().expect("the server panicked")
        })?;
        while pool.len() < 2 * count {
            thread::yield_now();
        }
        Ok(())
    };
    let mut figures = Figures::default();
    round()?;
    for _ in 0..ROUNDS {
        thread::sleep(REST);
        // The library's threads have ended meanwhile, and starting them again is part of the time.
        figures.time(count, round)?;
    }
    Ok(figures)
}

/// The time until `count` clients are connected, to as many servers as there are clients at a time.
pub fn connect_many(local: Address, parallelism: usize, count: usize) -> Result<Figures> {
    let config = Config::new().local_addr(local).receive_buffers(0, 0);
    let _open = device(local)?;
    serving(&Listener::bind_with(local, &config)?, parallelism, |listener| {
        Figures::of_once(count, || connect_all(listener, &config, count, parallelism))
    })
}

/// Runs `clients` while `threads` threads accept and hold connections.
pub fn serving<T>(listener: &Listener, threads: usize, clients: impl FnOnce(&Listener) -> T) -> T {
    thread::scope(|scope| {
        let serve = || std::iter::from_fn(|| listener.accept().ok()).collect::<Vec<_>>();
        let _servers: Vec<_> = (0..threads).map(|_| scope.spawn(serve)).collect();
        let outcome = clients(listener);
        listener.shutdown();
        outcome
    })
}

pub fn connect_all(
    listener: &Listener,
    config: &Config,
    count: usize,
    parallelism: usize,
) -> Result<Vec<Connection>> {
    let outcomes = Connection::connect_many(vec![listener.local_addr(); count], config, parallelism);
    Ok(outcomes.into_iter().collect::<ucma::Result<_>>()?)
}

fn await_disconnect(connection: Connection) -> Result {
    match connection.recv() {
        Err(error) if error.kind() == ErrorKind::Disconnected => Ok(()),
        outcome => Err(format!("the client should have disconnected: {outcome:?}").into()),
    }
}

fn device(local: Address) -> Result<Device> {
    Ok(Host::new(local)?.pd.device().clone())
}
