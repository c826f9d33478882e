//! Connection management.

pub mod communication_manager;
