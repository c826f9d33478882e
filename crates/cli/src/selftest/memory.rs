//! The scenarios on reading and writing the peer's memory.

use std::time::Duration;

use ucma::net::Connection;
use ucma::verbs::{Access, Region, RemoteRegion};

use super::dialogue::{SIZES, ask, drain, tell};
use crate::failure::Result;
use crate::pattern;

const REGION_LEN: usize = 64 << 10;

pub fn write_and_read(connection: &Connection) -> Result {
    let region = RemoteRegion::from_bytes(&ask(connection)?)?;
    for (round, len) in (0..).zip(SIZES.into_iter().chain([REGION_LEN])) {
        let target = region.slice(REGION_LEN - len..)?;
        let (written, mut read) = (pattern::generate(round, len), vec![1; len]);
        connection.write(&written, target)?;
        connection.read(&mut read, target)?;
        pattern::check(&written, &read)?;
    }
    Ok(connection.close()?)
}

/// Moves more ranges than a queue holds, in chains of which only the last is signalled. At the peer they lie in the
/// opposite order.
pub fn scatter_and_gather(connection: &Connection, timeout: Duration) -> Result {
    let remote = RemoteRegion::from_bytes(&ask(connection)?)?;
    let (mut ranges, mut end) = (Vec::new(), 0);
    for len in SIZES.repeat(4) {
        end += len;
        ranges.push((end - len..end, remote.slice(REGION_LEN - end..)?.slice(..len)?));
    }
    let (pd, written) = (connection.protection_domain(), pattern::generate(0, end));
    let (source, sink) = (Region::new(pd, end, Access::NONE)?, Region::new(pd, end, Access::READ_SINK)?);
    source.write_at(0, &written)?;
    connection.write_ranges(&source, &ranges, timeout)?;
    connection.read_ranges(&sink, &ranges, timeout)?;

    let mut read = vec![0; end];
    sink.read_at(0, &mut read)?;
    pattern::check(&written, &read)?;
    Ok(connection.close()?)
}

pub fn offer(connection: &Connection) -> Result {
    let access = Access::REMOTE_READ | Access::REMOTE_WRITE;
    let region = Region::new(connection.protection_domain(), REGION_LEN, access)?;
    tell(connection, &region.remote().to_bytes())?;
    drain(connection)
}
