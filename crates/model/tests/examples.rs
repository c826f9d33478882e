//! The library's examples on a simulated fabric, with a seeded fault in the middle of a client's run.

use std::cell::RefCell;
use std::fmt::Display;
use std::time::Duration;
use std::{fs, thread};

use ucma_sim::{Adapter, Fabric, Host, Process, Simulation};

include!(concat!(env!("OUT_DIR"), "/examples.rs"));

thread_local! {
    static COMMAND: RefCell<String> = const { RefCell::new(String::new()) };
}

/// Stands in for `std::env::args`.
fn arguments() -> impl Iterator<Item = String> {
    COMMAND.with_borrow(|command| command.split(' ').map(str::to_owned).collect::<Vec<_>>()).into_iter()
}

fn start<E: Display + 'static>(
    host: &Host,
    main: fn() -> Result<(), E>,
    words: &str,
) -> Process<Result<(), String>> {
    let command = format!("example {words}");
    host.spawn(move || {
        COMMAND.set(command);
        main().map_err(|error| error.to_string())
    })
}

/// The client may fail, but must end. The server must then serve another, after a restart if it was struck itself.
fn survives<S: Display + 'static, C: Display + 'static>(
    (server, server_words): (fn() -> Result<(), S>, &str),
    (client, client_words): (fn() -> Result<(), C>, &str),
    check: impl Fn(&Fabric, &str) + Clone + Send + Sync + 'static,
) {
    for adapter in [Adapter::ROCE, Adapter::IWARP] {
        let (check, words) = (check.clone(), [server_words, client_words].map(str::to_owned));
        Simulation::new().adapter(adapter).seeds(0..8).run(move |fabric| {
            let (there, here) = (fabric.host("server"), fabric.host("client"));
            let address = format!("{}:7471", there.ip());
            let [server_words, client_words] = words.clone().map(|words| words.replace("ADDRESS", &address));
            let serving = start(&there, server, &server_words);
            let mut first = Some(start(&here, client, &client_words));

            thread::sleep(Duration::from_micros(fabric.random(0..600)));
            match fabric.seed() % 8 {
                0 => first.take().into_iter().for_each(Process::kill),
                1 => first.take().into_iter().for_each(|_| here.crash()),
                2 => here.remove_device(),
                3 => here.fail_call(fabric.random(0..10) as u32),
                4 => serving.kill(),
                5 => there.crash(),
                6 => fabric.delay(&here, &there, Duration::from_millis(fabric.random(1..200))),
                _ => {
                    fabric.cut(&here, &there);
                    thread::sleep(Duration::from_secs(1 << fabric.random(0..8)));
                    fabric.heal(&here, &there);
                }
            }
            first.map(Process::join);

            if matches!(fabric.seed() % 8, 4 | 5) {
                start(&there, server, &server_words);
            }
            thread::sleep(Duration::from_secs(120));
            start(&fabric.host("another"), client, &client_words).join().unwrap();
            check(fabric, &address);
        });
    }
}

#[test]
fn echo() {
    survives((echo_server::main, "ADDRESS"), (echo_client::main, "ADDRESS"), |_, _| {});
}

#[test]
fn echo_under_tokio() {
    survives((tokio_server::main, "ADDRESS"), (echo_client::main, "ADDRESS"), |_, _| {});
}

#[test]
fn echo_under_mio() {
    survives((mio_server::main, "ADDRESS"), (echo_client::main, "ADDRESS"), |_, _| {});
}

#[test]
fn on_the_connection_manager() {
    survives((cm_server::main, "ADDRESS"), (cm_client::main, "ADDRESS hello"), |_, _| {});
}

#[test]
fn key_value() {
    survives(
        (key_value::main, "serve ADDRESS"),
        (key_value::main, "put ADDRESS colour blue"),
        |fabric, address| {
            start(&fabric.host("reader"), key_value::main, &format!("get {address} colour")).join().unwrap();
        },
    );
}

#[test]
fn file_transfer() {
    let folder = std::env::temp_dir().join(format!("ucma-examples-{}", std::process::id()));
    let bytes: Vec<_> = (0..600_000).map(|index| (index % 251) as u8).collect();
    fs::create_dir_all(&folder).unwrap();
    fs::write(folder.join("original"), &bytes).unwrap();

    let (path, copy) = (folder.display(), folder.join("copy"));
    let (serve, put) = (format!("serve ADDRESS {path}"), format!("put ADDRESS copy {path}/original"));
    survives((file_transfer::main, &serve), (file_transfer::main, &put), move |_, _| {
        assert!(fs::read(&copy).unwrap() == bytes);
        fs::remove_file(&copy).unwrap();
    });
    fs::remove_dir_all(folder).unwrap();
}
