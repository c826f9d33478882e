//! What the tests share.

use testkit::PATIENCE;
use ucma::net::Config;

/// The defaults, with deadlines that suit a busy machine and still end a hung test.
pub fn config() -> Config {
    Config::new().io_timeout(PATIENCE).connect_timeout(PATIENCE).close_timeout(PATIENCE)
}
