//! The agent's own TLS and credentials. Wherever kubectl works, discovery and probes must work too.

use std::{fs, net::TcpStream, path::PathBuf};

use anyhow::{Context, Result, ensure};
use lb_lab::{Agent, Cluster, Dataplane, FLOATING_VIP, Lab, StandIn, User, eventually, require};
use serde_json::json;

use crate::common::*;

crate::scenarios![
    every_kind_of_certificate_is_judged_as_kubectl_judges_it,
    a_backend_that_our_tls_cannot_talk_to_is_used_and_still_fails_over,
    a_half_written_certificate_and_late_rights_stop_nothing,
    status_names_the_one_certificate_that_lacks_the_vip,
    retry_after_is_obeyed,
];

const P256: &str = "EC -pkeyopt ec_paramgen_curve:P-256";
const P384: &str = "EC -pkeyopt ec_paramgen_curve:P-384";
const P521: &str = "EC -pkeyopt ec_paramgen_curve:P-521";
const RSA: &str = "RSA -pkeyopt rsa_keygen_bits:2048";
const SHORT_RSA: &str = "RSA -pkeyopt rsa_keygen_bits:1024";
const CA: &str = "basicConstraints=critical,CA:TRUE";
const SERVER: &str = "subjectAltName=IP:192.0.2.11,DNS:kubernetes.default.svc";

/// How OpenSSL is to make a cluster's certificates. One without extensions is of X.509 version 1.
#[derive(Clone, Copy)]
struct Pki {
    ca_key: &'static str,
    ca_extensions: &'static str,
    /// These are the options with which the CA signs.
    signature: &'static str,
    /// The server and the client each have a key of this kind.
    key: &'static str,
    /// This follows `openssl pkey`, which by itself writes the client's key in PKCS #8.
    key_format: &'static str,
    server_extensions: &'static str,
    client_extensions: &'static str,
    has_intermediate: bool,
    /// kubectl is told to expect this name, and the agent has a seed `api.lab.invalid`.
    name: &'static str,
}

const USUAL: Pki = Pki {
    ca_key: P256,
    ca_extensions: CA,
    signature: "-sha256",
    key: P256,
    key_format: "",
    server_extensions: SERVER,
    client_extensions: "extendedKeyUsage=clientAuth",
    has_intermediate: false,
    name: "192.0.2.11",
};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Verdict {
    Trusted,
    /// kubectl accepts it, and our TLS library lacks the algorithm.
    Unchecked,
    Refused,
}
use Verdict::*;

const CASES: &[(&str, Verdict, Pki)] = &[
    ("P-521", Trusted, Pki { ca_key: P521, signature: "-sha512", key: P521, ..USUAL }),
    ("P-521 with SHA-256", Trusted, Pki { ca_key: P521, key: P521, key_format: "-traditional", ..USUAL }),
    (
        "P-384 with SHA-512",
        Trusted,
        Pki { ca_key: P384, signature: "-sha512", key: P384, key_format: "-traditional", ..USUAL },
    ),
    ("P-256 with SHA-512", Trusted, Pki { signature: "-sha512", ..USUAL }),
    ("a P-224 CA", Unchecked, Pki { ca_key: "EC -pkeyopt ec_paramgen_curve:P-224", signature: "-sha384", ..USUAL }),
    ("Ed25519", Trusted, Pki { ca_key: "ED25519", signature: "", key: "ED25519", ..USUAL }),
    (
        "RSA with PSS",
        Trusted,
        Pki { ca_key: RSA, signature: "-sha384 -sigopt rsa_padding_mode:pss -sigopt rsa_pss_saltlen:digest", ..USUAL },
    ),
    (
        "RSA of 1,024 bits",
        Unchecked,
        Pki { ca_key: SHORT_RSA, signature: "-sha512", key: SHORT_RSA, key_format: "-traditional", ..USUAL },
    ),
    ("RSA of over 4,096 bits", Trusted, Pki { key: "RSA -pkeyopt rsa_keygen_bits:4160", ..USUAL }),
    ("version 1", Trusted, Pki { ca_key: RSA, ca_extensions: "", key: RSA, client_extensions: "", ..USUAL }),
    ("a key without its public part", Trusted, Pki { key_format: "| openssl ec -no_public", ..USUAL }),
    (
        "a server marked as a CA",
        Trusted,
        Pki { server_extensions: "subjectAltName=IP:192.0.2.11\nbasicConstraints=CA:TRUE", ..USUAL },
    ),
    ("an intermediate CA", Trusted, Pki { has_intermediate: true, ..USUAL }),
    ("only its address", Trusted, Pki { server_extensions: "subjectAltName=IP:192.0.2.11", ..USUAL }),
    (
        "only a seed's name",
        Trusted,
        Pki { server_extensions: "subjectAltName=DNS:*.lab.invalid", name: "api.lab.invalid", ..USUAL },
    ),
    (
        "only the Service's",
        Trusted,
        Pki { server_extensions: "subjectAltName=DNS:kubernetes", name: "kubernetes", ..USUAL },
    ),
    (
        "any usage",
        Trusted,
        Pki { server_extensions: "subjectAltName=IP:192.0.2.11\nextendedKeyUsage=anyExtendedKeyUsage", ..USUAL },
    ),
    (
        "a client's usage",
        Refused,
        Pki { server_extensions: "subjectAltName=IP:192.0.2.11\nextendedKeyUsage=clientAuth", ..USUAL },
    ),
    ("another's name", Refused, Pki { server_extensions: "subjectAltName=DNS:another.invalid", ..USUAL }),
    ("SHA-1", Refused, Pki { signature: "-sha1", ..USUAL }),
];

impl Pki {
    /// Writes `ca.crt`, `server.pem` and `client.pem` in a new directory, and gives its path.
    fn make(&self, lab: &Lab) -> Result<PathBuf> {
        let Self { ca_key, ca_extensions, signature, key, key_format, server_extensions, client_extensions, .. } = self;
        let dir = lab.dir.join(format!("pki-{:08x}", fastrand::u32(..)));
        let (name, issuer) =
            (dir.file_name().unwrap_or_default().display(), if self.has_intermediate { "middle" } else { "ca" });
        lab.switch.sh(&format!(
            r#"mkdir {0}; cd {0}
            certify() {{
                name=$1; printf '%s' "$2" > extensions; shift 2
                [ ! -s extensions ] || set -- "$@" -extfile extensions
                openssl req -new -key $name.key -subj "/O=system:masters/CN={name}-$name" | openssl x509 -req -days 1 {signature} "$@" -out $name.crt
            }}
            openssl genpkey -algorithm {ca_key} -out ca.key; cp ca.key middle.key
            openssl genpkey -algorithm {key} -out server.key; openssl pkey -in server.key {key_format} -out client.key
            certify ca '{ca_extensions}' -key ca.key
            certify middle '{CA}' -CA ca.crt -CAkey ca.key
            certify server '{server_extensions}' -CA {issuer}.crt -CAkey ca.key
            certify client '{client_extensions}' -CA {issuer}.crt -CAkey ca.key
            for name in server client; do cat $name.crt $([ {issuer} = ca ] || echo middle.crt) $name.key > $name.pem; done"#,
            dir.display()
        ))?;
        Ok(dir)
    }
}

/// Gives the first apiserver a certificate, and waits until it serves that.
fn serve(cluster: &Cluster, dir: &std::path::Path) -> Result<()> {
    cluster.use_certificate(0, &fs::read_to_string(dir.join("server.pem"))?)?;
    let certificate = fs::read_to_string(dir.join("server.crt"))?;
    let fetch =
        format!("openssl s_client -auth_level 0 -connect {} < /dev/null 2> /dev/null || true", cluster.address(0));
    eventually("the certificate to be served", || {
        require!(cluster.lab.switch.sh(&fetch)?.contains(&certificate), "it is not")
    })
}

fn is_discovering(agent: &Agent) -> Result<()> {
    let status = agent.json("status")?;
    require!(status["agent"]["discovery"].is_string(), "{status}")
}

fn every_kind_of_certificate_is_judged_as_kubectl_judges_it(lab: &Lab) -> Result<()> {
    let dirs = lb_lab::in_parallel(CASES, |(name, _, pki)| pki.make(lab).context(*name))?;
    lab.switch.sh(&format!("cd {}; cat pki-*/ca.crt > clients.crt", lab.dir.display()))?;
    // With anonymous access off, the probes need the client's certificate too.
    let cluster = Cluster::start(
        lab,
        1,
        &[&format!("--client-ca-file={}/clients.crt", lab.dir.display()), "--anonymous-auth=false"],
    )?;
    let (backend, node) = (cluster.address(0), lab.node("node")?);
    let check = |&(_, verdict, pki): &(&str, Verdict, Pki), dir: &PathBuf| {
        serve(&cluster, dir)?;
        let (path, client) = (dir.join("kubeconfig"), dir.join("client.pem"));
        let config = json!({"apiVersion": "v1", "kind": "Config", "current-context": "lab",
            "clusters": [{"name": "lab", "cluster": {"server": format!("https://{backend}"), "certificate-authority": "ca.crt"}}],
            "users": [{"name": "lab", "user": {"client-certificate": client, "client-key": client}}],
            "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": "lab"}}]});
        fs::write(&path, config.to_string())?;
        let kubectl =
            node.sh(&format!("kubectl --kubeconfig {} --tls-server-name {} get --raw /api", path.display(), pki.name));
        ensure!(kubectl.is_ok() == (verdict != Refused), "kubectl: {kubectl:?}");

        let agent = lab.agent(&node, &[], &[backend])?.flag("--dataplane=proxy").flag("--backend=api.lab.invalid");
        let agent =
            agent.flag("--calico-configmap=never").flag(&format!("--kubeconfig={}", path.display())).started()?;
        if verdict == Unchecked {
            agent.wait_state(backend, "ready")?;
            return has(&String::from_utf8(agent.doctor("table")?.stdout)?, "cannot be checked");
        }
        if verdict == Refused {
            agent.process()?.wait_for_log("cannot read the cluster's endpoints")?;
            return has(
                &String::from_utf8(agent.doctor("table")?.stdout)?,
                "its certificate is not this cluster's (it ",
            );
        }
        eventually("discovery", || is_discovering(&agent))?;
        eventually("a pass", || same(&agent.backends()?[&backend]["reason"], &json!(null)))?;
        let doctor = String::from_utf8(agent.doctor("table")?.stdout)?;
        has(&doctor, "may watch EndpointSlices")?;
        require!(!doctor.contains("not this cluster's") && !doctor.contains("cannot be checked"), "{doctor}")
    };
    CASES.iter().zip(&dirs).try_for_each(|(case, dir)| check(case, dir).context(case.0))?;

    // Each of them is another cluster's to credentials with the lab's own CA.
    let stranger = lab.agent(&node, &[], &[backend])?.flag("--dataplane=proxy").user(User::Admin)?;
    for ((name, ..), dir) in CASES.iter().zip(&dirs).filter(|((_, verdict, _), _)| *verdict == Trusted) {
        serve(&cluster, dir)?;
        has(&String::from_utf8(stranger.doctor("table")?.stdout)?, "our CA did not sign it").context(*name)?;
    }
    Ok(())
}

fn a_backend_that_our_tls_cannot_talk_to_is_used_and_still_fails_over(lab: &Lab) -> Result<()> {
    let cluster = Cluster::start(lab, 1, &[])?;
    let other = StandIn::start(lab, &lab.host("cp2", 12)?)?;
    let seeds = [cluster.address(0), other.host.address()];
    // Our TLS cannot read a server's certificate of version 1, which a client that skips verification accepts.
    serve(&cluster, &Pki { server_extensions: "", ..USUAL }.make(lab)?)?;
    let agents = nodes_of(lab, &seeds, &Dataplane::ALL, Ok)?;
    let held = each(&agents, |agent| {
        has(&agent.lbctl("backends")?, "readiness unknown: we cannot read its certificate")?;
        has(&agent.json("status")?["warnings"].to_string(), "backend 192.0.2.11:6443: we cannot read its certificate")?;
        agent.steered(seeds[0], || agent.host.enter(|| Ok(TcpStream::connect(agent.vip())?)))
    })?;
    each(&agents, |agent| {
        eventually("its connection", || same(&agent.backends()?[&seeds[0]]["connections"], &json!(1)))
    })?;
    let _fault = lab.silence(&cluster.servers[0].host)?;
    held.iter().try_for_each(|stream| {
        stream.set_read_timeout(Some(lb_lab::DEADLINE))?;
        stream_was_reset(stream)
    })
}

fn a_half_written_certificate_and_late_rights_stop_nothing(lab: &Lab) -> Result<()> {
    let cluster = Cluster::start(lab, 1, &[])?;
    let (seeds, server) = (cluster.addresses(), &cluster.servers[0].host);
    let kubeconfig = lab.kubeconfig(User::Kubelet, seeds[0])?;
    let agent = lab.agent_on(Dataplane::Socket, &seeds)?.flag(&format!("--kubeconfig={}", kubeconfig.display()));
    // The node's rights are late, as those of `admin.conf` are during `kubeadm init`.
    let agent = agent.flag(&format!("--floating-vip={FLOATING_VIP}")).started()?;
    agent.process()?.wait_for_log("forbidden: needs get, create and update on the Lease")?;

    let pem = fs::read(kubeconfig.with_extension("pem"))?;
    fs::write(kubeconfig.with_extension("pem"), &pem[..pem.len() / 2])?;
    server.sh(&format!("ss -HK dst {} > /dev/null", agent.host.v4))?;
    cluster.kubectl("create clusterrolebinding late --clusterrole=cluster-admin --user=system:node:node")?;
    eventually("the Lease", || has(&cluster.kubectl("-n kube-system get leases")?, "apiserver-lb-floating-vip"))?;
    agent.process()?.wait_for_log("cannot use the keys of")?;
    eventually("discovery", || is_discovering(&agent))
}

fn status_names_the_one_certificate_that_lacks_the_vip(lab: &Lab) -> Result<()> {
    let (servers, lacking) = (stand_ins(lab, 2)?, StandIn::with_stock_certificate(lab, &lab.host("cp3", 13)?)?);
    let seeds = [addresses(&servers), vec![lacking.host.address()]].concat();
    each(&nodes_of(lab, &seeds, &[Dataplane::Proxy; 6], Ok)?, |agent| {
        has(
            &agent.json("status")?["warnings"].to_string(),
            "the certificate of 192.0.2.13:6443 does not name 127.0.0.1",
        )
    })
    .map(drop)
}

/// A real apiserver cannot be made to turn away every request of one client for long.
fn retry_after_is_obeyed(lab: &Lab) -> Result<()> {
    let (server, _) = stand_in(lab)?;
    server.throttle();
    let _agents = nodes_of(lab, &[server.host.address()], &[Dataplane::Proxy], |agent| agent.user(User::Agent))?;
    let all = eventually("three requests for the list, and three for the drains", || {
        let is_enough = |times: &&Vec<_>| times.len() >= 3;
        Some(server.throttle()).filter(|all| all.values().filter(is_enough).count() >= 2).context("there are fewer")
    })?;
    let mut pairs = all.values().flat_map(|times| times.windows(2));
    require!(pairs.all(|pair| pair[1] - pair[0] >= StandIn::RETRY_AFTER), "{all:?}")
}
