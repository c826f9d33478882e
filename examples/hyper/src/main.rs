//! Serves HTTP with hyper over RDMA: `cargo run -p ucma-hyper-example -- 0.0.0.0:8080`.
//!
//! It echoes the body of a POST, and greets any other request. Only the listener's type differs from TCP.

use std::convert::Infallible;

use http_body_util::Either;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Request, Response};
use hyper_util::rt::TokioIo;
use ucma::net::tokio::StreamListener;

async fn answer(request: Request<Incoming>) -> Result<Response<Either<Incoming, String>>, Infallible> {
    Ok(Response::new(match *request.method() {
        Method::POST => Either::Left(request.into_body()),
        _ => Either::Right("Hello over RDMA\n".to_owned()),
    }))
}

#[tokio::main]
async fn main() -> ucma::Result<()> {
    let address = std::env::args().nth(1).unwrap_or_else(|| "0.0.0.0:8080".to_owned());
    let listener = StreamListener::bind(address).await?;
    println!("listening on {}", listener.local_addr());
    loop {
        let stream = listener.accept().await?;
        tokio::spawn(async move {
            let peer = stream.peer_addr();
            let serving = http1::Builder::new().serve_connection(TokioIo::new(stream), service_fn(answer));
            if let Err(error) = serving.await {
                eprintln!("{peer}: {error}");
            }
        });
    }
}
