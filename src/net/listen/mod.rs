//! A server's side: listening, and handing out the clients that call.

mod acceptor;
mod client;
mod queue;

pub use acceptor::Acceptor;
pub use client::Client;
