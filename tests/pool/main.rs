//! That a pool reuses what connections leave, and that nothing of one reaches the next.
#![cfg(feature = "verbs")]

mod reuse;
mod safety;
mod setup;
