//! Transfers on real devices.

#[path = "../common/mod.rs"]
mod common;
mod examples;
mod faults;

use testkit::{Fabric, PATIENCE, Rails, Resources, eventually_eq, on_both};
use ucma::ErrorKind;
use ucma_transfer::{Config, Memory};

use crate::common::{End, connect, send_checked};

/// A busy machine can stall the guest for longer than a session waits by default.
fn patient() -> Config {
    Config::new().timeout(PATIENCE)
}

fn on_rails(rails: &Rails) -> [End; 2] {
    connect(&patient(), &rails.addresses(0), &rails.addresses(1))
}

macro_rules! on_one_adapter {
    ($($case:ident),+) => {
        on_both!($($case),+);
        $(fn $case(fabric: Fabric) {
            common::cases::$case(connect(&patient(), &[fabric.v4(0).ip()], &[fabric.v4(0).ip()]));
        })+
    };
}
with_cases!(on_one_adapter);

on_both!(ipv6_works_and_nothing_is_left_behind);
on_both!(guest: a_forked_child_gets_errors_and_harms_nothing);

#[cfg(feature = "tracing")]
on_both!(a_rail_that_comes_up_is_traced);

#[cfg(feature = "tracing")]
fn a_rail_that_comes_up_is_traced(fabric: Fabric) {
    use tracing::span::{Attributes, Id, Record};
    use tracing::{Event, Metadata, field::Field};

    struct Lines(std::sync::mpsc::Sender<String>);
    impl tracing::Subscriber for Lines {
        fn enabled(&self, metadata: &Metadata<'_>) -> bool {
            metadata.target() == "ucma_transfer"
        }
        fn event(&self, event: &Event<'_>) {
            event.record(&mut |_: &Field, value: &dyn std::fmt::Debug| {
                drop(self.0.send(format!("{value:?}")))
            });
        }
        fn new_span(&self, _: &Attributes<'_>) -> Id {
            Id::from_u64(1)
        }
        fn record(&self, _: &Id, _: &Record<'_>) {}
        fn record_follows_from(&self, _: &Id, _: &Id) {}
        fn enter(&self, _: &Id) {}
        fn exit(&self, _: &Id) {}
    }

    let ((sender, lines), ip) = (std::sync::mpsc::channel(), fabric.v4(0).ip());
    tracing::subscriber::set_global_default(Lines(sender)).unwrap();
    let _ends = connect(&patient(), &[ip], &[ip]);
    assert_eq!(lines.try_recv().unwrap(), format!("the rail from {ip} to {ip} is up"));
}

fn ipv6_works_and_nothing_is_left_behind(fabric: Fabric) {
    let (before, here) = (Resources::current(), [fabric.v6(0).ip()]);
    let [client, server] = connect(&patient(), &here, &here);
    send_checked(&server, &client, 100_000);
    drop((client.session.send(b"", vec![client.block(1, 100)]), client, server));
    eventually_eq(Resources::current, before);
}

fn a_forked_child_gets_errors_and_harms_nothing(fabric: Fabric) {
    let [client, server] = connect(&patient(), &[fabric.v4(0).ip()], &[fabric.v4(0).ip()]);
    let (sending, mut status) = (client.session.send(b"", vec![client.block(1, 100)]), -1);
    // SAFETY: the child only fails some calls, and glibc lets it allocate.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            let kinds =
                [sending.wait().unwrap_err().kind(), Memory::new(&client.endpoint, 1).unwrap_err().kind()];
            drop((client, server));
            libc::_exit((kinds != [ErrorKind::ProcessChanged; 2]).into());
        }
        libc::waitpid(child, &mut status, 0);
    }
    assert_eq!(status, 0);
    testkit::assert_offsets(1, 0, &server.request().receive(vec![server.block(2, 100)]).wait().unwrap()[0]);
    sending.wait().unwrap();
}
