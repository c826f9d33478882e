//! Many connections at once.

mod long {
    use std::thread;
    use std::time::Duration;

    use testkit::{CountingAllocator, Fabric, on_both, open_descriptors};
    use ucma::net::{self, Config, tokio::Connection, tokio::Listener};

    use crate::runtime::runtime;
    use crate::support::{assert_nothing_is_left, set_limit};

    on_both!(
        a_thousand_threads_connect_at_once,
        a_thousand_tasks_connect_at_once,
        five_thousand_are_held_and_used
    );

    /// An emulated guest on a busy machine can take longer over a thousand handshakes than the default allows.
    fn patient() -> Config {
        Config::new().connect_timeout(Duration::from_secs(300))
    }

    fn a_thousand_threads_connect_at_once(fabric: Fabric) {
        set_limit(libc::RLIMIT_NOFILE, u64::MAX);
        let listener = net::Listener::bind_with(fabric.v4(0), &patient()).unwrap();
        let (address, start) = (listener.local_addr(), std::sync::Barrier::new(1000));
        thread::scope(|scope| {
            let dial = || {
                start.wait();
                net::Connection::connect_with(address, &patient())
            };
            let clients: Vec<_> = (0..1000).map(|_| scope.spawn(dial)).collect();
            let servers = scope.spawn(|| std::iter::from_fn(|| listener.accept().ok()).collect::<Vec<_>>());
            let clients: Vec<_> = clients.into_iter().map(|client| client.join().unwrap()).collect();
            listener.shutdown();
            let failures: Vec<_> = clients.iter().filter_map(|client| client.as_ref().err()).collect();
            assert!(failures.is_empty(), "{} failed, first {}", failures.len(), failures[0]);
            // A request that its client has just given up on may be accepted too.
            assert!(servers.join().unwrap().len() >= 1000);
        });
    }

    fn a_thousand_tasks_connect_at_once(fabric: Fabric) {
        hold(fabric, 1000, 1000);
    }

    fn five_thousand_are_held_and_used(fabric: Fabric) {
        hold(fabric, 5000, 64);
    }

    /// Both ends of `count` connections are in this process.
    fn hold(fabric: Fabric, count: usize, parallelism: usize) {
        set_limit(libc::RLIMIT_NOFILE, u64::MAX);
        runtime().block_on(async {
            let listener = Listener::bind_with(fabric.v4(0), &patient()).await.unwrap();
            let targets = vec![listener.local_addr(); count];
            let (heap, descriptors) = (CountingAllocator::live_bytes(), open_descriptors());
            let server = tokio::spawn(async move {
                loop {
                    let connection = listener.accept().await.unwrap();
                    tokio::spawn(async move {
                        while let Ok(message) = connection.recv().await {
                            connection.send(&message).await.unwrap();
                        }
                    });
                }
            });
            let clients = Connection::connect_many(targets, &patient(), parallelism).await;
            let clients: Vec<_> = clients.into_iter().map(Result::unwrap).collect();
            for (number, client) in clients.iter().enumerate() {
                client.send(&number.to_le_bytes()).await.unwrap();
                assert_eq!(*client.recv().await.unwrap(), number.to_le_bytes());
            }
            let ends = 2 * count;
            assert_eq!((open_descriptors() - descriptors) / ends, 1);
            println!("heap for each end: {} B", (CountingAllocator::live_bytes() - heap) / ends);
            for client in clients {
                client.close().await.unwrap();
            }
            server.abort();
        });
        assert_nothing_is_left();
    }
}
