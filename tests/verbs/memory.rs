//! Memory that the caller already has.

use std::fs;
use std::net::SocketAddr;
use std::sync::Arc;

use memmap2::{Mmap, MmapMut};
use testkit::{Fabric, Interface, in_guest, on_both};
use ucma::ErrorKind::{InvalidInput, NoDevice, Unsupported};
use ucma::Result;
use ucma::verbs::{Access, Buffer, CompletionQueue, Device, Region, Work};

use crate::pair::{Host, Pair, assert_fails};

on_both!(a_vector_is_cut_into_buffers_and_given_back, a_region_gives_its_memory_back);
on_both!(a_read_only_mapping_is_sent_and_read, memory_that_is_refused_comes_back, a_buffer_splits);
on_both!(a_completion_vector_can_be_chosen, a_local_address_leads_to_its_device);
on_both!(guest: soft_devices_say_that_they_take_no_dma_buf);
in_guest!(a_route_leads_to_its_device);

fn a_vector_is_cut_into_buffers_and_given_back(fabric: Fabric) -> Result<()> {
    let pair = Pair::new(fabric)?;
    let (text, blank) = (b"one two six!!".to_vec(), vec![0; 16].into_boxed_slice());
    let address = text.as_ptr();
    let mut sinks = Buffer::register(&pair.server.pd, blank, 4)?;
    pair.server_qp.post_receives(7, &mut sinks)?;
    for buffer in Buffer::register(&pair.client.pd, text, 4)?.into_iter().rev() {
        pair.client_qp.post(Work::send(buffer))?;
    }

    let mut sent = [(); 4].map(|()| pair.client.next_ok().into_buffer().unwrap()).into_iter();
    let first = sent.next().unwrap().into_inner::<Vec<u8>>().expect_err("others are left");
    drop(sent);
    let text: Vec<u8> = first.into_inner::<String>().expect_err("it is no string").into_inner().unwrap();
    assert_eq!((text.as_ptr(), &text[..]), (address, &b"one two six!!"[..]));

    let [.., last] = [(); 4].map(|()| pair.server.next_ok()).map(|done| (done.token(), done.into_buffer()));
    assert_eq!(last.0, 7);
    assert_eq!(*last.1.unwrap().into_inner::<Box<[u8]>>().unwrap(), *b"!\0\0\0six!two one ");
    Ok(())
}

fn a_region_gives_its_memory_back(fabric: Fabric) -> Result<()> {
    let pair = Pair::new(fabric)?;
    let access = Access::REMOTE_WRITE | Access::RELAXED_ORDERING;
    let region = Region::register(&pair.server.pd, MmapMut::map_anon(8).unwrap(), access)?;
    pair.server_qp.post_receive(0, region.slice(..2)?)?;
    let region = region.into_inner::<MmapMut>().expect_err("a receive is posted");

    pair.client_qp.post(Work::write(b"there", region.remote().slice(3..)?))?;
    pair.client_qp.post(Work::send(b"hi"))?;
    pair.server.next_ok();
    assert_eq!(*region.into_inner::<MmapMut>().unwrap(), *b"hi\0there");
    assert!(Region::new(&pair.server.pd, 1, access)?.into_inner::<Vec<u8>>().is_err());
    Ok(())
}

fn a_read_only_mapping_is_sent_and_read(fabric: Fabric) -> Result<()> {
    let pair = Pair::new(fabric)?;
    let path = std::env::temp_dir().join(format!("weights-{}", std::process::id()));
    fs::write(&path, b"model weights").unwrap();
    let file = fs::File::open(&path).unwrap();
    fs::remove_file(path).unwrap();
    // SAFETY: nobody else knows the file.
    let mut mapping = unsafe { Mmap::map(&file) }.unwrap();
    if fs::read_to_string("/proc/sys/kernel/osrelease").unwrap().starts_with("6.1.") {
        assert_fails(
            Region::register_read_only(&pair.server.pd, mapping, Access::NONE),
            InvalidInput,
            "MAP_PRIVATE",
        );
        // SAFETY: as above.
        mapping = unsafe { memmap2::MmapOptions::new().map_copy_read_only(&file) }.unwrap();
    }

    // SAFETY: the registration fails, so nothing is written.
    let writable = unsafe { Region::from_raw_parts(&pair.server.pd, mapping[..].into(), Access::NONE, ()) };
    assert_fails(writable, InvalidInput, "register_read_only");
    let weights = Region::register_read_only(&pair.server.pd, mapping, Access::REMOTE_READ)?;
    assert_fails(weights.write_at(0, b"x"), InvalidInput, "read-only");
    assert_fails(pair.server_qp.post_receive(0, weights.slice(..)?), InvalidInput, "read-only");

    let copy = Region::register(&pair.client.pd, [0; 13], Access::READ_SINK)?;
    pair.client_qp.post_receive(0, copy.slice(..6)?)?;
    pair.client_qp.post(Work::read(copy.slice(6..)?, weights.remote().slice(6..)?))?;
    pair.client.next_ok();
    pair.server_qp.post(Work::send(weights.slice(..6)?))?;
    pair.client.next_ok();
    assert_eq!(copy.into_inner::<[u8; 13]>().unwrap(), *b"model weights");
    Ok(())
}

fn memory_that_is_refused_comes_back(fabric: Fabric) -> Result<()> {
    let pd = Host::new(fabric)?.pd;
    let (error, memory) = Buffer::register(&pd, vec![1, 2], 0).unwrap_err().into_parts();
    assert_eq!((error.kind(), memory), (InvalidInput, vec![1, 2]));
    assert_fails(
        Region::register(&pd, Vec::with_capacity(8), Access::NONE),
        InvalidInput,
        "not the capacity",
    );
    let shared: Arc<[u8]> = Arc::new([1, 2]);
    for access in [Access::REMOTE_WRITE, Access::REMOTE_ATOMIC, Access::READ_SINK] {
        assert_fails(Region::register_read_only(&pd, shared.clone(), access), InvalidInput, "read-only");
    }
    drop(Region::register_read_only(&pd, shared.clone(), Access::NONE)?);
    assert_eq!(Arc::strong_count(&shared), 1);
    Ok(())
}

fn a_buffer_splits(fabric: Fabric) -> Result<()> {
    let mut head = Buffer::new(&Host::new(fabric)?.pd, 8)?;
    head.extend_from_slice(b"abcde")?;
    for at in [0, 8, usize::MAX] {
        assert_fails(head.split_off(at), InvalidInput, "empty");
    }
    let (spare, middle) = (head.split_off(6)?, head.split_off(2)?);
    let parts = [&head, &middle, &spare].map(|part| (&part[..], part.capacity()));
    assert_eq!(parts, [(&b"ab"[..], 2), (b"cde", 4), (b"", 2)]);
    Ok(())
}

fn soft_devices_say_that_they_take_no_dma_buf(fabric: Fabric) -> Result<()> {
    let region = Region::from_dma_buf(&Host::new(fabric)?.pd, std::io::stdin(), 0, 4096, Access::NONE);
    assert_fails(region, Unsupported, "cannot use a dma-buf");
    Ok(())
}

fn a_completion_vector_can_be_chosen(fabric: Fabric) -> Result<()> {
    let host = Host::new(fabric)?;
    let vectors = host.pd.device().limits().completion_vectors;
    CompletionQueue::with_vector(host.channel(), 1, vectors - 1)?;
    assert_fails(CompletionQueue::with_vector(host.channel(), 1, vectors), InvalidInput, "completion vector");
    Ok(())
}

fn a_local_address_leads_to_its_device(fabric: Fabric) -> Result<()> {
    assert_eq!(Device::open_by_local_addr(fabric.v4(1))?.name(), fabric.device);
    assert_fails(Device::open_by_local_addr(SocketAddr::from(([0; 4], 0))), InvalidInput, "wildcard");
    Ok(())
}

fn a_route_leads_to_its_device() -> Result<()> {
    assert_eq!(Device::open_by_peer_addr(Fabric::roce().v4(7471))?.name(), Fabric::roce_peer().device);
    assert_eq!(Device::open_by_peer_addr(Fabric::iwarp().v4(0))?.name(), Fabric::iwarp().device);
    assert_fails(Device::open_by_peer_addr(Interface::without_rdma().v4(7471)), NoDevice, "RDMA device");
    Ok(())
}
