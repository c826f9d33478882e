//! `ucma-sideway` against sideway itself.
//!
//! The folder `either` is compiled twice, once with each crate as its `sideway`, so whatever it says of
//! this crate is also shown to be true of the original.

#![expect(clippy::duplicate_mod, reason = "one source, two crates")]

mod additions;
mod devices;
mod hazards;
mod pairings;

/// Nothing of ours takes part, so it is compiled in every run and run in the long one.
#[path = "either"]
mod long {
    use stock as sideway;

    mod behaviour;
    mod signatures;
    pub mod support;
}

#[path = "either"]
mod on_ucma {
    use ucma_sideway as sideway;

    mod behaviour;
    mod signatures;
    pub mod support;
}
