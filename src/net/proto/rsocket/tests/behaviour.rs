//! One rule at a time.

use std::io::{IoSlice, IoSliceMut};
use std::net::Shutdown;

use super::super::{Io, Region};
use super::*;
use crate::{Error, ErrorKind};

fn roce() -> [End; 2] {
    pair(Settings { mappings: 2, ..Settings::default() }, Transport::Immediate)
}

fn reset() -> Error {
    Error::os("receive", libc::ECONNRESET)
}

#[test]
fn a_half_closed_stream_still_carries_the_answer() {
    let [mut a, mut b] = roce();
    a.write(b"question").unwrap();
    a.shutdown(Shutdown::Write);
    assert!(!a.machine.is_flushed());
    assert_eq!(a.write(b"more").unwrap_err().raw_os_error(), Some(libc::EPIPE));
    settle(&mut a, &mut b);
    assert!(a.machine.is_flushed() && !a.machine.is_closed());
    assert_eq!(b.read(99).unwrap().unwrap(), b"question");
    assert_eq!(b.read(99).unwrap().unwrap(), b"");
    assert_eq!(a.read(99).unwrap(), None);

    b.write(b"answer").unwrap();
    b.shutdown(Shutdown::Write);
    settle(&mut a, &mut b);
    for end in [&mut a, &mut b] {
        end.machine.fail(reset());
        assert!(end.machine.is_closed() && end.machine.error().is_none());
    }
    assert_eq!(a.read(99).unwrap().unwrap(), b"answer");
    assert_eq!(a.read(99).unwrap().unwrap(), b"");
}

#[test]
fn ending_reads_is_local() {
    let [mut a, mut b] = roce();
    a.shutdown(Shutdown::Read);
    assert!(a.device.wire.is_empty());
    assert_eq!(a.read(1).unwrap().unwrap(), b"");
    assert_eq!(a.write(b"x").unwrap(), Some(1));
    a.shutdown(Shutdown::Write);
    settle(&mut a, &mut b);
    assert_eq!(b.write(b"y").unwrap_err().kind(), ErrorKind::Disconnected);
}

#[test]
fn a_broken_stream_gives_its_bytes_and_then_the_error() {
    let [mut a, mut b] = roce();
    a.write(b"last").unwrap();
    a.transmit(&mut b, 1);
    b.machine.fail(reset());
    b.poll(1);
    assert_eq!(b.read(99).unwrap().unwrap(), b"last");
    assert_eq!(b.read(99).unwrap_err().kind(), ErrorKind::ConnectionReset);
    assert_eq!(b.write(b"x").unwrap_err().kind(), ErrorKind::ConnectionReset);
}

#[test]
fn a_writer_stops_at_the_readers_buffer_size() {
    let [mut a, mut b] = roce();
    let mut sent = 0;
    while let Some(len) = a.write(&[7; 1000]).unwrap() {
        sent += len;
        settle(&mut a, &mut b);
    }
    assert_eq!((sent, b.machine.available()), (128 << 10, 128 << 10));
    b.read(64 << 10).unwrap();
    settle(&mut a, &mut b);
    assert!(a.machine.readiness(&a.device).writable);
}

#[test]
fn slices_share_a_post_and_scatter_again() {
    let [mut a, mut b] = roce();
    let slices = [&b""[..], b"ab", b"", b"cde"].map(IoSlice::new);
    assert_eq!(a.machine.write(&mut a.device, Unsent::new(&slices)).unwrap(), Some(5));
    assert_eq!((a.write(b"").unwrap(), a.device.post_calls), (Some(0), 1));
    settle(&mut a, &mut b);
    let (mut front, mut back) = ([0; 3], [0; 3]);
    let mut into = [IoSliceMut::new(&mut front), IoSliceMut::new(&mut back)];
    assert_eq!(b.machine.read_vectored(&mut b.device, &mut into).unwrap(), Some(5));
    assert_eq!((&front, &back), (b"abc", b"de\0"));
}

/// The 64-byte run also takes every 16-bit counter around.
#[test]
fn a_write_costs_one_post_per_64_kib_and_reposts_come_in_batches() {
    for transport in TRANSPORTS {
        for (size, count) in [(64, 70_000), (4096, 1000), (1 << 20, 4)] {
            let [mut a, mut b] = pair(Settings::default(), transport);
            let bytes = vec![1; size];
            for _ in 0..count {
                let mut sent = 0;
                while sent < size {
                    sent += a.write(&bytes[sent..]).unwrap().unwrap();
                    settle(&mut a, &mut b);
                    b.read(b.machine.available()).unwrap();
                    settle(&mut a, &mut b);
                }
            }
            let posts = count * size.div_ceil(64 << 10);
            assert_eq!(a.device.post_calls, posts);
            assert!(b.device.post_calls <= 1 + count * size / (64 << 10) + posts / 192);
            assert_eq!(b.device.receive_calls, 1 + posts / 32);
        }
    }
}

#[test]
fn mapped_writes_span_mappings_and_stop_where_they_end() {
    let [mut a, mut b] = roce();
    let first = b.machine.map(&mut b.device, 100, Device::MAPPABLE, 4).unwrap();
    b.machine.map(&mut b.device, 104, Device::MAPPABLE.add(10), 2).unwrap();
    let full = b.machine.map(&mut b.device, 0, Device::MAPPABLE, 1).unwrap_err();
    assert_eq!(full.kind(), ErrorKind::ResourceExhausted);
    settle(&mut a, &mut b);
    assert_eq!(a.machine.write_mapped(&mut a.device, b"abcdefg", 101).unwrap(), Some(5));
    for outside in [99, 106, u64::MAX] {
        let error = a.machine.write_mapped(&mut a.device, b"x", outside).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidInput);
    }

    b.machine.unmap(first);
    b.machine.map(&mut b.device, 104, Device::MAPPABLE.add(6), 1).unwrap();
    settle(&mut a, &mut b);
    a.machine.write_mapped(&mut a.device, b"z", 104).unwrap();
    settle(&mut a, &mut b);
    assert_eq!(&b.device.memory[3][..13], b"\0abc\0\0z\0\0\0de\0");
    assert_eq!(b.machine.available(), 0);
}

#[test]
fn announcements_get_their_credits_back() {
    let [mut a, mut b] = roce();
    for _ in 0..1000 {
        let slot = a.machine.map(&mut a.device, 0, Device::MAPPABLE, 1).unwrap();
        settle(&mut a, &mut b);
        a.machine.unmap(slot);
    }
    assert_eq!(a.write(b"x").unwrap(), Some(1));
}

#[test]
fn on_iwarp_another_library_hears_nothing_until_it_is_blocked() {
    for (size, writes) in [(1, 384), (4096, 16)] {
        let [mut b, _] =
            connect_as([plan(Settings::default(), Transport::Send, ByteOrder::Little); 2], false);
        for count in 1..=writes {
            b.device.deliver(None, &u32::to_le_bytes(size));
            b.poll(usize::MAX);
            b.read(size as usize).unwrap().unwrap();
            assert_eq!(b.device.wire.is_empty(), count < writes, "after {count} writes of {size}");
        }
    }
}

#[test]
fn short_writes_behind_unfinished_posts_share_one_and_follow_at_the_next_completion() {
    for (transport, singles) in TRANSPORTS.into_iter().zip([32, 16]) {
        let [mut a, mut b] = pair(Settings::default(), transport);
        let text: Vec<_> = (0..48_000).map(|index| (index % 251) as u8).collect();
        text.chunks(48).for_each(|piece| assert_eq!(a.write(piece).unwrap(), Some(48)));
        assert_eq!((a.device.post_calls, a.machine.has_backlog()), (singles, true));
        a.transmit(&mut b, 16);
        a.poll(1);
        assert_eq!((a.device.post_calls, a.machine.has_backlog()), (singles + 1, false));
        settle(&mut a, &mut b);
        assert_eq!(b.read(1 << 20).unwrap().unwrap(), text);
    }
}

#[test]
fn on_iwarp_another_library_gets_one_offer_at_a_time() {
    let [mut a, mut b] =
        connect_as([plan(Settings::default(), Transport::Send, ByteOrder::Little); 2], false);
    while a.write(&[7; 4096]).unwrap().is_some() {
        settle(&mut a, &mut b);
    }
    assert_eq!(b.read(1 << 20).unwrap().unwrap().len(), 128 << 10);
    settle(&mut a, &mut b);
    assert_eq!(a.write(&[7; 100_000]).unwrap(), Some(64 << 10));
}

fn assert_violation(end: &mut End, complaint: &str) {
    end.poll(usize::MAX);
    end.read(1 << 20).ok();
    for error in [end.read(1).unwrap_err(), end.write(b"x").unwrap_err()] {
        assert_eq!(error.kind(), ErrorKind::Protocol);
        assert!(error.to_string().contains(complaint), "{error}");
    }
    assert!(end.machine.is_closed());
}

#[test]
fn impossible_messages_end_the_stream() {
    let cases: [(&[u32], &str); 12] = [
        (&[0], "put 0 bytes"),
        (&[0x1_0001], "where 65536 fit"),
        (&[0xFFFF, 2], "where 1 fit"),
        (&[0x1_0000, 0x1_0000, 1], "where 0 fit"),
        (&[0xE000_0002, 1], "after ending"),
        (&[0x8000_0181], "from 384 to 385"),
        (&[0x8000_017F], "from 384 to 383"),
        (&[0x8002_0180], "unknown message"),
        (&[0xC000_0002], "mapping 2 in a table of 2"),
        (&[0xE000_0003], "unknown message"),
        (&[0x2000_0001], "unknown message"),
        (&[0x4000_0001], "unknown message"),
    ];
    for (words, complaint) in cases {
        let [mut a, _] = roce();
        words.iter().for_each(|&word| a.device.deliver(Some(word), &[]));
        assert_violation(&mut a, complaint);
    }
    let [mut a, _] = pair(Settings::default(), Transport::Send);
    a.device.deliver(None, &[1, 0]);
    assert_violation(&mut a, "2 bytes in place of a message");
}

#[test]
fn a_peer_cannot_overdraw_its_credits() {
    let [mut a, _] = roce();
    a.shutdown(Shutdown::Both);
    (0..385).for_each(|_| a.device.deliver(Some(1), &[]));
    assert_violation(&mut a, "without a credit");
}

#[test]
fn table_entries_that_wrap_around_end_the_stream() {
    for (offset, word) in [(16, 0x8000_0180), (32, 0xC000_0000)] {
        let [mut a, _] = roce();
        a.device.store(Region::Targets, offset, &[0xFF; 24]);
        a.device.deliver(Some(word), &[]);
        assert_violation(&mut a, "wraps around");
    }
}

#[test]
fn changing_an_entry_after_its_message_has_no_effect() {
    let [mut a, mut b] = roce();
    a.write(&[1; 64 << 10]).unwrap();
    settle(&mut a, &mut b);
    a.device.store(Region::Targets, 0, &[0xFF; 32]);
    a.write(b"safe").unwrap();
    settle(&mut a, &mut b);
    assert!(b.read(1 << 20).unwrap().unwrap().ends_with(b"\x01safe"));
}

#[test]
fn a_plan_fits_its_device() {
    let greedy = Settings { send_queue: u32::MAX, receive_queue: u32::MAX, inline: 0, ..Settings::default() };
    let plan = Plan::new(greedy, Transport::Send, 1000).unwrap();
    assert_eq!((plan.send_depth(), plan.receive_depth(), plan.settings().inline), (1000, 1000, 4));
    assert_eq!(Plan::new(greedy, Transport::Send, 8).unwrap_err().kind(), ErrorKind::Unsupported);
}

#[test]
fn a_stream_that_both_ends_have_shut_down_stays_closed() {
    let [mut a, mut b] = pair(Settings::default(), Transport::Immediate);
    a.shutdown(Shutdown::Write);
    settle(&mut a, &mut b);
    b.shutdown(Shutdown::Write);
    settle(&mut a, &mut b);
    assert!(a.machine.is_closed());
    a.shutdown(Shutdown::Both);
    assert!(a.machine.is_closed());
    assert_eq!(a.device.transmit(), None);
}
