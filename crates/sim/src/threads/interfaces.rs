//! A host's interfaces, as `getifaddrs` lists them.

use std::net::Ipv4Addr;
use std::ptr;

use libc::{IFF_RUNNING, IFF_UP, IFNAMSIZ, ifaddrs, sockaddr_in};

use crate::world::World;

#[repr(C)]
struct Entry {
    head: ifaddrs,
    address: sockaddr_in,
    netmask: sockaddr_in,
    name: [u8; IFNAMSIZ],
}

fn sockaddr(ip: Ipv4Addr) -> sockaddr_in {
    let sin_addr = libc::in_addr { s_addr: ip.to_bits().to_be() };
    sockaddr_in { sin_family: libc::AF_INET as _, sin_port: 0, sin_addr, sin_zero: [0; 8] }
}

/// One block from `malloc`, which is what glibc's `freeifaddrs` takes. Null if there is no memory.
pub fn list(world: &World, process: usize) -> *mut ifaddrs {
    let devices = &world.host_of(process).devices;
    // SAFETY: the block has an entry for each device, and zeros are a value of one.
    unsafe {
        let entries = libc::calloc(devices.len(), size_of::<Entry>()).cast::<Entry>();
        if entries.is_null() {
            return ptr::null_mut();
        }
        for (number, &device) in devices.iter().enumerate() {
            let (entry, device, name) =
                (entries.add(number), &world.kernel.devices[device], format!("eth{number}"));
            (&mut (*entry).name)[..name.len()].copy_from_slice(name.as_bytes());
            (*entry).address = sockaddr(device.ip);
            (*entry).netmask = sockaddr(Ipv4Addr::from_bits(!(u32::MAX >> device.prefix_len)));
            (*entry).head.ifa_name = (&raw mut (*entry).name).cast();
            (*entry).head.ifa_addr = (&raw mut (*entry).address).cast();
            (*entry).head.ifa_netmask = (&raw mut (*entry).netmask).cast();
            (*entry).head.ifa_flags = if device.is_down { 0 } else { (IFF_UP | IFF_RUNNING) as _ };
            if number + 1 < devices.len() {
                (*entry).head.ifa_next = entry.add(1).cast();
            }
        }
        entries.cast()
    }
}
