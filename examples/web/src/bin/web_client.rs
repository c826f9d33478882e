//! Asks `web_server` for its health: over RDMA, or over TCP if no RDMA device leads there.
//!
//! ```sh
//! cargo run -p ucma-web-example --bin web_client -- http://storage-3:50051 http://storage-3:50052
//! ```

use std::error::Error;
use std::iter;

use tonic::transport::Endpoint;
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_client::HealthClient;
use ucma::ErrorKind;
use ucma::net::tokio::Connector;

fn lacks_rdma(error: &(dyn Error + 'static)) -> bool {
    let mut causes = iter::successors(Some(error), |&error| error.source());
    let kind = causes.find_map(|cause| cause.downcast_ref()).map(ucma::Error::kind);
    matches!(kind, Some(ErrorKind::NoDevice | ErrorKind::NotInstalled))
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [rdma, tcp] = arguments.as_slice() else {
        return Err("usage: web_client RDMA_URI TCP_URI".into());
    };
    let (rdma, tcp): (Endpoint, Endpoint) = (rdma.parse()?, tcp.parse()?);
    let (transport, channel) = match rdma.connect_with_connector(Connector::default()).await {
        Err(error) if lacks_rdma(&error) => ("TCP", tcp.connect().await?),
        outcome => ("RDMA", outcome?),
    };

    let answer = HealthClient::new(channel).check(HealthCheckRequest::default()).await?;
    println!("{:?} over {transport}", answer.into_inner().status());
    Ok(())
}
