//! The exact bytes on the wire.

use super::super::simulation::Packet;
use super::super::wire::{TableSize, Word};
use super::super::{Region, Remote, Verb};
use super::*;
use crate::ErrorKind;

#[rustfmt::skip]
const HELLO: [u8; 40] = [
    1, 2, 0x01, 0x80, 0, 0, 0, 0x82,
    0x11, 0x22, 0x33, 0x44, 0, 0, 0, 0,  0, 0, 0, 2,  0, 0, 0, 2,
    0x11, 0x22, 0x33, 0x44, 0, 0, 0, 0,  0, 0, 0, 1,  0, 1, 0, 0,
];

#[test]
fn private_data_is_big_endian_on_every_host() {
    for (order, flags) in [(ByteOrder::Little, 0x82), (ByteOrder::Big, 0x83)] {
        let plan = plan(Settings { mappings: 600, ..Settings::default() }, Transport::Immediate, order);
        let mut expected = HELLO;
        expected[1] = flags;
        assert_eq!(plan.prepare(&mut Device::new(plan)).unwrap(), expected);
        let padded = Hello::parse(&[&expected[..], &[0; 16]].concat()).unwrap();
        assert_eq!((padded.order, padded.credits, padded.mappings.entries()), (order, 384, 512));
    }
}

#[test]
fn a_request_to_an_infiniband_address_leaves_room_for_the_kernels_header() {
    let native = crate::Address::infiniband([0xFE; 16], 0xFFFF, 0x0106_1D2F);
    let request = Hello::request_to(native, &HELLO);
    assert_eq!(request, [&[0; 36][..], &HELLO].concat());
    assert_eq!(Hello::in_request_from(native, &request), HELLO);
    assert!(Hello::parse(Hello::in_request_from(native, &HELLO[..20])).is_err());

    let ip = "192.0.2.1:7471".parse().unwrap();
    assert_eq!(Hello::request_to(ip, &HELLO), HELLO);
    assert_eq!(Hello::in_request_from(ip, &HELLO), HELLO);
}

#[test]
fn impossible_private_data_is_refused() {
    let near_the_top = (u64::MAX - 100).to_be_bytes();
    let edits: [(usize, &[u8]); 7] = [
        (0, &[2]),
        (2, &[0, 0]),
        (8, &near_the_top),
        (20, &[0, 0, 0, 1]),
        (20, &[0, 1, 0, 0]),
        (24, &near_the_top),
        (36, &[0; 4]),
    ];
    for (offset, bytes) in edits {
        let mut hello = HELLO;
        hello[offset..][..bytes.len()].copy_from_slice(bytes);
        assert_eq!(Hello::parse(&hello).unwrap_err().kind(), ErrorKind::Protocol, "at {offset}");
    }
    assert_eq!(Hello::parse(&HELLO[..39]).unwrap_err().kind(), ErrorKind::Protocol);
}

#[test]
fn a_table_size_counts_only_with_its_flag() {
    let mut hello = HELLO;
    hello[1] = 0;
    assert_eq!(Hello::parse(&hello).unwrap().mappings.entries(), 0);
}

#[test]
fn table_sizes_round_down() {
    let sizes = [0, 128, 129, 255, 256, 511, 32512, u32::MAX].map(|n| TableSize::at_most(n).entries());
    assert_eq!(sizes, [0, 128, 128, 128, 256, 256, 32512, 32512]);
}

#[test]
fn messages_have_their_numbers() {
    for (message, word) in [
        (Word::Data(0x1234), 0x0000_1234),
        (Word::Credit(0xFFFF), 0x8000_FFFF),
        (Word::Mapped(5), 0xC000_0005),
        (Word::Disconnect, 0xE000_0000),
        (Word::KeepAlive, 0xE000_0001),
        (Word::Shutdown, 0xE000_0002),
    ] {
        assert_eq!((message.encode(), Word::decode(word).unwrap()), (word, message));
    }
    assert_eq!(Word::decode(0x8001_0005).unwrap(), Word::Credit(5));
}

#[test]
fn table_entries_are_written_in_the_readers_byte_order() {
    let settings = Settings { mappings: 1, ..Settings::default() };
    let [mut little, mut big] =
        connect([ByteOrder::Little, ByteOrder::Big].map(|order| plan(settings, Transport::Send, order)));
    for end in [&mut little, &mut big] {
        end.machine.map(&mut end.device, 0x0102, Device::MAPPABLE, 0x0304).unwrap();
        end.write(b"x").unwrap();
    }
    settle(&mut little, &mut big);
    #[rustfmt::skip]
    assert_eq!(little.device.memory[Region::Targets as usize][16..], [
        0, 0, 1, 0, 0x44, 0x33, 0x22, 0x11,  1, 0, 0, 0,  0, 0, 1, 0,
        2, 1, 0, 0, 0, 0, 0, 0,  0, 0, 0, 0, 0x44, 0x33, 0x22, 0x11,  3, 0, 0, 0,  4, 3, 0, 0,
    ]);
    #[rustfmt::skip]
    assert_eq!(big.device.memory[Region::Targets as usize][16..], [
        0x11, 0x22, 0x33, 0x44, 0, 1, 0, 0,  0, 0, 0, 1,  0, 1, 0, 0,
        0, 0, 0, 0, 0, 0, 1, 2,  0x11, 0x22, 0x33, 0x44, 0, 0, 0, 0,  0, 0, 0, 3,  0, 0, 3, 4,
    ]);
}

#[test]
fn each_transport_frames_data_and_a_shutdown() {
    let write = |bytes: &[u8], region: Region, immediate| {
        let to = Remote { key: region as u32, ..Device::MAPPABLE };
        Packet(Verb::Write { to, immediate }, bytes.to_vec())
    };
    let with_immediates =
        vec![write(b"abc", Region::Receive, Some(3)), write(b"", Region::Targets, Some(0xE000_0002))];
    let with_sends = vec![
        write(b"abc", Region::Receive, None),
        Packet(Verb::Send, vec![3, 0, 0, 0]),
        Packet(Verb::Send, vec![2, 0, 0, 0xE0]),
    ];
    for (transport, expected) in TRANSPORTS.into_iter().zip([with_immediates, with_sends]) {
        let [mut a, _] = pair(Settings::default(), transport);
        a.write(b"abc").unwrap();
        a.shutdown(std::net::Shutdown::Write);
        assert_eq!(std::iter::from_fn(|| a.device.transmit()).collect::<Vec<_>>(), expected);
    }
}
