//! One gRPC call after another with tonic, over a `Stream` or over TCP. One thread runs both ends.

use std::net::{IpAddr, SocketAddr};

use tonic::transport::server::TcpIncoming;
use tonic::transport::{Channel, Endpoint, Server};
use tonic_health::ServingStatus;
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_client::HealthClient;
use ucma::net::tokio::{Connector, StreamListener};

use crate::{Figures, Result};

/// Each request has the name of a service, of `size` bytes.
pub fn calls(ip: IpAddr, size: usize, count: usize, is_rdma: bool) -> Result<Figures> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let request = HealthCheckRequest { service: "s".repeat(size) };
    let mut client =
        HealthClient::new(runtime.block_on(serve(SocketAddr::new(ip, 0), &request.service, is_rdma))?);
    let mut round = async || {
        for _ in 0..count {
            client.check(request.clone()).await?;
        }
        Ok(())
    };
    Figures::of_rounds(count, || runtime.block_on(round()))
}

async fn serve(local: SocketAddr, service: &str, is_rdma: bool) -> Result<Channel> {
    let (reporter, health) = tonic_health::server::health_reporter();
    reporter.set_service_status(service, ServingStatus::Serving).await;
    let server = Server::builder().add_service(health);
    if is_rdma {
        let listener = StreamListener::bind(local).await?;
        let endpoint = Endpoint::try_from(format!("http://{}", listener.local_addr()))?;
        tokio::spawn(server.serve_with_incoming(listener.into_incoming()));
        Ok(endpoint.connect_with_connector(Connector::default()).await?)
    } else {
        let listener = TcpIncoming::bind(local)?.with_nodelay(Some(true));
        let endpoint = Endpoint::try_from(format!("http://{}", listener.local_addr()?))?;
        tokio::spawn(server.serve_with_incoming(listener));
        Ok(endpoint.connect().await?)
    }
}
