//! What becomes of bytes that are on their way when an end stops, or changes its memory.

use std::thread;
use std::time::Duration;

use testkit::{Impairment, eventually};
use ucma::Result;
use ucma::cm::{EventKind, QpAttributes, QpState};
use ucma::internal::sys::IBV_QP_ACCESS_FLAGS;
use ucma::verbs::{Access, Buffer, Region, Work};

use super::{End, Place, pair};

/// Long enough for an emulated guest to act while a packet is on its way.
const DELAY: Duration = Duration::from_millis(600);
/// From this length on, Soft-iWARP gives TCP the pages of unsignalled work.
const PAGE: usize = 4096;
const OLD: u8 = 1;
const NEW: u8 = 2;

/// The link between the two ends.
enum Link {
    Simulated(ucma_sim::Fabric),
    Real(Impairment),
}

impl Link {
    /// Ends a cut too.
    fn delay(&self, delay: Duration) {
        match self {
            Self::Simulated(fabric) => {
                let host = fabric.host("test");
                fabric.delay(&host, &host, delay);
                fabric.heal(&host, &host);
            }
            Self::Real(impairment) => impairment.change(&format!("delay {}ms", delay.as_millis())),
        }
    }

    fn heal(&self) {
        self.delay(Duration::ZERO);
    }

    fn cut(&self) {
        match self {
            Self::Simulated(fabric) => fabric.cut(&fabric.host("test"), &fabric.host("test")),
            Self::Real(impairment) => impairment.change("loss 100%"),
        }
    }
}

macro_rules! scenarios {
    ($($name:ident),* $(,)?) => {
        mod simulated {$(
            #[test]
            fn $name() {
                crate::support::on_both(0..3, |fabric| {
                    super::$name(super::Place::simulated(fabric), &super::Link::Simulated(fabric.clone())).unwrap();
                });
            }
        )*}

        mod real {
            $(fn $name(fabric: testkit::Fabric) -> ucma::Result<()> {
                let _in_order = testkit::OrderedLink::new();
                let link = super::Link::Real(testkit::Impairment::new(fabric, "delay 0ms"));
                super::$name(super::Place::real(fabric), &link)
            })*
            testkit::on_both!(guest: $($name),*);
        }
    };
}

scenarios!(
    a_write_outlives_its_sender,
    only_tcp_resends_for_a_sender_that_is_gone,
    a_stopped_queue_pair_takes_no_late_write,
    a_dead_key_takes_no_late_write,
    only_roce_heeds_the_rights_of_a_queue_pair,
    roce_reads_the_source_again_for_a_resend,
    an_atomic_that_is_resent_counts_once,
    tcp_has_the_pages_of_long_unsignalled_work,
    tcp_has_the_pages_of_a_long_read_response,
    tcp_delivers_after_a_close_unless_a_message_crosses_it,
);

/// Stores behind the library's back, as only `unsafe` code can while work names the memory.
fn fill(region: &Region, byte: u8) {
    // SAFETY: the region has that length, and lends no slice.
    unsafe { region.as_ptr().write_bytes(byte, region.len()) };
}

fn filled(end: &End, len: usize, access: Access) -> Result<Region> {
    Region::new(end.pd(), len, access).inspect(|region| fill(region, OLD))
}

fn last_byte(region: &Region) -> u8 {
    let mut byte = [0];
    region.read_at(region.len() - 1, &mut byte).unwrap();
    byte[0]
}

/// Posts a write, and lets it leave. Gives its source.
fn start_write(client: &End, target: &Region) -> Result<Region> {
    let source = filled(client, target.len(), Access::NONE)?;
    client.qp.post(Work::write(source.slice(..)?, target.remote()))?;
    thread::sleep(DELAY / 6);
    Ok(source)
}

/// A client, a server, and the server's region of zeros.
fn pair_with_target(place: Place, len: usize) -> Result<(End, End, Region)> {
    let (client, server) = pair(place)?;
    let target = Region::new(server.pd(), len, Access::REMOTE_WRITE)?;
    Ok((client, server, target))
}

fn a_write_outlives_its_sender(place: Place, link: &Link) -> Result<()> {
    let (client, _server, target) = pair_with_target(place, PAGE)?;
    link.delay(DELAY);
    let source = start_write(&client, &target)?;
    drop(client);
    fill(&source, NEW);
    eventually("the write lands", || last_byte(&target) != 0);
    assert_eq!(last_byte(&target), OLD);
    Ok(())
}

fn only_tcp_resends_for_a_sender_that_is_gone(place: Place, link: &Link) -> Result<()> {
    let (client, server, target) = pair_with_target(place, 64)?;
    link.cut();
    start_write(&client, &target)?;
    client.id.disconnect(&client.qp)?;
    link.heal();
    server.expect(EventKind::Disconnected)?;
    thread::sleep(2 * DELAY);
    assert_eq!(last_byte(&target), if place.is_iwarp { OLD } else { 0 });
    Ok(())
}

fn a_stopped_queue_pair_takes_no_late_write(place: Place, link: &Link) -> Result<()> {
    let [failed, mut reset, destroyed] = [(); 3].map(|()| pair_with_target(place, 64).unwrap());
    link.delay(DELAY);
    start_write(&failed.0, &failed.2)?;
    failed.1.qp.modify(&QpAttributes::state_only(QpState::Error))?;
    start_write(&reset.0, &reset.2)?;
    // Soft-iWARP has no reset.
    if place.is_iwarp {
        reset.1.id.disconnect(&reset.1.qp)?
    } else {
        drop(reset.1.qp.reset()?)
    }
    start_write(&destroyed.0, &destroyed.2)?;
    drop(destroyed.1.qp);
    thread::sleep(2 * DELAY);
    assert_eq!([&failed.2, &reset.2, &destroyed.2].map(last_byte), [0; 3]);
    Ok(())
}

fn a_dead_key_takes_no_late_write(place: Place, link: &Link) -> Result<()> {
    let (client, server) = pair(place)?;
    let target = Region::register(server.pd(), vec![0; 64], Access::REMOTE_WRITE)?;
    server.qp.post_receive(1, ())?;
    link.delay(DELAY);
    start_write(&client, &target)?;
    let memory: Vec<u8> = target.into_inner().unwrap();
    assert!(server.next()?.result().is_err());
    assert_eq!(memory, [0; 64]);
    Ok(())
}

fn only_roce_heeds_the_rights_of_a_queue_pair(place: Place, link: &Link) -> Result<()> {
    let (client, server, target) = pair_with_target(place, 64)?;
    link.delay(DELAY);
    start_write(&client, &target)?;
    let mut no_rights = QpAttributes::default();
    no_rights.mask = IBV_QP_ACCESS_FLAGS;
    server.qp.modify(&no_rights)?;
    assert_eq!(client.next()?.is_success(), place.is_iwarp);
    if place.is_iwarp {
        eventually("the write lands", || last_byte(&target) == OLD);
    } else {
        assert_eq!(last_byte(&target), 0);
    }
    Ok(())
}

fn roce_reads_the_source_again_for_a_resend(place: Place, link: &Link) -> Result<()> {
    let (client, _server, target) = pair_with_target(place, PAGE)?;
    link.cut();
    fill(&start_write(&client, &target)?, NEW);
    link.heal();
    client.next()?.result()?;
    eventually("the write lands", || last_byte(&target) != 0);
    assert_eq!(last_byte(&target), if place.is_iwarp { OLD } else { NEW });
    Ok(())
}

/// The answer takes longer than the device waits. iWARP has no atomics, so there it is a message.
fn an_atomic_that_is_resent_counts_once(place: Place, link: &Link) -> Result<()> {
    let (client, server) = pair(place)?;
    (0..2).try_for_each(|token| server.qp.post_receive(token, ()))?;
    link.delay(DELAY);
    if !place.is_iwarp {
        let counter = Region::new(server.pd(), 8, Access::REMOTE_ATOMIC)?;
        for count in 0..2u64 {
            let add = Work::fetch_add(Buffer::new(client.pd(), 8)?, counter.remote(), 1);
            assert_eq!(*client.run(add)?.into_buffer().unwrap(), count.to_ne_bytes());
        }
    }
    client.run(Work::send(()))?.result()?;
    server.next()?.result()?;
    thread::sleep(2 * DELAY);
    assert!(server.qp.receive_cq().poll()?.is_none());
    Ok(())
}

fn tcp_has_the_pages_of_long_unsignalled_work(place: Place, link: &Link) -> Result<()> {
    let (client, server) = pair(place)?;
    let source = filled(&client, PAGE, Access::NONE)?;
    let [long, short, signalled] =
        [PAGE, PAGE - 1, PAGE].map(|len| Region::new(server.pd(), len, Access::REMOTE_WRITE).unwrap());
    let write =
        |target: &Region| source.slice(..target.len()).map(|bytes| Work::write(bytes, target.remote()));
    link.delay(DELAY);
    post_unsignalled(&client, &source, &long);
    post_unsignalled(&client, &source, &short);
    client.run(write(&signalled)?)?.result()?;
    fill(&source, NEW);
    eventually("the writes land", || last_byte(&signalled) != 0);
    assert_lent_on_iwarp(place, link, &long);
    assert_eq!([&short, &signalled].map(last_byte), [OLD, OLD]);
    Ok(())
}

/// Linux 6.12 delivers the later contents, and 6.1 the earlier. The simulator does as the worse.
#[track_caller]
fn assert_lent_on_iwarp(place: Place, link: &Link, target: &Region) {
    let expected: &[u8] = match link {
        _ if !place.is_iwarp => &[OLD],
        Link::Real(_) if testkit::kernel_version() < (6, 12) => &[OLD, NEW],
        _ => &[NEW],
    };
    assert!(expected.contains(&last_byte(target)), "{} is not in {expected:?}", last_byte(target));
}

/// Goes straight to the provider, since the library may choose to signal such work.
fn post_unsignalled(client: &End, source: &Region, target: &Region) {
    use ucma::internal::sys::*;
    // SAFETY: the objects are alive, the source is as long as the target, and zeros are a request.
    unsafe {
        let (qp, lkey) = (client.qp.as_raw().cast::<ibv_qp>(), (*source.as_raw().cast::<ibv_mr>()).lkey);
        let mut range = ibv_sge { addr: source.as_ptr() as u64, length: target.len() as u32, lkey };
        let mut request: ibv_send_wr = std::mem::zeroed();
        (request.opcode, request.sg_list, request.num_sge) = (IBV_WR_RDMA_WRITE, &raw mut range, 1);
        (request.wr.rdma.remote_addr, request.wr.rdma.rkey) =
            (target.remote().address(), target.remote().key());
        let post = (*(*qp).context).ops.post_send.unwrap();
        assert_eq!(post(qp, &raw mut request, &mut std::ptr::null_mut()), 0);
    }
}

fn tcp_has_the_pages_of_a_long_read_response(place: Place, link: &Link) -> Result<()> {
    let (client, server) = pair(place)?;
    let source = filled(&server, PAGE, Access::REMOTE_READ)?;
    let sinks = [PAGE, PAGE - 1].map(|len| Region::new(client.pd(), len, Access::READ_SINK).unwrap());
    link.delay(2 * DELAY);
    for sink in &sinks {
        client.qp.post(Work::read(sink.slice(..)?, source.remote().slice(..sink.len())?))?;
    }
    // The responses have left, and have not arrived. No fence holds them back any more.
    thread::sleep(3 * DELAY);
    server.qp.modify(&QpAttributes::state_only(QpState::Error))?;
    fill(&source, NEW);
    (0..2).try_for_each(|_| client.next()?.result())?;
    assert_lent_on_iwarp(place, link, &sinks[0]);
    assert_eq!(last_byte(&sinks[1]), OLD);
    Ok(())
}

fn tcp_delivers_after_a_close_unless_a_message_crosses_it(place: Place, link: &Link) -> Result<()> {
    for is_crossed in [false, true] {
        link.heal();
        // More than TCP sends before its first acknowledgement.
        let (client, server, target) = pair_with_target(place, 200 << 10)?;
        client.qp.post_receive(1, ())?;
        link.delay(DELAY);
        start_write(&client, &target)?;
        client.next()?.result()?;
        client.id.disconnect(&client.qp)?;
        if is_crossed {
            server.qp.post(Work::send(()))?;
            assert!(!place.is_iwarp || server.next()?.is_success());
        }
        server.expect(EventKind::Disconnected)?;
        assert!(client.next()?.is_flushed());
        assert_eq!(last_byte(&target), if place.is_iwarp && is_crossed { 0 } else { OLD });
    }
    Ok(())
}
