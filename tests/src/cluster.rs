//! A real control plane: etcd, and a kube-apiserver on each control-plane host.

use std::{
    fs,
    io::Write,
    net::SocketAddr,
    path::PathBuf,
    process::{Command, Stdio},
};

use anyhow::{Context, Result, ensure};
use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::{Etcd, Host, Lab, Process, eventually, output, pki::Authority, same};

/// With this flag an apiserver does not list itself, and [`Cluster::list`] decides.
pub const BY_HAND: &str = "--endpoint-reconciler-type=none";

/// Whose credentials a kubeconfig holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum User {
    Admin,
    /// A token, with the rights that [`Cluster::grant`] gives it.
    Agent,
    /// A node's certificate, with the rights that the Node authorizer gives it.
    Kubelet,
    ExpiredCertificate,
    BadToken,
}

pub struct ApiServer {
    pub host: Host,
    pub flags: Vec<String>,
    pub process: Option<Process>,
}

impl ApiServer {
    pub fn signal(&self, signal: Signal) -> Result<()> {
        self.process.as_ref().context("the apiserver is not running")?.signal(signal)
    }

    /// Signals it, and waits for it to end.
    pub fn stop(&mut self, signal: Signal) -> Result<()> {
        self.signal(signal)?;
        self.process.take().map_or(Ok(()), |mut process| process.wait().map(drop))
    }

    pub fn log(&self) -> String {
        self.process.as_ref().map(Process::log).unwrap_or_default()
    }
}

pub struct Cluster<'a> {
    pub lab: &'a Lab,
    pub servers: Vec<ApiServer>,
    pub etcd: Etcd,
}

impl<'a> Cluster<'a> {
    /// Starts `count` apiservers with some extra flags, and waits until they are ready and the cluster lists them.
    pub fn start(lab: &'a Lab, count: u8, flags: &[&str]) -> Result<Self> {
        Self::prepare(lab, count, flags)?.started()
    }

    pub fn started(mut self) -> Result<Self> {
        (0..self.servers.len()).try_for_each(|index| self.launch(index))?;
        (0..self.servers.len()).try_for_each(|index| self.wait_ready(index))?;
        // An apiserver lists itself only once it is ready.
        if !self.servers.iter().flat_map(|server| &server.flags).any(|flag| flag == BY_HAND) {
            eventually("the apiservers to be listed", || {
                let listed = self.kubectl("get endpointslice kubernetes -o jsonpath={.endpoints[*].addresses[0]}")?;
                same(listed.split_whitespace().count(), self.servers.len())
            })?;
        }
        Ok(self)
    }

    /// Starts etcd and makes the hosts, but starts no apiserver.
    pub fn prepare(lab: &'a Lab, count: u8, flags: &[&str]) -> Result<Self> {
        Self::prepare_on(Etcd::start(lab, 1)?, lab, count, flags)
    }

    pub fn prepare_on(etcd: Etcd, lab: &'a Lab, count: u8, flags: &[&str]) -> Result<Self> {
        let key = crate::pki::new_key()?;
        fs::write(lab.dir.join("sa.key"), key.serialize_pem())?;
        fs::write(lab.dir.join("sa.pub"), key.public_key_pem())?;
        fs::write(lab.dir.join("tokens.csv"), "admin-token,admin,1,system:masters\nagent-token,agent,2\n")?;
        let client = lab.authority.issue("kube-apiserver-kubelet-client", "system:masters", &[], false)?;
        fs::write(lab.dir.join("kubelet-client.pem"), client.certificate.pem() + &client.key.serialize_pem())?;
        let rules = json!([{"level": "Metadata", "users": ["agent", "system:anonymous", "system:node:node"]}]);
        let policy = json!({"apiVersion": "audit.k8s.io/v1", "kind": "Policy", "omitStages": ["RequestReceived"], "rules": rules});
        fs::write(lab.dir.join("audit.json"), policy.to_string())?;
        let mut cluster = Self { lab, servers: Vec::new(), etcd };
        (0..count).try_for_each(|_| cluster.add(flags).map(drop))?;
        Ok(cluster)
    }

    /// Makes one more control-plane host, and gives its index.
    pub fn add(&mut self, flags: &[&str]) -> Result<usize> {
        let index = self.servers.len();
        let host = self.lab.host(&format!("cp{}", index + 1), 11 + index as u8)?;
        self.add_on(host, flags)
    }

    pub fn add_on(&mut self, host: Host, flags: &[&str]) -> Result<usize> {
        self.servers.push(ApiServer { host, flags: flags.iter().map(|&flag| flag.into()).collect(), process: None });
        self.certify(self.servers.len() - 1, &self.lab.authority, true)?;
        Ok(self.servers.len() - 1)
    }

    fn file(&self, index: usize, extension: &str) -> PathBuf {
        self.lab.dir.join(format!("{}.{extension}", self.servers[index].host.name))
    }

    fn certify(&self, index: usize, authority: &Authority, names_vips: bool) -> Result<()> {
        let leaf = authority.serving(&self.servers[index].host, names_vips)?;
        Ok(fs::write(self.file(index, "pem"), leaf.certificate.pem() + &leaf.key.serialize_pem())?)
    }

    /// Replaces an apiserver's certificate and key, which it reads again while it runs.
    pub fn use_certificate(&self, index: usize, pem: &str) -> Result<()> {
        Ok(fs::write(self.file(index, "pem"), pem)?)
    }

    pub fn use_certificate_for(&self, index: usize, names: &[String]) -> Result<()> {
        let subject = format!("backend<{}>", self.servers[index].host.number);
        let leaf = self.lab.authority.issue(&subject, "lab", names, false)?;
        self.use_certificate(index, &(leaf.certificate.pem() + &leaf.key.serialize_pem()))
    }

    /// Gives an apiserver a certificate from this cluster's CA, or else from another's.
    pub fn use_new_certificate(&self, index: usize, is_ours: bool) -> Result<()> {
        if is_ours {
            self.certify(index, &self.lab.authority, true)
        } else {
            self.certify(index, &Authority::new()?, true)
        }
    }

    /// Gives an apiserver a certificate as kubeadm makes it, which names no VIP.
    pub fn use_stock_certificate(&self, index: usize) -> Result<()> {
        self.certify(index, &self.lab.authority, false)
    }

    /// Makes an apiserver another cluster's, with its own CA and its own data.
    pub fn estrange(&mut self, index: usize) -> Result<()> {
        self.servers[index].flags.push("--etcd-prefix=/another".into());
        self.use_new_certificate(index, false)
    }

    pub fn launch(&mut self, index: usize) -> Result<()> {
        let server = &self.servers[index];
        let (dir, pem) = (self.lab.dir.display(), self.file(index, "pem"));
        let flags = format!(
            "--etcd-servers={etcd} --advertise-address={address} --service-cluster-ip-range=198.51.100.128/25
             --tls-cert-file={pem} --tls-private-key-file={pem} --client-ca-file={dir}/ca.crt
             --token-auth-file={dir}/tokens.csv --authorization-mode=Node,RBAC --allow-privileged
             --service-account-key-file={dir}/sa.pub --service-account-signing-key-file={dir}/sa.key
             --service-account-issuer=https://kubernetes.default.svc --audit-policy-file={dir}/audit.json
             --kubelet-client-certificate={dir}/kubelet-client.pem --kubelet-client-key={dir}/kubelet-client.pem
             --kubelet-preferred-address-types=InternalIP
             --audit-log-path={audit} --shutdown-watch-termination-grace-period=1s --profiling=false",
            etcd = self.etcd.urls(),
            address = server.host.v4,
            pem = pem.display(),
            audit = self.file(index, "audit").display(),
        );
        let mut command = server.host.command("kube-apiserver");
        // Fewer collections make it start in half the time.
        command.args(flags.split_whitespace()).args(&server.flags).env("GOGC", "300");
        self.servers[index].process = Some(self.lab.spawn(&server.host.name, &mut command)?);
        Ok(())
    }

    pub fn is_ready(&self, index: usize) -> bool {
        let host = &self.servers[index].host;
        let connection = self.lab.connect(host, host.address());
        connection.and_then(|mut connection| connection.get("/readyz")).is_ok()
    }

    /// An apiserver ends itself when one of its start-up hooks runs out of time. kubelet would start it again.
    pub fn wait_ready(&mut self, index: usize) -> Result<()> {
        match self.wait_ready_or_ended(index) {
            Err(error) if error.to_string().contains("PostStartHook") => {
                eprintln!("{error}; it gets one more try");
                self.launch(index)?;
                self.wait_ready_or_ended(index)
            }
            result => result,
        }
    }

    fn wait_ready_or_ended(&mut self, index: usize) -> Result<()> {
        let ended = eventually(&format!("{} to be ready", self.servers[index].host.name), || {
            let running = self.servers[index].process.as_mut().is_some_and(Process::is_running);
            ensure!(!running || self.is_ready(index), "/readyz does not pass");
            Ok(!running)
        })?;
        ensure!(!ended, "the apiserver ended before it was ready: {}", last_words(&self.servers[index].log()));
        Ok(())
    }

    pub fn restart(&mut self, index: usize) -> Result<()> {
        self.launch(index)?;
        self.wait_ready(index)
    }

    pub fn address(&self, index: usize) -> SocketAddr {
        self.servers[index].host.address()
    }

    pub fn addresses(&self) -> Vec<SocketAddr> {
        (0..self.servers.len()).map(|index| self.address(index)).collect()
    }

    /// Starts a controller-manager and a scheduler, which run for as long as the result is kept.
    pub fn controllers(&self) -> Result<Vec<Process>> {
        let (kubeconfig, dir) = (self.lab.kubeconfig(User::Admin, self.address(0))?, self.lab.dir.display());
        let manager = format!(
            "kube-controller-manager --root-ca-file={dir}/ca.crt --controllers=daemonset,garbagecollector,job,serviceaccount,root-ca-cert-publisher"
        );
        let start = |line: &str| {
            let mut words = line.split(' ');
            let program = words.next().unwrap_or_default();
            let mut command = self.lab.switch.command(program);
            self.lab.spawn(
                program,
                command.args(words).args(["--leader-elect=false", "--secure-port=0", "--kubeconfig"]).arg(&kubeconfig),
            )
        };
        [manager.as_str(), "kube-scheduler"].into_iter().map(start).collect()
    }

    pub fn hosts(&self) -> Vec<Host> {
        self.servers.iter().map(|server| server.host.clone()).collect()
    }

    /// An administrator's kubectl, aimed straight at the first apiserver that is running.
    pub fn kubectl_command(&self) -> Result<Command> {
        let server = self.servers.iter().find(|server| server.process.is_some()).context("no apiserver is running")?;
        self.lab.kubectl(&self.lab.switch, server.host.address())
    }

    pub fn kubectl(&self, args: &str) -> Result<String> {
        output(self.kubectl_command()?.args(args.split_whitespace()))
    }

    /// `lbctl --cluster` as an administrator runs it, on a machine that has no agent.
    pub fn lbctl_command(&self, args: &str) -> Result<Command> {
        let server = self.servers.iter().rfind(|server| server.process.is_some()).context("no apiserver is running")?;
        let mut command = self.lab.switch.command(crate::built("lbctl")?);
        command.env("KUBECONFIG", self.lab.kubeconfig(User::Admin, server.host.address())?);
        command.args(args.split_whitespace()).arg("--cluster");
        Ok(command)
    }

    pub fn lbctl(&self, args: &str) -> Result<String> {
        output(&mut self.lbctl_command(args)?)
    }

    /// What `lbctl status --cluster` prints as JSON, whatever its exit code.
    pub fn status(&self) -> Result<Value> {
        let output = self.lbctl_command("status -o json")?.output()?;
        serde_json::from_slice(&output.stdout).with_context(|| String::from_utf8_lossy(&output.stderr).into_owned())
    }

    pub fn apply(&self, object: &Value) -> Result<()> {
        let mut command = self.kubectl_command()?;
        command.args(["apply", "--server-side", "--force-conflicts", "--validate=false", "-f", "-"]);
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::piped()).spawn()?;
        child.stdin.take().context("no standard input")?.write_all(object.to_string().as_bytes())?;
        let output = child.wait_with_output()?;
        ensure!(output.status.success(), "kubectl apply: {}", String::from_utf8_lossy(&output.stderr));
        Ok(())
    }

    /// Sets the rights of [`User::Agent`]: verbs on resources, written as `endpointslices.discovery.k8s.io`.
    pub fn grant(&self, rights: &[(&str, &[&str])]) -> Result<()> {
        let rule = |&(resource, verbs): &(&str, &[&str])| {
            let (resource, group) = resource.split_once('.').unwrap_or((resource, ""));
            json!({"apiGroups": [group], "resources": [resource], "verbs": verbs})
        };
        let (version, metadata) = ("rbac.authorization.k8s.io/v1", json!({"name": "agent"}));
        let role = json!({"apiVersion": version, "kind": "ClusterRole", "metadata": metadata, "rules": rights.iter().map(rule).collect::<Vec<_>>()});
        let binding = json!({"apiVersion": version, "kind": "ClusterRoleBinding", "metadata": metadata,
            "subjects": [{"kind": "User", "name": "agent"}], "roleRef": {"kind": "ClusterRole", "name": "agent"}});
        self.apply(&json!({"apiVersion": "v1", "kind": "List", "items": [role, binding]}))
    }

    /// Lets [`User::Agent`] watch EndpointSlices and Services, and nothing else.
    pub fn grant_discovery(&self) -> Result<()> {
        self.grant(&[("endpointslices.discovery.k8s.io", &["list", "watch"]), ("services", &["list", "watch"])])
    }

    /// Writes the list of apiservers by hand. They must run with [`BY_HAND`].
    pub fn list(&self, addresses: &[SocketAddr]) -> Result<()> {
        self.apply(&endpoint_slice(addresses))
    }

    /// What an apiserver has logged of requests by anyone but an administrator or itself.
    pub fn audit(&self, index: usize) -> Vec<Value> {
        let text = fs::read_to_string(self.file(index, "audit")).unwrap_or_default();
        text.lines().filter_map(|line| serde_json::from_str(line).ok()).collect()
    }
}

pub(crate) fn endpoint_slice(addresses: &[SocketAddr]) -> Value {
    let endpoints: Vec<_> = addresses.iter().map(|address| json!({"addresses": [address.ip()]})).collect();
    json!({"apiVersion": "discovery.k8s.io/v1", "kind": "EndpointSlice", "addressType": "IPv4",
        "metadata": {"name": "kubernetes", "namespace": "default", "labels": {"kubernetes.io/service-name": "kubernetes"}},
        "ports": [{"name": "https", "port": crate::PORT}], "endpoints": endpoints})
}

impl Lab {
    /// Writes a kubeconfig, and gives its path.
    pub fn kubeconfig(&self, user: User, server: SocketAddr) -> Result<PathBuf> {
        let path = self.dir.join(format!("{user:?}-{:08x}.conf", fastrand::u32(..)));
        let credentials = match user {
            User::Admin => json!({"token": "admin-token"}),
            User::Agent => json!({"token": "agent-token"}),
            User::BadToken => json!({"token": "revoked"}),
            User::Kubelet | User::ExpiredCertificate => {
                let leaf = self.authority.issue("system:node:node", "system:nodes", &[], user != User::Kubelet)?;
                // One file for both, as kubelet keeps them.
                let pem = path.with_extension("pem");
                fs::write(&pem, leaf.certificate.pem() + &leaf.key.serialize_pem())?;
                json!({"client-certificate": pem, "client-key": pem})
            }
        };
        let config = json!({"apiVersion": "v1", "kind": "Config", "current-context": "lab",
            "clusters": [{"name": "lab", "cluster": {"server": format!("https://{server}"), "certificate-authority": self.dir.join("ca.crt")}}],
            "users": [{"name": "lab", "user": credentials}],
            "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": "lab"}}]});
        fs::write(&path, config.to_string())?;
        Ok(path)
    }

    /// An administrator's kubectl on a host.
    pub fn kubectl(&self, host: &Host, server: SocketAddr) -> Result<Command> {
        let mut command = host.command("kubectl");
        command
            .arg("--kubeconfig")
            .arg(self.kubeconfig(User::Admin, server)?)
            .arg("--cache-dir")
            .arg(self.dir.join("kubectl"));
        Ok(command)
    }
}

/// Why an apiserver ended. It may log more lines after the fatal one.
fn last_words(log: &str) -> &str {
    let is_fatal = |line: &&str| ["F0", "F1", "panic:", "fatal error:"].iter().any(|start| line.starts_with(start));
    log.lines().find(is_fatal).or_else(|| log.lines().last()).unwrap_or_default()
}
