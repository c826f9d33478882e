//! Setting a stream up.

use super::memory::Memory;
use super::traffic::Rsocket;
use crate::cm::{Identifier, ReadDepths, Transport};
use crate::net::config::Config;
use crate::net::conn::{Handshake, Info, PROBE_SLOTS, ProbePlan, open_queues};
use crate::net::locked_memory;
use crate::net::proto::messages::Role;
use crate::net::proto::rsocket::{self, Hello, Machine, Plan, Settings};
use crate::net::queues::{Queues, Shape};
use crate::verbs::ring::Layout;
use crate::verbs::{Device, RemoteRegion};
use crate::{Address, Error, ErrorKind, Result};

const DEFAULT_BACKLOG: usize = 128;

/// Streams that nobody has accepted may have full buffers up to this part of the limit on locked memory.
const BACKLOG_SHARE: u64 = 16;

/// The config as a stream's handshake uses it.
pub fn for_streams(config: &Config) -> Result<Config> {
    if let Some(name) = config.message_setting() {
        let cause = format!("`{name}` is a setting for messages, which a stream cannot honour");
        return Err(Error::new(ErrorKind::InvalidInput, "use the settings", cause).with_errno(libc::EINVAL));
    }
    // rdma-core's listener answers with the depths that it was offered, and fails if its device has fewer.
    Ok(config.clone().read_depths(ReadDepths::new(1, 1)))
}

fn plan(config: &Config, transport: rsocket::Transport, deepest: u32) -> Result<Plan> {
    let send_queue = config.queue_depth.unwrap_or(config.stream.send_queue);
    let settings = Settings { inline: config.max_inline, send_queue, ..config.stream };
    Plan::new(settings, transport, deepest.saturating_sub(PROBE_SLOTS))
}

fn shape(plan: &Plan, config: &Config) -> Shape {
    Shape {
        send_depth: plan.send_depth() + PROBE_SLOTS,
        receive_depth: plan.receive_depth(),
        max_inline: plan.inline(),
        rings: Layout {
            send_slots: plan.send_depth(),
            send_len: plan.settings().send_buffer as usize,
            receive_slots: plan.receive_depth(),
            receive_len: plan.receive_len(),
        },
        serves_probes: false,
        shares_cq: config.shares_queues,
    }
}

/// What one stream locks on an adapter. A listener can serve any device, so it reckons with that on all.
fn locked_bytes(config: &Config) -> u64 {
    // SAFETY: the call touches no memory.
    let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as u64;
    let Settings { send_buffer, receive_buffer, .. } = config.stream.normalized();
    let [sends, receives] = [send_buffer, receive_buffer].map(|len| u64::from(len).next_multiple_of(page));
    let plan = plan(config, rsocket::Transport::Immediate, u32::MAX);
    // Its tables take a page.
    sends + receives + page + plan.map_or(0, |plan| shape(&plan, config).locked_by_adapter(page))
}

impl Handshake for Rsocket {
    /// A plan brings every size into range.
    fn check(_: &Config, _: Option<&Device>) -> Result<()> {
        Ok(())
    }

    fn screen(peer: Address, private_data: &[u8]) -> Result<()> {
        Hello::parse(Hello::in_request_from(peer, private_data)).map(drop)
    }

    fn backlog(config: &Config) -> (usize, usize) {
        let most = if config.backlog == 0 { DEFAULT_BACKLOG } else { config.backlog as usize };
        let affordable =
            |limit: u64| (limit / BACKLOG_SHARE / locked_bytes(config)).clamp(1, most as u64) as usize;
        (most, locked_memory::limit().map_or(most, affordable))
    }

    fn with_least_memory(config: &Config) -> Config {
        let mut config = config.clone().stream_buffers(0, 0).queue_depth(0);
        config.stream.receive_queue = 0;
        config
    }

    fn open(id: &Identifier, device: &Device, config: &Config) -> Result<(Self, Queues)> {
        let transport = match device.transport() {
            Transport::Iwarp => rsocket::Transport::Send,
            _ => rsocket::Transport::Immediate,
        };
        let mut plan = plan(config, transport, device.limits().queue_depth)?;
        let shape = shape(&plan, config);
        let mut queues = open_queues(id, device, config, shape)?;
        plan.set_inline(queues.qp().max_inline() as u32);
        let memory = Memory::new(&queues.set.pd, &plan)?;
        let hello = plan.prepare(&mut memory.on(Some(&mut queues.rings)))?;
        Ok((
            Self {
                plan,
                memory,
                hello,
                machine: None,
                peer_byte: None,
                is_iwarp: queues.is_iwarp(),
                positions: Default::default(),
            },
            queues,
        ))
    }

    fn private_data(&mut self, _: &Config, role: Role, peer: Address) -> Result<Vec<u8>> {
        Ok(if role == Role::Client { Hello::request_to(peer, &self.hello) } else { self.hello.into() })
    }

    fn meet(&mut self, info: &mut Info) -> Result<()> {
        let bytes = &info.peer_private_data;
        let bytes = if info.role == Role::Server { Hello::in_request_from(info.peer, bytes) } else { bytes };
        let hello = Hello::parse(bytes)?;
        self.peer_byte = hello.readable_byte().map(|byte| RemoteRegion::new(byte.address, 1, byte.key));
        self.machine = Some(Machine::held(self.plan, hello));
        Ok(())
    }

    /// Every rsocket takes empty writes, which are its own keep-alive.
    fn probe_plan(&self, _: &Queues, config: &Config, info: &Info) -> Result<ProbePlan> {
        let sink = Some(self.memory.read_sink());
        Ok(ProbePlan {
            is_expected: true,
            may_read: info.may_probe_by_reading(config, self.peer_byte.is_some()),
            target: self.peer_byte,
            sink,
        })
    }
}
