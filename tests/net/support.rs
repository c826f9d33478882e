//! What the tests of `net` share.

use std::fmt::Debug;

use testkit::{Resources, eventually_eq};
use ucma::{Error, ErrorKind};

/// `len` bytes that depend on `seed` and on their position.
pub fn pattern(seed: usize, len: usize) -> Vec<u8> {
    // The period is prime, and copying it is much faster under emulation than computing each byte.
    const PERIOD: usize = 65_521;
    let period: Vec<_> =
        (0..len.min(PERIOD)).map(|index| (seed * 31 + index * 7 + index / 251) as u8).collect();
    let mut bytes = period.repeat(len.div_ceil(PERIOD));
    bytes.truncate(len);
    bytes
}

#[track_caller]
pub fn assert_fails<T: Debug>(outcome: Result<T, impl Into<Error>>, kind: ErrorKind, words: &str) -> Error {
    let error = outcome.map_err(Into::into).unwrap_err();
    assert!(error.kind() == kind && error.to_string().contains(words), "{error:?}");
    error
}

#[track_caller]
pub fn assert_nothing_is_left() {
    eventually_eq(Resources::current, Resources::default());
}

/// The bytes that the process has pinned.
pub fn locked_bytes() -> usize {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let sizes = status.lines().filter(|line| line.starts_with("VmPin") || line.starts_with("VmLck"));
    sizes.map(|line| line.split_whitespace().nth(1).unwrap().parse::<usize>().unwrap() << 10).sum()
}

/// Root has no limit, so this also becomes nobody.
pub fn limit_locked_memory(bytes: u64) {
    set_limit(libc::RLIMIT_MEMLOCK, bytes);
    // SAFETY: the call touches no memory.
    assert_eq!(unsafe { libc::setuid(65534) }, 0);
}

pub fn set_limit(resource: libc::__rlimit_resource_t, soft: u64) {
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: the calls read and write the one struct.
    unsafe {
        assert_eq!(libc::getrlimit(resource, &mut limit), 0);
        limit.rlim_cur = soft.min(limit.rlim_max);
        assert_eq!(libc::setrlimit(resource, &limit), 0);
    }
}
