//! Judging a server's certificates: whether the cluster's CA signed them, and which names they hold.

use std::{
    fmt,
    hash::{DefaultHasher, Hash, Hasher},
    net::IpAddr,
};

use anyhow::{Result, ensure};
use der::{AnyRef, Decode, Encode, asn1::BitStringRef};
use lb_core::model::address::is_localhost;
use rustls::pki_types::{CertificateDer, ServerName, TrustAnchor, UnixTime};
use webpki::{EndEntityCert, Error, ExtendedKeyUsageValidator, KeyPurposeId, KeyPurposeIdIter, RawPublicKeyEntity};

use super::{CLUSTER_NAME, algorithms};

const SERVICE_NAMES: [&str; 4] =
    [CLUSTER_NAME, "kubernetes", "kubernetes.default", "kubernetes.default.svc.cluster.local"];

/// The certificates that a server presented, its own first.
#[derive(Clone, Debug, Default)]
pub struct Chain(pub(super) Vec<CertificateDer<'static>>);

impl Chain {
    pub fn dns_names(&self) -> Vec<String> {
        let leaf = self.0.first().and_then(|leaf| EndEntityCert::try_from(leaf).ok());
        leaf.iter().flat_map(|leaf| leaf.valid_dns_names()).map(Into::into).collect()
    }

    /// The hosts by which a client can dial `ip` and accept this certificate.
    pub fn hosts_for(&self, ip: IpAddr) -> Vec<String> {
        let localhost = is_localhost(ip).then(|| "localhost".into());
        [ip.to_string()].into_iter().chain(localhost).filter(|host| self.names(host)).collect()
    }

    /// This tells a server's certificate from another's. It is no proof against a forger.
    pub fn fingerprint(&self) -> u64 {
        let mut hasher = DefaultHasher::new();
        self.0.first().map(|leaf| leaf.as_ref()).hash(&mut hasher);
        hasher.finish()
    }

    /// Whether the certificate's subject has this text as one of its values.
    pub fn has_subject(&self, value: &str) -> bool {
        let encoded = [&[value.len() as u8], value.as_bytes()].concat();
        let leaf = self.0.first().and_then(|leaf| EndEntityCert::try_from(leaf).ok());
        leaf.is_some_and(|leaf| leaf.subject().windows(encoded.len()).any(|part| part == encoded))
    }

    pub fn names(&self, host: &str) -> bool {
        let (Some(leaf), Ok(name)) = (self.0.first(), ServerName::try_from(host)) else { return false };
        EndEntityCert::try_from(leaf).is_ok_and(|leaf| leaf.verify_is_valid_for_subject_name(&name).is_ok())
    }
}

#[derive(Debug, PartialEq, Eq)]
pub enum Rejection {
    /// The cluster's clients reject it too, because it is another's or is out of date.
    Foreign(String),
    /// It uses something that we cannot check, and may well be right.
    Unsupported(String),
}

impl fmt::Display for Rejection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Foreign(why) => f.write_str(why),
            Self::Unsupported(why) => write!(f, "its certificate cannot be checked: {why}"),
        }
    }
}

impl std::error::Error for Rejection {}

impl From<Error> for Rejection {
    fn from(error: Error) -> Self {
        let foreign = |why: &str| Self::Foreign(why.into());
        let unsupported = |why: &str| Self::Unsupported(why.into());
        match error {
            Error::UnknownIssuer | Error::InvalidSignatureForPublicKey => foreign("our CA did not sign it"),
            // The CA has the issuer's name, and a key of another type than the one that signed.
            Error::UnsupportedSignatureAlgorithmForPublicKeyContext(_) => foreign("our CA did not sign it"),
            Error::CertExpired { .. } | Error::InvalidCertValidity => foreign("it has expired"),
            Error::CertNotValidYet { .. } => foreign("it is not yet valid by this node's clock"),
            ServerUsage::MISSING => foreign("it is not a server's certificate"),
            Error::NameConstraintViolation => foreign("it has a name that its CA may not sign"),
            Error::EndEntityUsedAsCa | Error::PathLenConstraintViolated => foreign("its issuer is not a CA"),
            Error::UnsupportedSignatureAlgorithmContext(context) if is_weak(&context.signature_algorithm_id) => {
                foreign("it is signed with SHA-1 or MD5")
            }
            Error::UnsupportedSignatureAlgorithmContext(_) => unsupported("its signature is of an unknown kind"),
            Error::CaUsedAsEndEntity => unsupported("it is marked as a CA, and comes from an intermediate one"),
            Error::UnsupportedCriticalExtension => unsupported("it has an unknown critical extension"),
            other => Self::Unsupported(other.to_string()),
        }
    }
}

fn is_weak(signature_algorithm: &[u8]) -> bool {
    const RSA_MD5: &[u8] = b"\x06\x09\x2a\x86\x48\x86\xf7\x0d\x01\x01\x04";
    const RSA_SHA1: &[u8] = b"\x06\x09\x2a\x86\x48\x86\xf7\x0d\x01\x01\x05";
    const ECDSA_SHA1: &[u8] = b"\x06\x07\x2a\x86\x48\xce\x3d\x04\x01";
    [RSA_MD5, RSA_SHA1, ECDSA_SHA1].iter().any(|oid| signature_algorithm.starts_with(oid))
}

/// Refuses a key that Go accepts and our TLS does not. What it has signed would otherwise pass for forged.
pub(super) fn check_key_size(certificate: &CertificateDer) -> Result<(), Rejection> {
    const RSA: &[u8] = b"\x30\x0d\x06\x09\x2a\x86\x48\x86\xf7\x0d\x01\x01\x01";
    const RSA_2048_LENGTH: usize = 288;
    const P224: &[u8] = b"\x30\x10\x06\x07\x2a\x86\x48\xce\x3d\x02\x01\x06\x05\x2b\x81\x04\x00\x21";
    let key = webpki::anchor_from_trusted_cert(certificate)?.subject_public_key_info;
    if key.starts_with(P224) || (key.starts_with(RSA) && key.len() < RSA_2048_LENGTH) {
        return Err(Rejection::Unsupported("it relies on a P-224 key, or an RSA key of under 2,048 bits".into()));
    }
    Ok(())
}

/// Whether the root's own key signed the certificate.
fn is_signed_by(certificate: &CertificateDer, root: &TrustAnchor) -> bool {
    let parts = Vec::<AnyRef>::from_der(certificate).unwrap_or_default();
    let [signed, algorithm, signature] = parts[..] else { return false };
    let (Ok(signed), Ok(signature)) = (signed.to_der(), signature.decode_as::<BitStringRef>()) else { return false };
    let key = webpki::spki_for_anchor(root);
    let Ok(key) = RawPublicKeyEntity::try_from(&key) else { return false };
    let mut candidates = algorithms().all.iter().filter(|known| known.signature_alg_id().as_ref() == algorithm.value());
    candidates.any(|&known| key.verify_signature(known, &signed, signature.raw_bytes()).is_ok())
}

/// As in Go, a certificate is a server's if it lists no extended usage, or that of a server, or any.
struct ServerUsage;

impl ServerUsage {
    /// A validator must answer with one of webpki's errors, and this one has no other source here.
    const MISSING: Error = Error::EmptyEkuExtension;
    const SERVER_AUTH: &[u8] = &[0x2b, 6, 1, 5, 5, 7, 3, 1];
    const ANY: &[u8] = &[0x55, 0x1d, 0x25, 0];
}

impl ExtendedKeyUsageValidator for ServerUsage {
    fn validate(&self, usages: KeyPurposeIdIter<'_, '_>) -> Result<(), Error> {
        let usages = usages.collect::<Result<Vec<_>, _>>()?;
        let is_listed = |oid| usages.contains(&KeyPurposeId::new(oid));
        if usages.is_empty() || is_listed(Self::SERVER_AUTH) || is_listed(Self::ANY) {
            Ok(())
        } else {
            Err(Self::MISSING)
        }
    }
}

/// The cluster's CA, and the names under which it may have certified an apiserver.
#[derive(Debug)]
pub struct Authority {
    roots: Vec<CertificateDer<'static>>,
    names: Vec<String>,
    /// Whether a certificate may name just the backend's address instead.
    accepts_address: bool,
}

impl Authority {
    /// `names` are the hosts by which this node knows the cluster, beside the names of the `kubernetes` Service.
    pub fn new(mut roots: Vec<CertificateDer<'static>>, mut names: Vec<String>) -> Result<Self> {
        roots.retain(|root| webpki::anchor_from_trusted_cert(root).is_ok());
        ensure!(!roots.is_empty(), "the certificate authority holds no usable certificate");
        names.extend(SERVICE_NAMES.map(Into::into));
        Ok(Self { roots, names, accepts_address: true })
    }

    /// The system's CAs. They certify strangers too, so only the kubeconfig's own names for its server will do.
    pub fn of_system(names: Vec<String>) -> Result<Self> {
        Ok(Self { accepts_address: false, ..Self::new(rustls_native_certs::load_native_certs().certs, names)? })
    }

    /// Checks the certificates that the server at `ip` presented.
    pub fn verify(&self, chain: &Chain, ip: IpAddr) -> Result<(), Rejection> {
        let Some((leaf, intermediates)) = chain.0.split_first() else {
            return Err(Rejection::Foreign("it sent no certificate".into()));
        };
        let anchors: Vec<_> = self.roots.iter().flat_map(webpki::anchor_from_trusted_cert).collect();
        let (parsed, now) = (EndEntityCert::try_from(leaf)?, UnixTime::now());
        match parsed.verify_for_usage(algorithms().all, &anchors, intermediates, now, ServerUsage, None, None) {
            Ok(_) => {}
            // A kubeconfig may trust the server's own certificate.
            Err(Error::CaUsedAsEndEntity | Error::UnknownIssuer) if self.roots.contains(leaf) => {}
            // `openssl req -x509` marks a server as a CA, which Go allows. webpki has checked its dates, and no more.
            Err(Error::CaUsedAsEndEntity)
                if anchors.iter().any(|root| root.name_constraints.is_none() && is_signed_by(leaf, root)) => {}
            Err(Error::CaUsedAsEndEntity)
                if !intermediates.iter().any(|ca| anchors.iter().any(|root| is_signed_by(ca, root))) =>
            {
                return Err(Error::UnknownIssuer.into());
            }
            Err(
                error @ (Error::InvalidSignatureForPublicKey
                | Error::UnsupportedSignatureAlgorithmForPublicKeyContext(_)),
            ) => {
                self.roots.iter().chain(intermediates).try_for_each(check_key_size)?;
                return Err(error.into());
            }
            Err(error) => return Err(error.into()),
        }
        let names_address = self.accepts_address && !chain.hosts_for(ip).is_empty();
        if !names_address && !self.names.iter().any(|name| chain.names(name)) {
            return Err(Rejection::Foreign(format!("it does not name {ip}, a seed, a VIP or the kubernetes Service")));
        }
        Ok(())
    }
}
