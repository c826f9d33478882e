//! What connections lock on an adapter that also pins its queues, by the kernel's count.

use std::fs;

use nix::sys::resource::{Resource, setrlimit};
use testkit::{Fabric, on_roce, rerun, role, run};
use ucma::Result;
use ucma::net::{Config, Protocol, Stream, StreamListener};

use crate::support::seemingly_contained;
use crate::{connect, imitating, under};

on_roce!(guest: connections_lock_what_the_guide_says, a_backlog_keeps_to_its_budget_in_a_user_namespace);

fn locked_kib() -> usize {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find(|line| line.starts_with("VmPin")).unwrap();
    line.split_whitespace().nth(1).unwrap().parse().unwrap()
}

/// What each end locks of the connection that `make` gives, and that connection.
fn cost<T>(make: impl FnOnce() -> Result<T>) -> Result<(usize, T)> {
    let before = locked_kib();
    let ends = make()?;
    Ok(((locked_kib() - before) / 2, ends))
}

fn connections_lock_what_the_guide_says(fabric: Fabric) -> Result<()> {
    if under(&["mlx5"]).is_none() {
        return Ok(());
    }
    let (plain, shared) = (Config::new(), Config::new().shared_queues(true).protocol(Protocol::Ucma));
    let (default, _ends) = cost(|| connect(fabric, &plain, &plain))?;
    let (first_shared, _ends) = cost(|| connect(fabric, &shared, &shared))?;
    let (next_shared, _ends) = cost(|| connect(fabric, &shared, &shared))?;
    let listener = StreamListener::bind(fabric.v4(0))?;
    let (stream, _ends) = cost(|| Ok((Stream::connect(listener.local_addr())?, listener.accept()?)))?;
    // The two ends are on two devices, and so each has made one.
    let shared_queue = first_shared - next_shared;
    assert_eq!([default, next_shared, shared_queue, stream], [100, 16, 1024, 460]);
    Ok(())
}

/// Its root has the capability to lock memory, for which the kernel cares nothing. A sixteenth of the limit has room for
/// two streams with their queues, or for four without.
fn a_backlog_keeps_to_its_budget_in_a_user_namespace(fabric: Fabric) -> Result<()> {
    const CLIENTS: usize = 4;
    if role().is_none() {
        setrlimit(Resource::RLIMIT_MEMLOCK, 16 << 20, 16 << 20).unwrap();
        run(&mut seemingly_contained(imitating("mlx5", &mut rerun("contained")))).assert_success();
        return Ok(());
    }
    let listener = StreamListener::bind(fabric.v4(0))?;
    let clients = (0..CLIENTS).map(|_| Stream::connect(listener.local_addr())).collect::<Result<Vec<_>>>()?;
    // The later two have the least buffers and queues.
    assert_eq!(locked_kib() - clients.len() * 460, 2 * 460 + 2 * 28);
    Ok(())
}
