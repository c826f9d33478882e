//! What the library makes of single quirks. Each test runs itself again under a profile.

use std::env;
use std::fs::{self, File};
use std::os::unix::fs::FileExt;

use nix::sys::resource::{Resource, setrlimit};
use testkit::{Fabric, PATIENCE, Transport, eventually, on_both, on_iwarp, on_roce};
use ucma::cm::{EventChannel, PeerParams, PortSpace, QpAttributes, QpState, ReadDepths};
use ucma::net::{Config, Pool};
use ucma::verbs::{
    Access, Buffer, CompletionChannel, CompletionQueue, Device, Local, ProtectionDomain, QueuePair,
    QueuePairBuilder, Region, RemoteRegion, Work,
};
use ucma::{ErrorKind, Result};

use crate::{connect, under};

on_roce!(guest: ignored_inline_data_is_not_granted, a_reset_works_or_is_refused);
on_roce!(guest: what_a_device_lacks_is_done_without, a_dma_buf_is_read_and_written);
on_roce!(guest: a_transfer_moves_a_dma_buf, no_work_is_longer_than_the_port_carries);
on_roce!(guest: completions_never_outlive_a_reset);
on_both!(guest: completions_never_outlive_their_queue_pair);
on_iwarp!(guest: read_depths_are_in_our_terms_or_absent, a_lack_of_memory_is_not_taken_for_a_removal);

fn builder(fabric: Fabric) -> Result<QueuePairBuilder> {
    let device = Device::open_by_name(fabric.device)?;
    Ok(QueuePair::builder(&ProtectionDomain::new(&device)?, &CompletionQueue::new(&device, 32)?))
}

fn ignored_inline_data_is_not_granted(fabric: Fabric) -> Result<()> {
    if under(&["mana"]).is_some() {
        assert_eq!(builder(fabric)?.max_inline(64).build()?.max_inline(), 0);
    }
    Ok(())
}

fn a_reset_works_or_is_refused(fabric: Fabric) -> Result<()> {
    let Some(adapter) = under(&["qedr_roce", "irdma_e810_roce"]) else { return Ok(()) };
    let mut qp = builder(fabric)?.build()?;
    let id = EventChannel::open()?.create_id(PortSpace::Tcp)?;
    id.bind(fabric.v4(0))?;
    id.prepare(&qp)?;

    let outcome = qp.reset().map(drop).map_err(|error| error.kind());
    let expected = match &*adapter {
        "qedr_roce" => (Ok(()), QpState::Reset),
        _ => (Err(ErrorKind::Unsupported), QpState::Init),
    };
    assert_eq!((outcome, qp.query()?.state), expected);
    Ok(())
}

fn read_depths_are_in_our_terms_or_absent(fabric: Fabric) -> Result<()> {
    let Some(adapter) = under(&["cxgb4", "irdma_x722", "qedr_iwarp", "erdma"]) else { return Ok(()) };
    let (client, server) =
        connect(fabric, &Config::new().read_depths(ReadDepths::new(5, 2)), &Config::new())?;

    let depths = |peer: PeerParams| (peer.has_read_depths, peer.read_depths);
    let (at_client, at_server) = ((true, ReadDepths::new(5, 2)), (true, ReadDepths::new(2, 5)));
    let absent = (false, ReadDepths::new(0, 0));
    let (client, server) = (depths(client.peer_params()), depths(server.peer_params()));
    match &*adapter {
        "erdma" => assert_eq!((client, server), (absent, absent)),
        // The server cannot see how many reads the client wants, and so serves its default.
        "irdma_x722" => assert_eq!((client, server), ((true, ReadDepths::new(16, 2)), absent)),
        _ => assert_eq!((client, server), (at_client, at_server)),
    }
    Ok(())
}

fn what_a_device_lacks_is_done_without(fabric: Fabric) -> Result<()> {
    if under(&["mana"]).is_some() {
        let device = Device::open_by_name(fabric.device)?;
        CompletionQueue::with_channel(&CompletionChannel::new(&device)?, 8)?.arm_solicited()?;
        let region = Region::new(&ProtectionDomain::new(&device)?, 8, Access::REMOTE_ATOMIC)?;
        assert_eq!(region.len(), 8);
    }
    Ok(())
}

fn a_lack_of_memory_is_not_taken_for_a_removal(fabric: Fabric) -> Result<()> {
    if under(&["erdma"]).is_some() {
        let device = Device::open_by_name(fabric.device)?;
        setrlimit(Resource::RLIMIT_MEMLOCK, 4096, 4096).unwrap();
        let error = CompletionQueue::new(&device, 4096).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::ResourceExhausted, "{error}");
        assert!(error.to_string().contains("ulimit -l"), "{error}");
    }
    Ok(())
}

/// A file stands in for a GPU's memory, so this checks our offsets and keys, and nothing of any GPU.
fn a_dma_buf_is_read_and_written(fabric: Fabric) -> Result<()> {
    const OFFSET: u64 = 4096 + 100;
    if under(&["mlx5"]).is_none() {
        return Ok(());
    }
    let path = env::temp_dir().join("ucma-dma-buf");
    let file = File::options().read(true).write(true).create_new(true).open(&path).unwrap();
    fs::remove_file(path).unwrap();
    file.set_len(16 << 10).unwrap();
    file.write_all_at(b"weights", OFFSET).unwrap();
    let (client, server) = connect(fabric, &Config::new(), &Config::new())?;
    let access = Access::REMOTE_READ | Access::REMOTE_WRITE;
    let region = Region::from_dma_buf(server.protection_domain(), &file, OFFSET, 8000, access)?;

    let mut bytes = [0; 7];
    client.read(&mut bytes, region.remote().slice(..7)?)?;
    assert_eq!(&bytes, b"weights");
    client.write(b"updated", region.remote().slice(7993..)?)?;
    file.read_exact_at(&mut bytes, OFFSET + 7993).unwrap();
    assert_eq!(&bytes, b"updated");

    server.start(Work::send(region.slice(..7)?))?.wait()?;
    assert_eq!(&*client.recv()?, b"weights");
    assert_eq!(region.read_at(0, &mut bytes).unwrap_err().kind(), ErrorKind::Unsupported);

    let pd = server.protection_domain();
    let qp = QueuePair::builder(pd, &CompletionQueue::new(pd.device(), 32)?).receive_ranges(2).build()?;
    let id = EventChannel::open()?.create_id(PortSpace::Tcp)?;
    id.bind(fabric.v4(0))?;
    id.prepare(&qp)?;
    let header = Region::new(pd, 8, Access::NONE)?;
    for sink in [region.slice(..)?, Local::list([header.slice(..)?, region.slice(..)?])] {
        let error = ucma::Error::from(qp.post_receive(0, sink).unwrap_err());
        assert_eq!(error.kind(), ErrorKind::Unsupported, "{error}");
    }
    Ok(())
}

fn no_work_is_longer_than_the_port_carries(fabric: Fabric) -> Result<()> {
    const LEN: u32 = (1 << 30) + 1;
    if under(&["mlx5"]).is_none() {
        return Ok(());
    }
    let (client, _server) = connect(fabric, &Config::new(), &Config::new())?;
    // SAFETY: no registration has that key, so the device would touch nothing.
    let local = || unsafe { Local::from_raw_parts(4096, LEN, 1) };
    let remote = RemoteRegion::new(4096, LEN.into(), 1);
    for work in [Work::write(local(), remote), Work::read(local(), remote)] {
        let error = ucma::Error::from(client.start(work).unwrap_err());
        assert_eq!(error.kind(), ErrorKind::TooLarge, "{error}");
        assert!(error.to_string().contains("1073741824 of one message"), "{error}");
    }
    Ok(())
}

/// The imitation aborts if one is polled. A pool and a shared queue each poll after a destroy.
fn completions_never_outlive_their_queue_pair(fabric: Fabric) -> Result<()> {
    if under(&[if fabric.transport == Transport::Roce { "qedr_roce" } else { "qedr_iwarp" }]).is_none() {
        return Ok(());
    }
    for config in [Config::new().shared_queues(true), Config::new().pool(&Pool::new(2))] {
        let (client, server) = connect(fabric, &config, &config)?;
        let (other, _its_server) = connect(fabric, &config, &config)?;
        client.send(b"set aside")?;
        client.flush()?;
        other.abort();
        assert_eq!(&*server.recv()?, b"set aside");
        client.close()?;
    }

    // Two queue pairs flush a receive each into one queue, and the completion of the one that lives on is kept.
    let (builder, id) = (builder(fabric)?, EventChannel::open()?.create_id(PortSpace::Tcp)?);
    id.bind(fabric.v4(0))?;
    let (gone, kept) = (builder.build()?, builder.build()?);
    for (token, qp) in [(1, &gone), (2, &kept)] {
        id.prepare(qp)?;
        qp.post_receive(token, Region::new(qp.protection_domain(), 8, Access::NONE)?.slice(..)?)?;
        qp.modify(&QpAttributes::state_only(QpState::Error))?;
    }
    drop(gone);
    let mut completions = Vec::new();
    eventually("a receive is flushed", || kept.receive_cq().poll_into(&mut completions, 8).unwrap() > 0);
    assert_eq!(completions.iter().map(|completion| completion.token()).collect::<Vec<_>>(), [2]);
    Ok(())
}

/// The provider would report it with the id of the next connection's first receive. The imitation aborts.
fn completions_never_outlive_a_reset(fabric: Fabric) -> Result<()> {
    if under(&["qedr_roce"]).is_none() {
        return Ok(());
    }
    let pd = ProtectionDomain::new(&Device::open_by_name(fabric.device)?)?;
    let channel = CompletionChannel::new(pd.device())?;
    let cq = CompletionQueue::with_channel(&channel, 32)?;
    let (mut qp, id) =
        (QueuePair::builder(&pd, &cq).build()?, EventChannel::open()?.create_id(PortSpace::Tcp)?);
    id.bind(fabric.v4(0))?;
    id.prepare(&qp)?;
    qp.post_receive(1, Buffer::new(&pd, 8)?)?;
    cq.arm()?;
    qp.modify(&QpAttributes::state_only(QpState::Error))?;
    channel.next_timeout(PATIENCE)?;

    assert_eq!(qp.reset()?.len(), 1);
    id.prepare(&qp)?;
    qp.post_receive(2, Buffer::new(&pd, 8)?)?;
    assert!(cq.poll()?.is_none());
    Ok(())
}

/// A file stands in for a GPU's memory.
fn a_transfer_moves_a_dma_buf(fabric: Fabric) -> Result<()> {
    use ucma_transfer::{Config, Endpoint, Listener, Memory, Session};
    const OFFSET: u64 = 4096 + 100;
    if under(&["mlx5"]).is_none() {
        return Ok(());
    }
    let path = env::temp_dir().join("ucma-transfer-dma-buf");
    let file = File::options().read(true).write(true).create_new(true).open(&path).unwrap();
    fs::remove_file(path).unwrap();
    file.set_len(16 << 10).unwrap();
    file.write_all_at(b"cache, of layer 7", OFFSET).unwrap();
    let endpoint = Endpoint::with_config(Config::new().rails([fabric.v4(0).ip()]))?;
    let memory = Memory::from_dma_buf(&endpoint, &file, OFFSET, 8000)?;
    let listener = Listener::bind(&endpoint, fabric.v4(0))?;
    let (client, server) = (Session::connect(&endpoint, listener.local_addr())?, listener.accept()?);

    let sending = client.send(b"", vec![memory.block(10..17)?, memory.block(..5)?]);
    let blocks = server.next_request()?.unwrap().receive(vec![memory.block(7988..)?]).wait()?;
    assert_eq!((blocks[0].range(), blocks[0].len()), (7988..8000, 0));
    let mut bytes = [0; 12];
    file.read_exact_at(&mut bytes, OFFSET + 7988).unwrap();
    assert_eq!(&bytes, b"layer 7cache");
    Ok(sending.wait().map(drop)?)
}
