//! The steps with which `deadlock.c` hangs librdmacm. Here they end.
//!
//!     cargo run --example deadlock -- 192.0.2.1

use std::error::Error;
use std::net::IpAddr;
use std::time::Duration;

use ucma::cm::{EventChannel, PortSpace};

fn main() -> Result<(), Box<dyn Error>> {
    let peer = std::env::args().nth(1).and_then(|text| text.parse::<IpAddr>().ok());
    let peer = peer.ok_or("give the IP address of an RDMA device")?;

    let channel = EventChannel::open()?;
    let id = channel.create_id(PortSpace::Tcp)?;
    id.resolve_addr(None, (peer, 7471), Duration::from_secs(2))?;
    let event = channel.next()?;

    println!("holding \"{}\", destroying its id", event.kind());
    drop(id);
    println!("done, and the event is still readable: {event:?}");
    Ok(())
}
