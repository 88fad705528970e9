//! The agent's own TLS. Clients' traffic never passes through it.
//!
//! An anonymous handshake always completes, and the certificate is judged afterwards: that works before the CA is known,
//! and leaves no error in the log of an apiserver that turns out not to be ours. A connection that will carry
//! credentials verifies the server first, unless the kubeconfig says to skip that.

mod authority;
pub mod client_certificate;

use std::{
    error::Error,
    io,
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use rustls::{
    AlertDescription, CertificateError, ClientConfig, DigitallySignedStruct, OtherError, SignatureScheme,
    client::{
        Resumption,
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
    },
    crypto::{
        CryptoProvider, WebPkiSupportedAlgorithms,
        aws_lc_rs::{self, kx_group},
        verify_tls12_signature, verify_tls13_signature,
    },
    pki_types::{CertificateDer, ServerName, UnixTime},
    sign::{CertifiedKey, SingleCertAndKey},
};
use tokio::{net::TcpStream, time::timeout};
use tokio_rustls::{TlsConnector, client::TlsStream};

use crate::sys::direct;

pub use self::authority::{Authority, Chain, Rejection};

/// Nearly every apiserver's certificate has this name, whatever address it is reached at.
pub const CLUSTER_NAME: &str = "kubernetes.default.svc";
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);

/// What one side of a connection trusts and presents. The default is anonymous, and trusts anyone.
#[derive(Clone, Default)]
pub struct Settings {
    pub authority: Option<Arc<Authority>>,
    pub client_certificate: Option<Arc<CertifiedKey>>,
}

impl Settings {
    pub fn config_for(&self, server: IpAddr) -> Result<ClientConfig, rustls::Error> {
        let verifier = Arc::new(Verifier { authority: self.authority.clone(), server });
        // A post-quantum key would not fit a small packet, and probes could then not tell a bad MTU from a hang.
        let kx_groups = vec![kx_group::X25519, kx_group::SECP256R1, kx_group::SECP384R1];
        let provider = CryptoProvider { kx_groups, ..aws_lc_rs::default_provider() };
        let builder = ClientConfig::builder_with_provider(provider.into()).with_safe_default_protocol_versions()?;
        let builder = builder.dangerous().with_custom_certificate_verifier(verifier);
        let mut config = match &self.client_certificate {
            Some(key) => builder.with_client_cert_resolver(Arc::new(SingleCertAndKey::from(key.clone()))),
            None => builder.with_no_client_auth(),
        };
        // A resumed session would hide a certificate that has changed.
        config.resumption = Resumption::disabled();
        Ok(config)
    }
}

fn algorithms() -> WebPkiSupportedAlgorithms {
    aws_lc_rs::default_provider().signature_verification_algorithms
}

fn rejected(rejection: Rejection) -> rustls::Error {
    rustls::Error::Other(OtherError(Arc::new(rejection)))
}

#[derive(Debug)]
struct Verifier {
    authority: Option<Arc<Authority>>,
    server: IpAddr,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        authority::check_key_size(leaf).map_err(rejected)?;
        if let Some(authority) = &self.authority {
            let chain = Chain([leaf].into_iter().chain(intermediates).map(|der| der.clone().into_owned()).collect());
            authority.verify(&chain, self.server).map_err(rejected)?;
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        cert: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls12_signature(message, cert, signature, &algorithms())
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        cert: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls13_signature(message, cert, signature, &algorithms())
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        algorithms().supported_schemes()
    }
}

pub async fn handshake(stream: TcpStream, settings: &Settings) -> io::Result<(TlsStream<TcpStream>, Chain)> {
    handshake_with(CLUSTER_NAME, stream, settings).await
}

async fn handshake_with(
    host: &str,
    stream: TcpStream,
    settings: &Settings,
) -> io::Result<(TlsStream<TcpStream>, Chain)> {
    let name = ServerName::try_from(host.to_owned()).map_err(io::Error::other)?;
    stream.set_nodelay(true)?;
    let config = settings.config_for(stream.peer_addr()?.ip()).map_err(io::Error::other)?;
    let stream = TlsConnector::from(Arc::new(config)).connect(name, stream).await?;
    let chain = Chain(stream.get_ref().1.peer_certificates().unwrap_or_default().to_vec());
    Ok((stream, chain))
}

/// Completes a handshake, so that the apiserver logs no error, and returns the certificates.
pub async fn certificates(stream: TcpStream) -> io::Result<Chain> {
    Ok(timeout(HANDSHAKE_TIMEOUT, handshake(stream, &Settings::default())).await??.1)
}

/// Connects to an address only to read its certificates.
pub async fn fetch(address: SocketAddr) -> io::Result<Chain> {
    fetch_as(CLUSTER_NAME, address).await
}

/// The same for the certificates that a client gets when it dials `host`.
pub async fn fetch_as(host: &str, address: SocketAddr) -> io::Result<Chain> {
    let stream = timeout(CONNECT_TIMEOUT, direct::connect(address)).await??;
    Ok(timeout(HANDSHAKE_TIMEOUT, handshake_with(host, stream, &Settings::default())).await??.1)
}

/// Says why, if an error shows a working TLS server with which our TLS has too little in common.
pub fn incompatibility(error: &(dyn Error + 'static)) -> Option<&'static str> {
    use AlertDescription::{CertificateRequired, HandshakeFailure, InsufficientSecurity, ProtocolVersion};
    use rustls::Error::{AlertReceived, InvalidCertificate, PeerIncompatible};
    let mut causes = std::iter::successors(Some(error), |&error| error.source());
    match causes.find_map(|cause| cause.downcast_ref::<io::Error>()?.get_ref()?.downcast_ref())? {
        AlertReceived(HandshakeFailure | InsufficientSecurity | ProtocolVersion) | PeerIncompatible(_) => {
            Some("we share no TLS version, cipher or kind of key with it")
        }
        AlertReceived(CertificateRequired) => Some("it requires a client certificate"),
        rustls::Error::Other(OtherError(cause)) if matches!(cause.downcast_ref(), Some(Rejection::Unsupported(_))) => {
            Some("its certificate cannot be checked")
        }
        InvalidCertificate(CertificateError::BadSignature) => None,
        InvalidCertificate(_) => Some("we cannot read its certificate"),
        _ => None,
    }
}
