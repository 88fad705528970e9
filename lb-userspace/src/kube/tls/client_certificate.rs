//! The client's certificate and key.

use anyhow::{Context, Result, ensure};
use rustls::{
    crypto::aws_lc_rs::sign::any_supported_type,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    sign::CertifiedKey,
};

/// Both arguments are PEM, and may be one file that holds both.
pub fn load(certificates: &[u8], key: &[u8]) -> Result<CertifiedKey> {
    let chain: Vec<_> =
        CertificateDer::pem_slice_iter(certificates).collect::<Result<_, _>>().context("the certificate is not PEM")?;
    let leaf = chain.first().context("the certificate's file holds no certificate")?;
    let key = PrivateKeyDer::from_pem_slice(key).context("the key's file holds no unencrypted key in PEM")?;
    let key =
        any_supported_type(&key).context("the key is not RSA of 2,048 bits or more, Ed25519, P-256, P-384 or P-521")?;
    // This is the only one of webpki's parsers that reads X.509 version 1, which MicroK8s issues.
    let certified = webpki::anchor_from_trusted_cert(leaf).context("the certificate is not valid X.509")?;
    let is_pair = key.public_key().is_none_or(|public| public == webpki::spki_for_anchor(&certified));
    ensure!(is_pair, "the key does not belong to the certificate");
    Ok(CertifiedKey::new(chain, key))
}
