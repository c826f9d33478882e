//! Callers and peers at their least convenient.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Wake, Waker};
use std::thread;
use std::time::Duration;

use testkit::{Fabric, eventually, on_both, on_iwarp, on_roce};
use ucma::cm::ReadDepths;
use ucma::net::{Config, Connection, Listener, Pool, tokio};
use ucma::verbs::RemoteRegion;

use crate::runtime::runtime;

on_both!(the_largest_settings_work_or_fail_cleanly);
on_roce!(
    a_cancelled_accept_wakes_one_that_waits,
    a_waker_that_panics_stops_nothing_else,
    a_waker_may_use_the_connection_when_the_budget_is_spent,
);
on_iwarp!(guest: work_that_fails_to_start_is_accounted_for);

fn connect(listener: &Listener, config: &Config) -> (Connection, Connection) {
    thread::scope(|scope| {
        let server = scope.spawn(|| listener.accept().unwrap());
        (Connection::connect_with(listener.local_addr(), config).unwrap(), server.join().unwrap())
    })
}

#[derive(Default)]
struct Flag {
    is_set: AtomicBool,
    panics: bool,
}

impl Flag {
    /// Polls `future` with this as its waker.
    fn finds_pending(self: &Arc<Self>, future: impl Future + Unpin) -> bool {
        pin!(future).poll(&mut Context::from_waker(&Waker::from(Arc::clone(self)))).is_pending()
    }

    #[track_caller]
    fn wait(&self) {
        eventually("the waker is woken", || self.is_set.load(Ordering::Acquire));
    }
}

impl Wake for Flag {
    fn wake(self: Arc<Self>) {
        self.is_set.store(true, Ordering::Release);
        if self.panics {
            // Unlike `panic!`, this prints no backtrace, which is slow under emulation.
            std::panic::resume_unwind(Box::new(()));
        }
    }
}

fn a_cancelled_accept_wakes_one_that_waits(fabric: Fabric) {
    let runtime = runtime();
    let listener = runtime.block_on(tokio::Listener::bind(fabric.v4(0))).unwrap();
    let address = listener.local_addr();
    loop {
        let (first_flag, second_flag) = (Arc::<Flag>::default(), Arc::<Flag>::default());
        let (mut first, mut second) = (Box::pin(listener.accept()), Box::pin(listener.accept()));
        assert!(first_flag.finds_pending(&mut first));
        let client = thread::spawn(move || Connection::connect(address));
        first_flag.wait();
        // The worker can finish the answer within this poll, which leaves nothing to cancel.
        if !first_flag.finds_pending(&mut first) {
            continue;
        }
        assert!(second_flag.finds_pending(&mut second));
        drop(first);
        second_flag.wait();
        let server = runtime.block_on(second).unwrap();
        return assert_eq!(client.join().unwrap().unwrap().local_addr(), server.peer_addr());
    }
}

fn a_waker_that_panics_stops_nothing_else(fabric: Fabric) {
    let runtime = runtime();
    let listener = runtime.block_on(tokio::Listener::bind(fabric.v4(0))).unwrap();
    let address = listener.local_addr();
    let (faulty, sound) = (Arc::new(Flag { panics: true, ..Flag::default() }), Arc::<Flag>::default());
    let (mut first, mut second) = (Box::pin(listener.accept()), Box::pin(listener.accept()));
    assert!(faulty.finds_pending(&mut first) && sound.finds_pending(&mut second));

    let client = thread::spawn(move || Connection::connect(address));
    sound.wait();
    let server = runtime.block_on(second).unwrap();
    assert_eq!(client.join().unwrap().unwrap().local_addr(), server.peer_addr());
}

fn the_largest_settings_work_or_fail_cleanly(fabric: Fabric) {
    let never = Duration::MAX;
    let config = Config::new()
        .connect_timeout(never)
        .close_timeout(never)
        .io_timeout(never)
        .keep_alive(never)
        .rnr_delay(never)
        .retry_count(u8::MAX)
        .read_depths(ReadDepths::new(u8::MAX, u8::MAX))
        .max_inline(u32::MAX)
        .backlog(u32::MAX)
        .max_pending(usize::MAX)
        .pool(&Pool::new(usize::MAX));
    let listener = Listener::bind_with(fabric.v4(0), &config).unwrap();
    for too_large in [
        Config::new().queue_depth(u32::MAX),
        Config::new().receive_buffers(u32::MAX, 1),
        Config::new().receive_buffers(1, usize::MAX),
    ] {
        let error = Connection::connect_with(listener.local_addr(), &too_large).unwrap_err();
        assert_eq!(error.kind(), ucma::ErrorKind::InvalidInput, "{error}");
    }

    let (client, server) = connect(&listener, &config);
    client.send(b"ping").unwrap();
    assert_eq!(&*server.recv_timeout(never).unwrap(), b"ping");
    client.close().unwrap();
    server.close().unwrap();
}

/// Soft-iWARP fails the post of a read that was not negotiated, and keeps it at the head of the queue. A
/// send that races a disconnect takes the same path.
fn work_that_fails_to_start_is_accounted_for(fabric: Fabric) {
    let config = Config::new().read_depths(ReadDepths::new(0, 0)).close_timeout(Duration::MAX);
    let (client, _server) = connect(&Listener::bind(fabric.v4(0)).unwrap(), &config);
    assert!(client.read(&mut [0; 8], RemoteRegion::new(1, 8, 1)).is_err());
    assert!(client.send(b"stuck behind it").is_err());
    client.close().unwrap();
}

testkit::on_roce!(a_connection_that_ends_before_it_is_confirmed_still_tells_the_client);

fn a_connection_that_ends_before_it_is_confirmed_still_tells_the_client(fabric: Fabric) -> ucma::Result<()> {
    use testkit::PATIENCE;
    use ucma::cm::{EventChannel, EventKind, Params, PortSpace, QpState};
    use ucma::verbs::{CompletionQueue, Device, ProtectionDomain, QueuePair, Work};

    let listener = Listener::bind_with(fabric.v4(0), &Config::new().receive_buffers(1, 4))?;
    let channel = EventChannel::open()?;
    let id = channel.id_builder(PortSpace::Tcp).resolve_addr(None, listener.local_addr(), PATIENCE)?;
    channel.next_timeout(PATIENCE)?.require(EventKind::AddressResolved)?;
    id.resolve_route(PATIENCE)?;
    channel.next_timeout(PATIENCE)?.require(EventKind::RouteResolved)?;
    let device = Device::open(id.device()?)?;
    let (pd, cq) = (ProtectionDomain::new(&device)?, CompletionQueue::new(&device, 32)?);
    let qp = QueuePair::builder(&pd, &cq).max_inline(64).build()?;
    id.connect_manual(qp.number(), &Params::new())?;
    let server = listener.accept()?;
    channel.next_timeout(PATIENCE)?.require(EventKind::ConnectResponse)?;
    for state in [QpState::Init, QpState::ReadyToReceive, QpState::ReadyToSend] {
        qp.modify(&id.qp_attributes(state)?)?;
    }

    qp.post(Work::send(b"too long"))?;
    assert!(server.recv().is_err());
    id.establish_manual()?;
    assert_eq!(channel.next_timeout(PATIENCE)?.kind(), EventKind::Disconnected);
    Ok(())
}

/// As the waker of an executor that polls inline does.
fn a_waker_may_use_the_connection_when_the_budget_is_spent(fabric: Fabric) {
    use ::tokio::task::coop::{consume_budget, has_budget_remaining, unconstrained};

    struct Inline(Arc<tokio::Connection>);

    impl Wake for Inline {
        fn wake(self: Arc<Self>) {
            let _ = pin!(unconstrained(self.0.flush())).poll(&mut Context::from_waker(Waker::noop()));
        }
    }

    // Outside its workers, this kind of runtime does not put off the wake-up of a task that must yield.
    let runtime =
        ::tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_io().build().unwrap();
    runtime.block_on(async {
        let listener = tokio::Listener::bind(fabric.v4(0)).await.unwrap();
        let (client, server) =
            ::tokio::join!(tokio::Connection::connect(listener.local_addr()), listener.accept());
        let (client, server) = (Arc::new(client.unwrap()), server.unwrap());
        let waker = Waker::from(Arc::new(Inline(Arc::clone(&client))));
        let mut recv = pin!(client.recv());
        assert!(recv.as_mut().poll(&mut Context::from_waker(&waker)).is_pending());
        while has_budget_remaining() {
            consume_budget().await;
        }
        assert!(recv.as_mut().poll(&mut Context::from_waker(&waker)).is_pending());
        server.send(b"at last").await.unwrap();
        assert_eq!(&*recv.await.unwrap(), b"at last");
    });
}
