//! The client's certificate and key, of any kind and version that Go accepts.

use std::{fmt, sync::Arc};

use anyhow::{Context, Result, ensure};
use p521::{
    ecdsa::{DerSignature, signature::Signer as _},
    pkcs8::{DecodePrivateKey, EncodePublicKey},
};
use rsa::pkcs1::DecodeRsaPrivateKey;
use rustls::{
    SignatureAlgorithm, SignatureScheme,
    crypto::ring::sign::any_supported_type,
    pki_types::{CertificateDer, PrivateKeyDer, SubjectPublicKeyInfoDer, pem::PemObject},
    sign::{CertifiedKey, Signer, SigningKey},
};
use sha2::Sha256;

/// Both arguments are PEM, and may be one file that holds both.
pub fn load(certificates: &[u8], key: &[u8]) -> Result<CertifiedKey> {
    let chain: Vec<_> =
        CertificateDer::pem_slice_iter(certificates).collect::<Result<_, _>>().context("the certificate is not PEM")?;
    let leaf = chain.first().context("the certificate's file holds no certificate")?;
    let key = PrivateKeyDer::from_pem_slice(key).context("the key's file holds no unencrypted key in PEM")?;
    let key = match any_supported_type(&with_public_part(&key).unwrap_or_else(|| key.clone_key())) {
        Ok(key) => key,
        Err(_) => Arc::new(RustCryptoKey::parse(&key).context("the key is not RSA, Ed25519, P-256, P-384 or P-521")?),
    };
    // This is the only one of webpki's parsers that reads X.509 version 1, which MicroK8s issues.
    let certified = webpki::anchor_from_trusted_cert(leaf).context("the certificate is not valid X.509")?;
    let is_pair = key.public_key().is_none_or(|public| public == webpki::spki_for_anchor(&certified));
    ensure!(is_pair, "the key does not belong to the certificate");
    Ok(CertifiedKey::new(chain, key))
}

/// ring needs an elliptic curve key to include its public part, which the formats make optional.
fn with_public_part(key: &PrivateKeyDer) -> Option<PrivateKeyDer<'static>> {
    let der = key.secret_der();
    let complete = match p256::SecretKey::from_der(der) {
        Ok(key) => key.to_sec1_der(),
        Err(_) => p384::SecretKey::from_der(der).ok()?.to_sec1_der(),
    };
    Some(PrivateKeyDer::Sec1(complete.ok()?.to_vec().into()))
}

/// A key with which ring cannot sign. For RSA, that is one of under 2,048 or over 4,096 bits.
#[derive(Clone)]
enum RustCryptoKey {
    P521(p521::ecdsa::SigningKey),
    Rsa(rsa::PrivateKey),
}

impl RustCryptoKey {
    fn parse(key: &PrivateKeyDer) -> Option<Self> {
        let der = key.secret_der();
        if let Ok(key) = p521::SecretKey::from_der(der) {
            return Some(Self::P521(key.into()));
        }
        rsa::PrivateKey::from_pkcs8_der(der).or_else(|_| rsa::PrivateKey::from_pkcs1_der(der)).ok().map(Self::Rsa)
    }
}

impl fmt::Debug for RustCryptoKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.scheme().fmt(f)
    }
}

impl SigningKey for RustCryptoKey {
    fn choose_scheme(&self, offered: &[SignatureScheme]) -> Option<Box<dyn Signer>> {
        offered.contains(&self.scheme()).then(|| Box::new(self.clone()) as _)
    }

    fn public_key(&self) -> Option<SubjectPublicKeyInfoDer<'_>> {
        let der = match self {
            Self::P521(key) => p521::PublicKey::from(key.verifying_key()).to_public_key_der(),
            Self::Rsa(key) => key.to_public_key().to_public_key_der(),
        };
        Some(der.ok()?.into_vec().into())
    }

    fn algorithm(&self) -> SignatureAlgorithm {
        match self {
            Self::P521(_) => SignatureAlgorithm::ECDSA,
            Self::Rsa(_) => SignatureAlgorithm::RSA,
        }
    }
}

impl Signer for RustCryptoKey {
    fn sign(&self, message: &[u8]) -> Result<Vec<u8>, rustls::Error> {
        let signature = match self {
            Self::P521(key) => key.try_sign(message).ok().map(|signature: DerSignature| signature.as_bytes().to_vec()),
            Self::Rsa(key) => key.pss_sign::<Sha256>(message).ok(),
        };
        signature.ok_or_else(|| rustls::Error::General("cannot sign with the client's key".into()))
    }

    fn scheme(&self) -> SignatureScheme {
        match self {
            Self::P521(_) => SignatureScheme::ECDSA_NISTP521_SHA512,
            Self::Rsa(_) => SignatureScheme::RSA_PSS_SHA256,
        }
    }
}
