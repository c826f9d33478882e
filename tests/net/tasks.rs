//! The cases again, with each call a future on a tokio runtime.

#[path = "cases/mod.rs"]
mod cases;

mod front_end {
    use std::ops::Range;
    use std::sync::LazyLock;
    use std::time::Duration;

    use tokio::runtime::{Builder, Runtime};
    use ucma::Result;
    use ucma::net::{Config, Message, ToAddresses, tokio as inner};
    use ucma::verbs::{Buffer, Completion, Region, RemoteRegion, Work, WorkError};

    /// It also checks that each future is `Send`.
    fn run<F: Future + Send>(future: F) -> F::Output {
        static RUNTIME: LazyLock<Runtime> =
            LazyLock::new(|| Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap());
        RUNTIME.block_on(future)
    }

    macro_rules! wrappers {
        ($($name:ident),*) => {$(
            #[derive(Debug)]
            pub struct $name(inner::$name);

            impl std::ops::Deref for $name {
                type Target = inner::$name;

                fn deref(&self) -> &inner::$name {
                    &self.0
                }
            }
        )*};
    }
    wrappers!(Listener, Incoming, Connection, Operation, SendHalf, RecvHalf);

    impl Listener {
        pub fn bind_with(address: impl ToAddresses + Send, config: &Config) -> Result<Self> {
            run(inner::Listener::bind_with(address, config)).map(Self)
        }

        pub fn accept(&self) -> Result<Connection> {
            run(self.0.accept()).map(Connection)
        }

        pub fn next(&self) -> Result<Incoming> {
            run(self.0.next()).map(Incoming)
        }
    }

    #[derive(Debug)]
    pub struct AnswerError(ucma::cm::AnswerError<inner::Incoming>);

    impl AnswerError {
        pub fn error(&self) -> &ucma::Error {
            self.0.error()
        }

        pub fn into_request(self) -> Option<Incoming> {
            self.0.into_request().map(Incoming)
        }
    }

    impl Incoming {
        pub fn accept_with(self, config: &Config) -> Result<Connection, AnswerError> {
            run(self.0.accept_with(config)).map(Connection).map_err(AnswerError)
        }

        pub fn reject(self, data: &[u8]) -> Result<(), AnswerError> {
            self.0.reject(data).map_err(AnswerError)
        }
    }

    impl Connection {
        pub fn connect_with(target: impl ToAddresses + Send, config: &Config) -> Result<Self> {
            run(inner::Connection::connect_with(target, config)).map(Self)
        }

        pub fn connect_many(
            targets: Vec<ucma::Address>,
            config: &Config,
            parallelism: usize,
        ) -> Vec<Result<Self>> {
            let outcomes = run(inner::Connection::connect_many(targets, config, parallelism));
            outcomes.into_iter().map(|outcome| outcome.map(Self)).collect()
        }

        pub fn send(&self, data: &[u8]) -> Result<()> {
            run(self.0.send(data))
        }

        pub fn recv(&self) -> Result<Message> {
            run(self.0.recv())
        }

        pub fn send_vectored(&self, slices: &[std::io::IoSlice<'_>]) -> Result<()> {
            run(self.0.send_vectored(slices))
        }

        pub fn recv_into(&self, into: &mut Vec<u8>) -> Result<()> {
            run(self.0.recv_into(into))
        }

        pub fn next_message(&self) -> Result<Option<Message>> {
            run(self.0.next_message())
        }

        pub fn write(&self, data: &[u8], target: RemoteRegion) -> Result<()> {
            run(self.0.write(data, target))
        }

        pub fn read(&self, into: &mut [u8], source: RemoteRegion) -> Result<()> {
            run(self.0.read(into, source))
        }

        pub fn write_ranges(
            &self,
            source: &Region,
            ranges: &[(Range<usize>, RemoteRegion)],
            timeout: Duration,
        ) -> Result<()> {
            run(self.0.write_ranges(source, ranges, timeout))
        }

        pub fn read_ranges(
            &self,
            sink: &Region,
            ranges: &[(Range<usize>, RemoteRegion)],
            timeout: Duration,
        ) -> Result<()> {
            run(self.0.read_ranges(sink, ranges, timeout))
        }

        pub fn start(&self, work: Work<'_>) -> Result<Operation, WorkError> {
            run(self.0.start(work)).map(Operation)
        }

        pub fn start_recv(&self, buffer: Buffer) -> Result<Operation, WorkError> {
            self.0.start_recv(buffer).map(Operation)
        }

        pub fn flush(&self) -> Result<()> {
            run(self.0.flush())
        }

        pub fn close(&self) -> Result<()> {
            run(self.0.close())
        }

        pub fn closed(&self) -> Result<()> {
            run(self.0.closed())
        }

        pub fn into_split(self) -> (SendHalf, RecvHalf) {
            let (send, recv) = self.0.into_split();
            (SendHalf(send), RecvHalf(recv))
        }
    }

    impl Operation {
        pub fn wait_any(operations: &[Self]) -> Result<usize> {
            run(inner::Operation::wait_any(operations.iter().map(|operation| &operation.0)))
        }

        pub fn wait(&mut self) -> Result<Completion, WorkError> {
            run(self.0.wait())
        }
    }

    impl SendHalf {
        pub fn send(&self, data: &[u8]) -> Result<()> {
            run(self.0.send(data))
        }
    }

    impl RecvHalf {
        pub fn recv(&self) -> Result<Message> {
            run(self.0.recv())
        }
    }
}
