//! Serves HTTP with axum and gRPC with tonic over RDMA, and the same gRPC service over TCP:
//!
//! ```sh
//! cargo run -p ucma-web-example --bin web_server -- 0.0.0.0:8080 0.0.0.0:50051 0.0.0.0:50052
//! ```
//!
//! Only the listeners' types differ from TCP. iWARP shares its ports with TCP, so each has its own.

use std::error::Error;

use axum::Router;
use axum::body::Body;
use axum::extract::ConnectInfo;
use axum::routing::get;
use tonic::service::InterceptorLayer;
use tonic::transport::Server;
use tonic::transport::server::TcpIncoming;
use ucma::Address;
use ucma::net::tokio::StreamListener;

async fn greet(ConnectInfo(peer): ConnectInfo<Address>) -> String {
    format!("Hello over RDMA, {peer}\n")
}

async fn echo(body: Body) -> Body {
    body
}

fn log(request: tonic::Request<()>) -> tonic::Result<tonic::Request<()>> {
    if let Some(peer) = request.remote_addr() {
        println!("a call from {peer}");
    }
    Ok(request)
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [http, grpc, tcp] = arguments.as_slice() else {
        return Err("usage: web_server HTTP_ADDRESS GRPC_ADDRESS TCP_ADDRESS".into());
    };
    let http = StreamListener::bind(http.as_str()).await?;
    let grpc = StreamListener::bind(grpc.as_str()).await?;
    let tcp = TcpIncoming::bind(tcp.parse()?)?;
    println!("listening on {} {} {}", http.local_addr(), grpc.local_addr(), tcp.local_addr()?);

    let pages = Router::new().route("/", get(greet).post(echo));
    let (_reporter, health) = tonic_health::server::health_reporter();
    let services = || Server::builder().layer(InterceptorLayer::new(log)).add_service(health.clone());
    tokio::select! {
        outcome = axum::serve(http, pages.into_make_service_with_connect_info::<Address>()) => outcome?,
        outcome = services().serve_with_incoming(grpc.into_incoming()) => outcome?,
        outcome = services().serve_with_incoming(tcp) => outcome?,
    }
    Ok(())
}
