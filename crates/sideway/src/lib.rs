//! [sideway](https://docs.rs/sideway) 0.4 without librdmacm.
//!
//! One line in `Cargo.toml` is the whole migration:
//!
//! ```toml
//! sideway = { package = "ucma-sideway", path = "PATH/crates/sideway" }   # or git = "URL"
//! ```
//!
//! [`ibverbs`] is sideway's own module, so its types still fit other crates that use sideway 0.4.
//! [`rdmacm`] has sideway's signatures and runs on [`ucma::cm`]. To use that API directly with
//! sideway's queue pairs, see [`bridge`].

mod attributes;
pub mod bridge;
mod devices;
pub mod rdmacm;

pub use stock::ibverbs;
pub use ucma;
