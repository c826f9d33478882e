//! Hosts with several devices, and the faults of one device or link.

use std::net::IpAddr;
use std::thread;
use std::time::{Duration, Instant};

use nix::ifaddrs::getifaddrs;
use nix::net::if_::InterfaceFlags;
use ucma::ErrorKind;
use ucma::net::{Config, Connection, Listener};
use ucma::verbs::{self, AsyncEventKind, PortState};
use ucma_sim::{Adapter, Device, Fabric};

use crate::support::{echo, on_both, ping};

const SECOND: Duration = Duration::from_secs(1);

/// Two pairs of devices, ours and an echo server's, each on a network of its own.
fn rails(fabric: &Fabric) -> [(Device, Device); 2] {
    let (here, there) = (fabric.host("test"), fabric.host("server"));
    let rails = [(here.device(0), there.device(0)), (here.add_device(1), there.add_device(1))];
    there.spawn(|| {
        let listener = Listener::bind("0.0.0.0:7471").unwrap();
        while let Ok(connection) = listener.accept() {
            thread::spawn(move || echo(&connection));
        }
    });
    rails
}

fn connect((ours, theirs): &(Device, Device)) -> ucma::Result<Connection> {
    let config = Config::new().local_addr(std::net::SocketAddr::new(ours.ip(), 0));
    let connection = Connection::connect_with((theirs.ip(), 7471), &config)?;
    ping(&connection).map(|()| connection)
}

/// The name, the address and the netmask of each interface that is up.
fn interfaces() -> Vec<String> {
    let up = getifaddrs().unwrap().filter(|entry| entry.flags.contains(InterfaceFlags::IFF_UP));
    up.map(|entry| format!("{} {} {}", entry.interface_name, entry.address.unwrap(), entry.netmask.unwrap()))
        .collect()
}

#[test]
fn a_host_lists_its_own_devices() {
    ucma_sim::run(|fabric| {
        fabric.host("other").add_device(3);
        let ip = fabric.host("test").add_device_with(3, Adapter::IWARP).ip();
        assert_eq!(interfaces(), ["eth0 198.18.0.1:0 255.254.0.0:0", "eth1 10.3.0.2:0 255.255.0.0:0"]);
        let usable: Vec<_> = ucma::cm::interfaces().unwrap().iter().map(|found| found.address.ip()).collect();
        assert_eq!(usable, [fabric.host("test").ip(), ip]);
        assert_eq!(verbs::Device::list().unwrap().len(), 2);

        let towards = |ip: IpAddr| verbs::Device::open_by_peer_addr((ip, 1).into());
        let device = towards(fabric.host("other").device(1).ip()).unwrap();
        assert_eq!((device.name(), device.driver()), ("sim1", Some("siw")));
        assert_eq!(
            towards(fabric.host("other").add_device(4).ip()).unwrap_err().kind(),
            ErrorKind::Unreachable
        );
    });
}

#[test]
fn a_device_reaches_only_its_own_network() {
    on_both(0..3, |fabric| {
        let [first, second] = rails(fabric);
        let twin = (fabric.host("test").add_device(1), second.1.clone());
        for (rail, name) in [(&first, "sim0"), (&second, "sim1"), (&twin, "sim2")] {
            assert_eq!(connect(rail).unwrap().protection_domain().device().name(), name);
        }
        assert!(connect(&(first.0, second.1)).is_err());
        let beyond = fabric.host("server").add_device(2).ip();
        assert_eq!(Connection::connect((beyond, 7471)).unwrap_err().kind(), ErrorKind::Unreachable);
    });
}

#[test]
fn one_link_is_cut_or_delayed_in_one_direction() {
    on_both(0..3, |fabric| {
        let rails = rails(fabric);
        let [spared, struck] = rails.each_ref().map(|rail| connect(rail).unwrap());
        let back = fabric.link(&rails[1].1, &rails[1].0).one_way();
        back.delay(SECOND / 25);
        let start = Instant::now();
        ping(&spared).and_then(|()| ping(&struck)).unwrap();
        assert_eq!(start.elapsed().as_millis(), 40);

        back.cut();
        struck.send(b"late").unwrap();
        assert_eq!(struck.recv_timeout(SECOND).unwrap_err().kind(), ErrorKind::TimedOut);
        ping(&spared).unwrap();
        back.heal();
        assert_eq!(*struck.recv().unwrap(), *b"late");

        fabric.cut(&fabric.host("test"), &fabric.host("server"));
        assert!(ping(&spared).is_err() && ping(&struck).is_err());
    });
}

#[test]
fn a_port_goes_down_and_up() {
    on_both(0..3, |fabric| {
        let rails = rails(fabric);
        let [spared, struck] = rails.each_ref().map(|rail| connect(rail).unwrap());
        rails[1].1.port_down();
        struck.send(b"late").unwrap();
        assert_eq!(struck.recv_timeout(SECOND).unwrap_err().kind(), ErrorKind::TimedOut);
        ping(&spared).unwrap();
        rails[1].1.port_up();
        assert_eq!(*struck.recv().unwrap(), *b"late");

        rails[1].0.port_down();
        assert_eq!(interfaces().len(), 1);
        assert_eq!(connect(&rails[1]).unwrap_err().kind(), ErrorKind::Unreachable);
        rails[1].0.port_up();
        connect(&rails[1]).unwrap();
    });
}

#[test]
fn a_connection_that_dies_of_its_own_port_names_it() {
    on_both(0..3, |fabric| {
        let rails = rails(fabric);
        let struck = connect(&rails[1]).unwrap();
        ping(&struck).unwrap();
        rails[1].0.port_down();
        let error = struck.recv().unwrap_err();
        assert!(error.to_string().ends_with("port 1 of sim1 is down"), "{error}");
    });
}

#[test]
fn a_port_announces_its_state() {
    ucma_sim::run(|fabric| {
        let (simulated, device) =
            (fabric.host("test").device(0), verbs::Device::open_by_name("sim0").unwrap());
        let news = || {
            let event = device.try_next_event().unwrap().map(|event| (event.kind(), event.port().unwrap()));
            (event, device.port(1).unwrap().state)
        };
        simulated.port_down();
        assert_eq!(news(), (Some((AsyncEventKind::PortError, 1)), PortState::Down));
        simulated.port_down();
        assert_eq!(news(), (None, PortState::Down));
        simulated.port_up();
        assert_eq!(news(), (Some((AsyncEventKind::PortActive, 1)), PortState::Active));
    });
}

#[test]
fn one_device_is_removed_and_the_others_serve_on() {
    on_both(0..3, |fabric| {
        let rails = rails(fabric);
        let [struck, spared] = rails.each_ref().map(|rail| connect(rail).unwrap());
        rails[0].0.remove();
        rails[0].1.remove();
        assert_eq!(struck.recv().unwrap_err().kind(), ErrorKind::DeviceRemoved);
        ping(&spared).and_then(|()| connect(&rails[1])).unwrap();
        assert_eq!(
            verbs::Device::list().unwrap().iter().map(|info| info.name()).collect::<Vec<_>>(),
            ["sim1"]
        );
    });
}
