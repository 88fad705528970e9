//! A cluster's certificate authority.

use std::sync::Arc;

use anyhow::Result;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DistinguishedName, DnType, IsCa, KeyPair};
use rustls::{ClientConfig, RootCertStore, crypto::CryptoProvider};

/// rcgen's default curve, P-384, makes every handshake several times as costly for both of its ends.
pub fn new_key() -> Result<KeyPair> {
    Ok(KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)?)
}

pub fn provider() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::aws_lc_rs::default_provider())
}

pub struct Authority {
    issuer: CertifiedIssuer<'static, KeyPair>,
    pub client: Arc<ClientConfig>,
}

pub struct Leaf {
    pub certificate: rcgen::Certificate,
    pub key: KeyPair,
}

impl Leaf {
    pub fn server_config(&self) -> Result<Arc<rustls::ServerConfig>> {
        let key = rustls::pki_types::PrivateKeyDer::Pkcs8(self.key.serialize_der().into());
        let builder = rustls::ServerConfig::builder_with_provider(provider()).with_safe_default_protocol_versions()?;
        Ok(Arc::new(builder.with_no_client_auth().with_single_cert(vec![self.certificate.der().clone()], key)?))
    }
}

impl Authority {
    pub fn new() -> Result<Self> {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.distinguished_name.push(DnType::CommonName, "kubernetes");
        let issuer = CertifiedIssuer::self_signed(params, new_key()?)?;
        let mut roots = RootCertStore::empty();
        roots.add(issuer.der().clone())?;
        let builder = ClientConfig::builder_with_provider(provider()).with_safe_default_protocol_versions()?;
        let mut client = builder.with_root_certificates(roots).with_no_client_auth();
        client.resumption = rustls::client::Resumption::disabled();
        Ok(Self { issuer, client: Arc::new(client) })
    }

    pub fn pem(&self) -> String {
        self.issuer.pem()
    }

    pub fn issue(&self, name: &str, group: &str, hosts: &[String], expired: bool) -> Result<Leaf> {
        let mut params = CertificateParams::new(hosts)?;
        params.distinguished_name = DistinguishedName::new();
        params.distinguished_name.push(DnType::CommonName, name);
        params.distinguished_name.push(DnType::OrganizationName, group);
        if expired {
            params.not_after = rcgen::date_time_ymd(2020, 1, 1);
        }
        let key = new_key()?;
        Ok(Leaf { certificate: params.signed_by(&key, &self.issuer)?, key })
    }

    /// A server's certificate. Its common name is how a client tells which backend it reached.
    pub fn serving(&self, host: &crate::Host, names_vips: bool) -> Result<Leaf> {
        let mut hosts = vec![
            "kubernetes.default.svc".into(),
            crate::SERVICE.ip().to_string(),
            host.v4.to_string(),
            host.v6.to_string(),
        ];
        if names_vips {
            let vips = [
                crate::LOOPBACK_VIP,
                crate::LOOPBACK_VIP6,
                crate::PACKET_VIP,
                crate::PACKET_VIP6,
                crate::FLOATING_VIP,
                crate::FLOATING_VIP6,
            ];
            hosts.extend(
                vips.iter().map(|vip| vip.ip().to_string()).chain(["localhost", crate::ENDPOINT_NAME].map(Into::into)),
            );
        }
        self.issue(&format!("backend<{}>", host.number), "lab", &hosts, false)
    }
}
