//! Every kind of signature that Go accepts on a certificate or in a handshake.
//!
//! ring checks the common ones. RustCrypto adds the curves P-224 and P-521, SHA-512 on any curve, and short RSA keys.

use std::{fmt, marker::PhantomData};

use ecdsa::{
    EcdsaCurve, Signature, VerifyingKey, der,
    elliptic_curve::{
        AffinePoint, CurveArithmetic, FieldBytesSize,
        array::ArraySize,
        sec1::{FromSec1Point, ModulusSize, ToSec1Point},
    },
    signature::hazmat::PrehashVerifier,
};
use p224::NistP224;
use p256::NistP256;
use p384::NistP384;
use p521::NistP521;
use rsa::{PublicKey, pkcs1::DecodeRsaPublicKey};
use rustls::{
    SignatureScheme as Scheme,
    crypto::WebPkiSupportedAlgorithms,
    pki_types::{AlgorithmIdentifier, InvalidSignature, SignatureVerificationAlgorithm, alg_id},
};
use sha2::{Digest, Sha256, Sha384, Sha512};
use webpki::ring;

type Algorithm = &'static dyn SignatureVerificationAlgorithm;

pub static ALGORITHMS: WebPkiSupportedAlgorithms = WebPkiSupportedAlgorithms {
    all: &[
        ring::ECDSA_P256_SHA256,
        ring::ECDSA_P256_SHA384,
        P256_SHA512,
        ring::ECDSA_P384_SHA256,
        ring::ECDSA_P384_SHA384,
        P384_SHA512,
        P521_SHA256,
        P521_SHA384,
        P521_SHA512,
        &Ecdsa::<NistP224>::new(P224, Hash::Sha256),
        &Ecdsa::<NistP224>::new(P224, Hash::Sha384),
        &Ecdsa::<NistP224>::new(P224, Hash::Sha512),
        ring::ED25519,
        PKCS1_SHA256,
        PKCS1_SHA384,
        PKCS1_SHA512,
        &Rsa(ring::RSA_PKCS1_2048_8192_SHA256_ABSENT_PARAMS, PublicKey::pkcs1v15_verify::<Sha256>),
        &Rsa(ring::RSA_PKCS1_2048_8192_SHA384_ABSENT_PARAMS, PublicKey::pkcs1v15_verify::<Sha384>),
        &Rsa(ring::RSA_PKCS1_2048_8192_SHA512_ABSENT_PARAMS, PublicKey::pkcs1v15_verify::<Sha512>),
        PSS_SHA256,
        PSS_SHA384,
        PSS_SHA512,
    ],
    // TLS 1.3 uses only the first of each list. In TLS 1.2 an ECDSA scheme does not fix the curve.
    mapping: &[
        (Scheme::ECDSA_NISTP256_SHA256, &[ring::ECDSA_P256_SHA256, ring::ECDSA_P384_SHA256, P521_SHA256]),
        (Scheme::ECDSA_NISTP384_SHA384, &[ring::ECDSA_P384_SHA384, ring::ECDSA_P256_SHA384, P521_SHA384]),
        (Scheme::ECDSA_NISTP521_SHA512, &[P521_SHA512, P256_SHA512, P384_SHA512]),
        (Scheme::ED25519, &[ring::ED25519]),
        (Scheme::RSA_PSS_SHA256, &[PSS_SHA256]),
        (Scheme::RSA_PSS_SHA384, &[PSS_SHA384]),
        (Scheme::RSA_PSS_SHA512, &[PSS_SHA512]),
        (Scheme::RSA_PKCS1_SHA256, &[PKCS1_SHA256]),
        (Scheme::RSA_PKCS1_SHA384, &[PKCS1_SHA384]),
        (Scheme::RSA_PKCS1_SHA512, &[PKCS1_SHA512]),
    ],
};

/// These are the object identifiers `id-ecPublicKey` and `secp224r1`.
const P224: AlgorithmIdentifier =
    AlgorithmIdentifier::from_slice(b"\x06\x07\x2a\x86\x48\xce\x3d\x02\x01\x06\x05\x2b\x81\x04\x00\x21");

static P256_SHA512: Algorithm = &Ecdsa::<NistP256>::new(alg_id::ECDSA_P256, Hash::Sha512);
static P384_SHA512: Algorithm = &Ecdsa::<NistP384>::new(alg_id::ECDSA_P384, Hash::Sha512);
static P521_SHA256: Algorithm = &Ecdsa::<NistP521>::new(alg_id::ECDSA_P521, Hash::Sha256);
static P521_SHA384: Algorithm = &Ecdsa::<NistP521>::new(alg_id::ECDSA_P521, Hash::Sha384);
static P521_SHA512: Algorithm = &Ecdsa::<NistP521>::new(alg_id::ECDSA_P521, Hash::Sha512);
static PKCS1_SHA256: Algorithm = &Rsa(ring::RSA_PKCS1_2048_8192_SHA256, PublicKey::pkcs1v15_verify::<Sha256>);
static PKCS1_SHA384: Algorithm = &Rsa(ring::RSA_PKCS1_2048_8192_SHA384, PublicKey::pkcs1v15_verify::<Sha384>);
static PKCS1_SHA512: Algorithm = &Rsa(ring::RSA_PKCS1_2048_8192_SHA512, PublicKey::pkcs1v15_verify::<Sha512>);
static PSS_SHA256: Algorithm = &Rsa(ring::RSA_PSS_2048_8192_SHA256_LEGACY_KEY, PublicKey::pss_verify::<Sha256>);
static PSS_SHA384: Algorithm = &Rsa(ring::RSA_PSS_2048_8192_SHA384_LEGACY_KEY, PublicKey::pss_verify::<Sha384>);
static PSS_SHA512: Algorithm = &Rsa(ring::RSA_PSS_2048_8192_SHA512_LEGACY_KEY, PublicKey::pss_verify::<Sha512>);

#[derive(Clone, Copy, Debug)]
enum Hash {
    Sha256,
    Sha384,
    Sha512,
}

#[derive(Debug)]
struct Ecdsa<C> {
    curve: AlgorithmIdentifier,
    hash: Hash,
    arithmetic: PhantomData<C>,
}

impl<C> Ecdsa<C> {
    const fn new(curve: AlgorithmIdentifier, hash: Hash) -> Self {
        Self { curve, hash, arithmetic: PhantomData }
    }
}

impl<C> SignatureVerificationAlgorithm for Ecdsa<C>
where
    C: EcdsaCurve + CurveArithmetic,
    AffinePoint<C>: FromSec1Point<C> + ToSec1Point<C>,
    FieldBytesSize<C>: ModulusSize,
    der::MaxSize<C>: ArraySize,
    <FieldBytesSize<C> as std::ops::Add>::Output: std::ops::Add<der::MaxOverhead> + ArraySize,
{
    fn verify_signature(&self, key: &[u8], message: &[u8], signature: &[u8]) -> Result<(), InvalidSignature> {
        let digest = match self.hash {
            Hash::Sha256 => Sha256::digest(message).to_vec(),
            Hash::Sha384 => Sha384::digest(message).to_vec(),
            Hash::Sha512 => Sha512::digest(message).to_vec(),
        };
        let key = VerifyingKey::<C>::from_sec1_bytes(key).map_err(|_| InvalidSignature)?;
        let signature = Signature::<C>::from_der(signature).map_err(|_| InvalidSignature)?;
        key.verify_prehash(&digest, &signature).map_err(|_| InvalidSignature)
    }

    fn public_key_alg_id(&self) -> AlgorithmIdentifier {
        self.curve
    }

    fn signature_alg_id(&self) -> AlgorithmIdentifier {
        match self.hash {
            Hash::Sha256 => alg_id::ECDSA_SHA256,
            Hash::Sha384 => alg_id::ECDSA_SHA384,
            Hash::Sha512 => alg_id::ECDSA_SHA512,
        }
    }
}

/// One of ring's algorithms, and the same one for the keys that ring finds too short.
struct Rsa(Algorithm, fn(&PublicKey, &[u8], &[u8]) -> rsa::Result<()>);

impl Rsa {
    /// Go's shortest key has 1,024 bits, and ring's has 2,048. A signature is as long as its key.
    const SHORT_SIGNATURE: std::ops::Range<usize> = 128..256;
}

impl fmt::Debug for Rsa {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl SignatureVerificationAlgorithm for Rsa {
    fn verify_signature(&self, key: &[u8], message: &[u8], signature: &[u8]) -> Result<(), InvalidSignature> {
        let Self(ring, verify_short) = self;
        if !Self::SHORT_SIGNATURE.contains(&signature.len()) {
            return ring.verify_signature(key, message, signature);
        }
        let key = PublicKey::from_pkcs1_der(key).map_err(|_| InvalidSignature)?;
        verify_short(&key, message, signature).map_err(|_| InvalidSignature)
    }

    fn public_key_alg_id(&self) -> AlgorithmIdentifier {
        self.0.public_key_alg_id()
    }

    fn signature_alg_id(&self) -> AlgorithmIdentifier {
        self.0.signature_alg_id()
    }
}
