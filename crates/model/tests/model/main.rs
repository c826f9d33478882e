//! The checks behind `docs/guarantees.md`, apart from the stress program.

mod checker;
mod interleavings;
mod properties;
mod scenarios;
mod world;
