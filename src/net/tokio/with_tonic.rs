//! What lets tonic serve and dial a [`Stream`].

use std::task::{Context, Poll};

use futures_util::future::BoxFuture;
use http::Uri;
use http::uri::Scheme;
use hyper_util::rt::TokioIo;
use tonic::transport::server::{Connected, TcpConnectInfo};
use tower_service::Service;

use super::stream::Stream;
use crate::net::config::Config;
use crate::{Error, ErrorKind, Result};

/// TCP's type, so that `Request::remote_addr` works.
impl Connected for Stream {
    type ConnectInfo = TcpConnectInfo;

    fn connect_info(&self) -> TcpConnectInfo {
        TcpConnectInfo {
            local_addr: self.local_addr().as_socket_addr(),
            remote_addr: self.peer_addr().as_socket_addr(),
        }
    }
}

/// Connects a [`Stream`] to a URI's host and port, for tonic's `Endpoint::connect_with_connector`.
#[derive(Clone, Debug, Default)]
pub struct Connector(Config);

impl Connector {
    /// One that connects with `config`.
    pub fn new(config: Config) -> Self {
        Self(config)
    }
}

impl Service<Uri> for Connector {
    type Response = TokioIo<Stream>;
    type Error = Error;
    type Future = BoxFuture<'static, Result<TokioIo<Stream>>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, uri: Uri) -> Self::Future {
        let config = self.0.clone();
        Box::pin(async move { Stream::connect_with(target(&uri)?, &config).await.map(TokioIo::new) })
    }
}

fn target(uri: &Uri) -> Result<String> {
    let Some(host) = uri.host() else {
        return Err(Error::new(ErrorKind::InvalidInput, "connect", format!("the URI `{uri}` has no host")));
    };
    let usual_port = if uri.scheme() == Some(&Scheme::HTTPS) { 443 } else { 80 };
    Ok(format!("{host}:{}", uri.port_u16().unwrap_or(usual_port)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_uri_gives_its_host_and_port() {
        let target = |uri| target(&Uri::from_static(uri));
        assert_eq!(target("http://user@storage-3:7471/path").unwrap(), "storage-3:7471");
        assert_eq!(target("http://[2001:db8::1]").unwrap(), "[2001:db8::1]:80");
        assert_eq!(target("HTTPS://192.0.2.1").unwrap(), "192.0.2.1:443");
        assert_eq!(target("/path").unwrap_err().kind(), ErrorKind::InvalidInput);
    }
}
