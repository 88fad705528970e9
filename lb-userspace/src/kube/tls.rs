//! TLS for probes. The handshake always completes, and the certificate is judged afterwards: that works before the CA
//! is known, and leaves no error in the log of an apiserver that turns out not to be ours. Nothing secret is ever sent
//! on such a connection.

use std::{io, net::IpAddr, sync::Arc};

use anyhow::{Context, Result};
use lb_core::model::address::is_localhost;
use rustls::{
    ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme,
    client::{
        WebPkiServerVerifier,
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
    },
    crypto::{CryptoProvider, WebPkiSupportedAlgorithms, ring, verify_tls12_signature, verify_tls13_signature},
    pki_types::{CertificateDer, ServerName, UnixTime},
    server::ParsedCertificate,
};
use tokio::net::TcpStream;
use tokio_rustls::{TlsConnector, client::TlsStream};

/// Every apiserver's certificate has this name, whatever address it is reached at.
pub const CLUSTER_NAME: &str = "kubernetes.default.svc";

/// The certificates that a server presented, its own first.
#[derive(Clone, Debug, Default)]
pub struct Chain(Vec<CertificateDer<'static>>);

impl Chain {
    /// The hosts by which a client can dial `ip` and accept this certificate.
    pub fn hosts_for(&self, ip: IpAddr) -> Vec<String> {
        let localhost = is_localhost(ip).then(|| "localhost".into());
        [ip.to_string()].into_iter().chain(localhost).filter(|host| self.names(host)).collect()
    }

    pub fn names(&self, host: &str) -> bool {
        let (Some(leaf), Ok(name)) = (self.0.first(), ServerName::try_from(host)) else { return false };
        ParsedCertificate::try_from(leaf).is_ok_and(|leaf| rustls::client::verify_server_name(&leaf, &name).is_ok())
    }
}

/// The cluster's CA.
pub struct Authority(Arc<WebPkiServerVerifier>);

impl Authority {
    pub fn new(roots: &[Vec<u8>]) -> Result<Self> {
        let mut store = RootCertStore::empty();
        store.add_parsable_certificates(roots.iter().map(|der| der.as_slice().into()));
        let verifier = WebPkiServerVerifier::builder_with_provider(store.into(), provider()).build();
        Ok(Self(verifier.context("the certificate authority holds no usable certificate")?))
    }

    pub fn verify(&self, chain: &Chain) -> Result<()> {
        let (leaf, rest) = chain.0.split_first().context("it sent no certificate")?;
        self.0.verify_server_cert(leaf, rest, &CLUSTER_NAME.try_into()?, &[], UnixTime::now())?;
        Ok(())
    }
}

#[derive(Debug)]
struct DeferredVerifier(WebPkiSupportedAlgorithms);

impl ServerCertVerifier for DeferredVerifier {
    fn verify_server_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        cert: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls12_signature(message, cert, signature, &self.0)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        cert: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls13_signature(message, cert, signature, &self.0)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.supported_schemes()
    }
}

#[expect(deprecated, reason = "ring has no post-quantum key exchange, but clients' traffic never uses our TLS")]
fn provider() -> Arc<CryptoProvider> {
    Arc::new(ring::default_provider())
}

fn anonymous() -> Result<Arc<ClientConfig>, rustls::Error> {
    let provider = provider();
    let verifier = Arc::new(DeferredVerifier(provider.signature_verification_algorithms));
    let builder = ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions()?;
    Ok(Arc::new(builder.dangerous().with_custom_certificate_verifier(verifier).with_no_client_auth()))
}

/// `config` is for a connection that will carry credentials, and must verify the server itself.
pub async fn handshake(
    stream: TcpStream,
    config: Option<Arc<ClientConfig>>,
) -> io::Result<(TlsStream<TcpStream>, Chain)> {
    let name = ServerName::try_from(CLUSTER_NAME).map_err(io::Error::other)?;
    stream.set_nodelay(true)?;
    let config = config.map_or_else(anonymous, Ok).map_err(io::Error::other)?;
    let stream = TlsConnector::from(config).connect(name, stream).await?;
    let chain = Chain(stream.get_ref().1.peer_certificates().unwrap_or_default().to_vec());
    Ok((stream, chain))
}

/// Completes a handshake, so that the apiserver logs no error, and returns the certificates.
pub async fn certificates(stream: TcpStream) -> io::Result<(TlsStream<TcpStream>, Chain)> {
    tokio::time::timeout(std::time::Duration::from_secs(5), handshake(stream, None)).await?
}

/// Connects to an address only to read its certificates.
pub async fn fetch(address: std::net::SocketAddr) -> io::Result<Chain> {
    let stream = tokio::time::timeout(std::time::Duration::from_secs(3), TcpStream::connect(address)).await??;
    Ok(certificates(stream).await?.1)
}
