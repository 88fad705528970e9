//! A stand-in for kubelet's port forwarding, for fleets that are too large or too odd to make of real kubelets.

use std::{
    net::{SocketAddr, TcpListener, TcpStream},
    sync::Arc,
    thread,
};

use anyhow::{Result, anyhow};
use rustls::{ServerConfig, ServerConnection, StreamOwned};
use serde_json::json;
use tungstenite::{
    Message,
    handshake::server::{Callback, ErrorResponse, Request, Response},
    http::HeaderValue,
};

use crate::{Agent, Cluster, Connection, Host, Lab, http_get};

const KUBELET_PORT: u16 = 10_250;
const HEALTH_PORT: u16 = 6480;
const PODS: &str = "/api/v1/namespaces/kube-system/pods";
/// The first byte of each message says which of these it belongs to.
const DATA: u8 = 0;
const ERRORS: u8 = 1;

struct Subprotocol;

impl Callback for Subprotocol {
    fn on_request(self, _: &Request, mut response: Response) -> Result<Response, ErrorResponse> {
        response.headers_mut().insert("Sec-WebSocket-Protocol", HeaderValue::from_static("v4.channel.k8s.io"));
        Ok(response)
    }
}

fn forward(stream: TcpStream, config: Arc<ServerConfig>, answer: &dyn Fn(&str) -> Result<String>) -> Result<()> {
    stream.set_nodelay(true)?;
    let tls = StreamOwned::new(ServerConnection::new(config)?, stream);
    let mut socket = tungstenite::accept_hdr(tls, Subprotocol).map_err(|error| anyhow!("{error}"))?;
    let message = |channel, bytes: &[u8]| Message::binary([&[channel], bytes].concat());
    for channel in [DATA, ERRORS] {
        socket.send(message(channel, &HEALTH_PORT.to_le_bytes()))?;
    }
    let mut request = String::new();
    while !request.ends_with("\r\n\r\n") {
        request += &String::from_utf8_lossy(&socket.read()?.into_data());
    }
    socket.send(match answer(request.split(' ').nth(1).unwrap_or_default()) {
        Ok(text) => {
            message(DATA, format!("HTTP/1.1 200 OK\r\nContent-Length: {}\r\n\r\n{text}", text.len()).as_bytes())
        }
        Err(error) => message(ERRORS, error.to_string().to_lowercase().as_bytes()),
    })?;
    socket.close(None)?;
    while socket.read().is_ok() {}
    Ok(())
}

impl Lab {
    /// Answers each port-forward to the host with what `answer` returns there for the path. It ends with the process.
    pub fn stand_in_kubelet(
        &self,
        host: &Host,
        answer: impl Fn(&str) -> Result<String> + Send + Sync + 'static,
    ) -> Result<()> {
        let (config, answer) = (self.authority.serving(host, false)?.server_config()?, Arc::new(answer));
        let listener = host.enter(|| Ok(TcpListener::bind(SocketAddr::new(host.v4, KUBELET_PORT))?))?;
        socket2::SockRef::from(&listener).listen(1024)?;
        let accept = move || {
            for stream in listener.incoming().flatten() {
                let (config, answer) = (config.clone(), answer.clone());
                thread::spawn(move || forward(stream, config, &*answer));
            }
        };
        host.spawn(accept).map(drop)
    }
}

/// Makes Node and Pod objects, as kubelets would.
pub struct Registry<'a> {
    lab: &'a Lab,
    api: Connection,
}

impl<'a> Registry<'a> {
    pub fn new(cluster: &Cluster<'a>) -> Result<Self> {
        cluster.apply(&json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "default", "namespace": "kube-system"}}))?;
        Ok(Self { lab: cluster.lab, api: cluster.lab.connect(&cluster.lab.switch, cluster.address(0))? })
    }

    /// A node whose kubelet is on `host`.
    pub fn add_node(&mut self, name: &str, host: &Host) -> Result<()> {
        let status = json!({"addresses": [{"type": "InternalIP", "address": host.v4}], "daemonEndpoints": {"kubeletEndpoint": {"Port": KUBELET_PORT}}});
        let node = json!({"metadata": {"name": name}, "status": status});
        self.api.request("POST", "/api/v1/nodes", node.to_string().as_bytes()).map(drop)
    }

    /// A running pod on the host's network.
    pub fn add_pod(&mut self, node: &str, app: &str) -> Result<()> {
        let name = format!("{app}-{node}");
        let pod = json!({"metadata": {"name": name, "labels": {"app.kubernetes.io/name": app}}, "status": {"phase": "Running"},
            "spec": {"nodeName": node, "hostNetwork": true, "containers": [{"name": app, "image": app}]}});
        self.api.request("POST", PODS, pod.to_string().as_bytes())?;
        self.api.request("PUT", &format!("{PODS}/{name}/status"), pod.to_string().as_bytes()).map(drop)
    }

    /// A node whose real agent is reached through a pod of `app`.
    pub fn add_agent(&mut self, agent: &Agent, app: &str) -> Result<()> {
        self.lab.stand_in_kubelet(&agent.host, |path| Ok(http_get(([127, 0, 0, 1], HEALTH_PORT).into(), path)?.1))?;
        self.add_node(&agent.host.name, &agent.host)?;
        self.add_pod(&agent.host.name, app)
    }
}
