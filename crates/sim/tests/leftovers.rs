//! What killed processes cost. It has a program to itself, because it counts for the whole of one.

use std::fs;

use ucma::net::Connection;
use ucma::net::tokio::Listener;
use ucma::verbs::{Access, Region};
use ucma_sim::Simulation;

const LEN: usize = 1 << 20;

#[tokio::main(flavor = "current_thread")]
async fn server() -> ucma::Result<()> {
    let connection = Listener::bind("0.0.0.0:7471").await?.accept().await?;
    let region = Region::new(connection.protection_domain(), LEN, Access::REMOTE_WRITE)?;
    (0..LEN).step_by(4096).try_for_each(|at| region.write_at(at, &[1]))?;
    connection.send(b"ready").await?;
    connection.closed().await
}

/// The open descriptors, the mappings and the resident bytes.
fn usage() -> [usize; 3] {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let resident = status.lines().find_map(|line| line.strip_prefix("RssAnon:")?.strip_suffix("kB")).unwrap();
    let mappings = fs::read_to_string("/proc/self/maps").unwrap().lines().count();
    [
        fs::read_dir("/proc/self/fd").unwrap().count(),
        mappings,
        resident.trim().parse::<usize>().unwrap() << 10,
    ]
}

#[test]
fn killed_processes_give_back_their_descriptors_and_registered_memory() {
    const SEEDS: usize = 100;
    let run = |seeds| {
        Simulation::new().seeds(seeds).run(|fabric| {
            let server = fabric.host("server").spawn(server);
            let client = Connection::connect("server:7471").unwrap();
            client.recv().unwrap();
            // The others still run at the end.
            if fabric.seed() % 2 == 0 {
                server.kill();
            } else {
                server.freeze();
            }
        });
        usage()
    };
    let (before, after) = (run(0..2), run(0..SEEDS as u64));
    let [descriptors, mappings, bytes] = [0, 1, 2].map(|at| after[at].saturating_sub(before[at]));
    assert_eq!(descriptors, 0);
    assert!(mappings < SEEDS * 10 && bytes < SEEDS * LEN / 4, "{mappings} mappings and {bytes} bytes");
}
