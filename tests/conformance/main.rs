//! Every command and event of the connection manager, on the real kernel. `docs/conformance.md`
//! says which test covers what.

mod addressing;
mod backports;
mod channels;
mod data_path;
mod datagrams;
mod devices;
mod differential;
mod drops;
mod environment;
mod examples;
#[cfg(feature = "tokio")]
mod futures;
mod handshake;
mod layouts;
mod options;
mod packaging;
mod pair;
mod states;
mod support;
