//! Setting up connections on `net`.

use std::thread;

use ucma::net::{Config, Connection, Listener, Pool};
use ucma::verbs::Device;
use ucma::{Address, ErrorKind};

use crate::figures::ROUNDS;
use crate::pair::Host;
use crate::{Figures, Result};

/// Waves of `in_flight` connections from a warm pool. Each round ends when all is back in the pool.
pub fn pool(local: Address, config: Config, in_flight: usize, count: usize) -> Result<Figures> {
    // Enough that none has to wait out its rest.
    let size = 2 * count * (1 + ROUNDS);
    let pool = Pool::new(size);
    let config = config.local_addr(local).pool(&pool);
    pool.warm_up(&config, &device(local)?, size)?;
    let listener = Listener::bind_with(local, &config)?;
    let serve = || -> Result {
        let wave = (0..in_flight).map(|_| listener.accept()).collect::<ucma::Result<Vec<_>>>()?;
        wave.into_iter().try_for_each(await_disconnect)
    };
    let dial = || connect_all(&listener, &config, in_flight, in_flight).map(drop);
    Figures::of_rounds(count, || {
        let waves = 0..count / in_flight;
        thread::scope(|scope| {
            let server = scope.spawn(|| waves.clone().try_for_each(|_| serve()));
            waves.clone().try_for_each(|_| dial()).inspect_err(|_| listener.shutdown())?;
            server.join().expect("the server panicked")
        })?;
        while pool.len() < size {
            thread::yield_now();
        }
        Ok(())
    })
}

/// The time until `count` clients are connected, to as many servers as there are clients at a time.
pub fn connect_many(local: Address, parallelism: usize, count: usize) -> Result<Figures> {
    let config = Config::new().local_addr(local).receive_buffers(0, 0);
    serving(&Listener::bind_with(local, &config)?, parallelism, |listener| {
        let _warm_up = connect_all(listener, &config, 1, 1)?;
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
