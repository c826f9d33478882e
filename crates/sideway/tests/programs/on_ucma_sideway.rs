//! `peer.rs`, with ucma-sideway as its `sideway`.

extern crate ucma_sideway as sideway;

mod peer;

fn main() -> peer::Result {
    peer::main()
}
