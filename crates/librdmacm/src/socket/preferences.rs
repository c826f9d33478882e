//! What a socket's options are set to, and what they start as.

use std::fs;
use std::time::Duration;

use ucma::cm::PathRecord;
use ucma::internal::ProcessLocal;
use ucma::internal::stream::{Settings, giving_up_with_the_kernel, with_settings};
use ucma::net::Config;

use super::preload;

/// An accepted socket gets its listener's.
#[derive(Clone, Default)]
pub struct Preferences {
    pub sizes: Settings,
    pub backlog: u32,
    pub reuse_address: bool,
    pub only_v6: Option<bool>,
    pub type_of_service: Option<u8>,
    pub path: Option<PathRecord>,
    pub keep_alive: bool,
    /// In seconds. It is 0 until it is set, or keep-alive is turned on.
    pub keep_idle: u32,
    // These are only read back.
    pub no_delay: bool,
    pub urgent_inline: bool,
    pub linger_off: bool,
}

impl Preferences {
    /// All but keep-alive, which is set on the stream.
    pub fn config(&self) -> Config {
        let mut config = Config::new().backlog(self.backlog).reuse_address(self.reuse_address);
        if let Some(only) = self.only_v6 {
            config = config.only_v6(only);
        }
        if let Some(value) = self.type_of_service {
            config = config.type_of_service(value);
        }
        if let Some(path) = self.path {
            config = config.path(path);
        }
        // On iWARP a plain TCP server may never answer, and the fallback to TCP waits for the failure.
        if preload::is_loaded() {
            config = giving_up_with_the_kernel(config);
        }
        with_settings(config, self.sizes)
    }

    pub fn set_keep_alive(&mut self, is_on: bool) {
        self.keep_alive = is_on;
        if is_on && self.keep_idle == 0 {
            self.keep_idle = number_in("/proc/sys/net/ipv4/tcp_keepalive_time").unwrap_or(7200).max(1);
        }
    }

    pub fn keep_alive_interval(&self) -> Option<Duration> {
        self.keep_alive.then(|| Duration::from_secs(self.keep_idle.into()))
    }
}

/// The administrator's choices, from the files that rsocket(7) names.
pub struct Defaults {
    pub preferences: Preferences,
    /// How long a call polls before it sleeps.
    pub polling_time: Duration,
}

impl Defaults {
    pub fn get() -> &'static Self {
        static DEFAULTS: ProcessLocal<Defaults> = ProcessLocal::new();
        DEFAULTS.get()
    }
}

impl Default for Defaults {
    fn default() -> Self {
        let chosen = |file, usual| number_in(&format!("/etc/rdma/rsocket/{file}")).unwrap_or(usual);
        let usual = Settings::default();
        let sizes = Settings {
            send_buffer: chosen("wmem_default", usual.send_buffer),
            receive_buffer: chosen("mem_default", usual.receive_buffer),
            send_queue: chosen("sqsize_default", usual.send_queue),
            receive_queue: chosen("rqsize_default", usual.receive_queue),
            inline: chosen("inline_default", usual.inline),
            mappings: chosen("iomap_size", usual.mappings),
        };
        Self {
            preferences: Preferences { sizes, ..Preferences::default() },
            polling_time: Duration::from_micros(chosen("polling_time", 10).into()),
        }
    }
}

fn number_in(file: &str) -> Option<u32> {
    fs::read_to_string(file).ok()?.split_whitespace().next()?.parse().ok()
}
