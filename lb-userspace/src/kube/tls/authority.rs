//! Judging a server's certificates: whether the cluster's CA signed them, and which names they hold.

use std::{fmt, net::IpAddr};

use anyhow::{Result, ensure};
use lb_core::model::address::is_localhost;
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use webpki::{EndEntityCert, Error, ExtendedKeyUsageValidator, KeyPurposeId, KeyPurposeIdIter};

use super::{CLUSTER_NAME, signatures::ALGORITHMS};

const SERVICE_NAMES: [&str; 4] =
    [CLUSTER_NAME, "kubernetes", "kubernetes.default", "kubernetes.default.svc.cluster.local"];

/// The certificates that a server presented, its own first.
#[derive(Clone, Debug, Default)]
pub struct Chain(pub(super) Vec<CertificateDer<'static>>);

impl Chain {
    /// The hosts by which a client can dial `ip` and accept this certificate.
    pub fn hosts_for(&self, ip: IpAddr) -> Vec<String> {
        let localhost = is_localhost(ip).then(|| "localhost".into());
        [ip.to_string()].into_iter().chain(localhost).filter(|host| self.names(host)).collect()
    }

    pub fn names(&self, host: &str) -> bool {
        let (Some(leaf), Ok(name)) = (self.0.first(), ServerName::try_from(host)) else { return false };
        EndEntityCert::try_from(leaf).is_ok_and(|leaf| leaf.verify_is_valid_for_subject_name(&name).is_ok())
    }
}

#[derive(Debug, PartialEq, Eq)]
pub enum Rejection {
    /// The cluster's clients reject it too.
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
            Error::UnsupportedSignatureAlgorithmContext(_) => unsupported("its signature is of an unknown kind"),
            Error::CaUsedAsEndEntity => unsupported("it is marked as a CA"),
            Error::UnsupportedCriticalExtension => unsupported("it has an unknown critical extension"),
            other => Self::Unsupported(other.to_string()),
        }
    }
}

/// As in Go, a certificate is a server's if it lists no extended usage, or that of a server, or any.
struct ServerUsage;

impl ServerUsage {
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
}

impl Authority {
    /// `names` are the hosts by which this node knows the cluster, beside the names of the `kubernetes` Service.
    pub fn new(mut roots: Vec<CertificateDer<'static>>, mut names: Vec<String>) -> Result<Self> {
        roots.retain(|root| webpki::anchor_from_trusted_cert(root).is_ok());
        ensure!(!roots.is_empty(), "the certificate authority holds no usable certificate");
        names.extend(SERVICE_NAMES.map(Into::into));
        Ok(Self { roots, names })
    }

    /// Checks the certificates that the server at `ip` presented.
    pub fn verify(&self, chain: &Chain, ip: IpAddr) -> Result<(), Rejection> {
        let Some((leaf, intermediates)) = chain.0.split_first() else {
            return Err(Rejection::Foreign("it sent no certificate".into()));
        };
        let anchors: Vec<_> = self.roots.iter().flat_map(webpki::anchor_from_trusted_cert).collect();
        let (parsed, now) = (EndEntityCert::try_from(leaf)?, UnixTime::now());
        match parsed.verify_for_usage(ALGORITHMS.all, &anchors, intermediates, now, ServerUsage, None, None) {
            Ok(_) => {}
            // A kubeconfig may trust the server's own certificate.
            Err(Error::CaUsedAsEndEntity | Error::UnknownIssuer) if self.roots.contains(leaf) => {}
            Err(error) => return Err(error.into()),
        }
        if chain.hosts_for(ip).is_empty() && !self.names.iter().any(|name| chain.names(name)) {
            return Err(Rejection::Foreign(format!("it does not name {ip}, a seed, a VIP or the kubernetes Service")));
        }
        Ok(())
    }
}
