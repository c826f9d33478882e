//! The wire is neither encrypted nor authenticated. A stream carries TLS as a TCP socket does.

use std::io::{Read, Write};
use std::sync::Arc;
use std::thread;

use rustls::pki_types::PrivatePkcs8KeyDer;
use rustls::{ClientConfig, ClientConnection, RootCertStore, ServerConfig, ServerConnection, StreamOwned};
use testkit::{Fabric, offsets, on_both};

use crate::pair::pair;

on_both!(rustls_runs_over_a_stream);

fn rustls_runs_over_a_stream(fabric: Fabric) -> Result<(), Box<dyn std::error::Error>> {
    let identity = rcgen::generate_simple_self_signed(["storage-3".into()])?;
    let key = PrivatePkcs8KeyDer::from(identity.signing_key.serialize_der());
    let mut roots = RootCertStore::empty();
    roots.add(identity.cert.der().clone())?;
    #[expect(deprecated, reason = "the default provider takes minutes to build")]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let client_config = ClientConfig::builder_with_provider(Arc::clone(&provider))
        .with_safe_default_protocol_versions()?
        .with_root_certificates(roots)
        .with_no_client_auth();
    let server_config = ServerConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(vec![identity.cert.into()], key.into())?;

    let ((client, server), secret) = (pair(fabric), offsets(1, 0..100_000));
    let mut client =
        StreamOwned::new(ClientConnection::new(Arc::new(client_config), "storage-3".try_into()?)?, client);
    let mut server = StreamOwned::new(ServerConnection::new(Arc::new(server_config))?, server);
    let reader = thread::spawn(move || {
        let mut bytes = Vec::new();
        server.read_to_end(&mut bytes).map(|_| bytes)
    });
    client.write_all(&secret)?;
    client.conn.send_close_notify();
    client.flush()?;
    assert!(reader.join().unwrap()? == secret);
    Ok(())
}
