//! What the tests of `net` share.

use std::fmt::Debug;

use testkit::{Resources, eventually_eq};
use ucma::{Error, ErrorKind};

/// `len` bytes that depend on `seed` and on their position.
pub fn pattern(seed: usize, len: usize) -> Vec<u8> {
    (0..len).map(|index| (seed * 31 + index * 7 + index / 251) as u8).collect()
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

pub fn set_limit(resource: libc::__rlimit_resource_t, soft: u64) {
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: the calls read and write the one struct.
    unsafe {
        assert_eq!(libc::getrlimit(resource, &mut limit), 0);
        limit.rlim_cur = soft.min(limit.rlim_max);
        assert_eq!(libc::setrlimit(resource, &limit), 0);
    }
}
