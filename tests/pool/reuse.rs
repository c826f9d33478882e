//! What a pool keeps, and when it hands that out.

use std::time::Duration;

use testkit::{Fabric, Resources, eventually_eq, on_both, on_roce};
use ucma::Result;
use ucma::net::{Listener, Pool};
use ucma::verbs::Device;

use crate::setup::{ManualServer, config, connect};

on_both!(a_warm_pool_serves_both_ends_and_gets_all_back, it_keeps_to_its_capacity_and_to_each_shape);
on_roce!(
    an_unanswered_disconnect_leaves_nothing_to_reuse,
    what_is_idle_expires_down_to_what_was_warmed_up,
    what_was_out_during_a_clear_stays_out,
);
on_both!(guest: it_lets_go_of_a_device_that_is_being_removed);

fn a_warm_pool_serves_both_ends_and_gets_all_back(fabric: Fabric) -> Result<()> {
    let pool = Pool::new(8);
    let config = config(fabric).pool(&pool);
    pool.warm_up(&config, &Device::open_by_name(fabric.device)?, 2)?;
    let warm = Resources::current();
    // An open Soft-iWARP device has a completion queue of its own.
    let cqs = warm.cqs - usize::from(fabric.device.starts_with("siw"));
    // On iWARP each end also has a region for probes.
    let mrs = if fabric.is_iwarp() { 4 } else { 2 };
    assert_eq!((pool.len(), warm.qps, cqs, warm.mrs, warm.pds), (2, 2, 2, mrs, 2));

    let listener = Listener::bind_with(fabric.v4(0), &config)?;
    let (client, server) = connect(&listener, &config)?;
    client.send(&[7; 4096])?;
    assert_eq!(*server.recv()?, [7; 4096]);
    assert_eq!((pool.len(), Resources::current()), (0, Resources { cm_ids: 3, ..warm }));

    drop((client, server, listener));
    eventually_eq(|| pool.len(), 2);
    assert_eq!(Resources::current(), Resources { qps: if fabric.is_iwarp() { 0 } else { 2 }, ..warm });
    pool.clear();
    eventually_eq(Resources::current, Resources::default());
    Ok(())
}

fn it_keeps_to_its_capacity_and_to_each_shape(fabric: Fabric) -> Result<()> {
    let pool = Pool::new(3);
    let small = config(fabric).pool(&pool).receive_buffers(4, 64);
    pool.warm_up(&small, &Device::open_by_name(fabric.device)?, 100)?;
    assert_eq!(pool.len(), 3);

    let large = small.receive_buffers(4, 8192);
    let (client, server) = connect(&Listener::bind_with(fabric.v4(0), &large)?, &large)?;
    client.send(&[7; 8192])?;
    assert_eq!((server.recv()?.len(), pool.len()), (8192, 3));
    client.close()?;
    server.close()?;
    assert_eq!((pool.len(), Resources::current().qps), (3, 3));
    Ok(())
}

fn an_unanswered_disconnect_leaves_nothing_to_reuse(fabric: Fabric) -> Result<()> {
    let (pool, mut server) = (Pool::new(8), ManualServer::new(fabric)?);
    let config = config(fabric).pool(&pool).close_timeout(Duration::from_millis(100));
    let (closed, dropped) = (server.connect(&config)?, server.connect(&config)?);
    closed.client.close()?;
    drop(dropped.client);
    eventually_eq(|| Resources::current().qps, 2);
    assert!(pool.is_empty());
    Ok(())
}

fn what_is_idle_expires_down_to_what_was_warmed_up(fabric: Fabric) -> Result<()> {
    let pool = Pool::new(8);
    let config = config(fabric).pool(&pool).ack_timeout(testkit::ack_timeout(14));
    pool.warm_up(&config, &Device::open_by_name(fabric.device)?, 1)?;
    let (client, server) = connect(&Listener::bind_with(fabric.v4(0), &config)?, &config)?;
    client.close().and(server.close())?;
    assert_eq!(pool.len(), 2);
    pool.set_idle_timeout(Duration::ZERO);
    eventually_eq(|| (pool.len(), Resources::current().qps), (1, 1));
    Ok(())
}

fn what_was_out_during_a_clear_stays_out(fabric: Fabric) -> Result<()> {
    let pool = Pool::new(8);
    let config = config(fabric).pool(&pool);
    let (client, server) = connect(&Listener::bind_with(fabric.v4(0), &config)?, &config)?;
    pool.clear();
    client.close().and(server.close())?;
    assert_eq!((pool.len(), Resources::current().qps), (0, 0));
    Ok(())
}

fn it_lets_go_of_a_device_that_is_being_removed(fabric: Fabric) -> Result<()> {
    let (scratch, pool) = (testkit::ScratchDevice::new(fabric.transport), Pool::new(8));
    let device = Device::open_by_name(scratch.fabric().device)?;
    pool.protection_domain(&device)?;
    pool.warm_up(&config(fabric), &device, 2)?;
    drop(device);
    scratch.delete();
    eventually_eq(|| pool.len(), 0);
    Ok(())
}
