//! `peer.rs`, with sideway as its `sideway`.

extern crate stock as sideway;

mod peer;

fn main() -> peer::Result {
    peer::main()
}
