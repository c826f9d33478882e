//! A setting takes effect, or is refused with the reason.

use std::os::fd::AsRawFd;
use std::thread;

use nix::sys::socket::{AddressFamily, MsgFlags, SockFlag, SockProtocol, SockType, recv, socket};
use testkit::{Fabric, on_both, on_roce};
use ucma::ErrorKind;
use ucma::net::{Config, Connection, Listener};

use crate::support::assert_fails;

on_both!(a_bad_setting_fails_the_bind);
on_roce!(guest: a_servers_packets_carry_its_type_of_service);

#[test]
fn a_config_shows_only_the_length_of_its_private_data() {
    let text = format!("{:?}", Config::new().private_data([201, 202, 203]));
    assert!(text.contains("private_data_len: 3") && !text.contains("201"), "{text}");
}

fn a_bad_setting_fails_the_bind(fabric: Fabric) {
    let address = format!(" {} ", fabric.v4(0));
    for (config, kind, words) in [
        (Config::new().private_data([1; 252]), ErrorKind::TooLarge, "252 bytes"),
        (Config::new().queue_depth(u32::MAX), ErrorKind::InvalidInput, "queue_depth"),
        (Config::new().receive_buffers(1 << 20, 1), ErrorKind::InvalidInput, "receive_buffers"),
        (Config::new().receive_buffers(1, usize::MAX), ErrorKind::InvalidInput, "receive_buffers"),
        (Config::new().max_message_size(usize::MAX), ErrorKind::InvalidInput, "max_message_size"),
    ] {
        assert_fails(Listener::bind_with(&address, &config), kind, words);
        assert_fails(Listener::bind_with("0.0.0.0:0", &config), kind, words);
    }
    assert_eq!(
        Listener::bind_with(&address, &Config::new().private_data([1; 197])).is_ok(),
        fabric.is_iwarp()
    );
}

fn a_servers_packets_carry_its_type_of_service(fabric: Fabric) {
    const TEXT: &[u8] = b"from the server";
    let tap =
        socket(AddressFamily::Packet, SockType::Datagram, SockFlag::SOCK_NONBLOCK, SockProtocol::EthAll)
            .unwrap();
    let listener = Listener::bind_with(fabric.v4(0), &Config::new().type_of_service(104)).unwrap();
    let address = listener.local_addr();
    for own in [None, Some(32)] {
        let client = thread::spawn(move || Connection::connect(address).unwrap().recv().map(drop));
        let incoming = listener.next().unwrap();
        let server = match own {
            Some(value) => incoming.accept_with(&Config::new().type_of_service(value)),
            None => incoming.accept(),
        };
        server.unwrap().send(TEXT).unwrap();
        client.join().unwrap().unwrap();

        let (mut packet, mut seen) = ([0; 2048], Vec::new());
        while let Ok(len) = recv(tap.as_raw_fd(), &mut packet, MsgFlags::empty()) {
            seen.extend(packet[..len].windows(TEXT.len()).any(|bytes| bytes == TEXT).then_some(packet[1]));
        }
        assert!(!seen.is_empty() && seen.iter().all(|&value| value == own.unwrap_or(104)), "{seen:?}");
    }
}
