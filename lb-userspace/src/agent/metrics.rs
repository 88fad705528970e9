//! The metrics. Labels come from enums and addresses, never from the text of an error.

use std::{net::SocketAddr, time::Duration};

use lb_core::{
    coverage::KubeletState,
    frontends::service::PodsState,
    model::{BackendState as State, EndpointState, VipState},
};
use lb_floating::Announcement;
use prometheus::{
    GaugeVec, HistogramOpts, HistogramVec, IntCounter, IntCounterVec, IntGaugeVec, Opts, Registry, Result, TextEncoder,
    core::Collector,
};

use crate::{
    config::Announce,
    control::schema::{CounterRow, Endpoint, Status, TableUse},
};

fn opts(name: &str, help: &str) -> Opts {
    Opts::new(name, help).namespace("apiserver_lb")
}

/// These accumulate. Everything else is read from the dataplanes at each scrape.
#[derive(Clone)]
pub struct Metrics {
    failovers: IntCounterVec,
    resets: IntCounterVec,
    moves: IntCounter,
    probes: HistogramVec,
}

impl Metrics {
    pub fn new() -> Result<Self> {
        let probes = HistogramOpts::from(opts("probe_duration_seconds", "Time from starting a probe to its answer."));
        let metrics = Self {
            failovers: IntCounterVec::new(
                opts("failovers_total", "Times that a working backend was lost."),
                &["reason"],
            )?,
            resets: IntCounterVec::new(opts("resets_total", "Client connections that were reset."), &["reason"])?,
            moves: IntCounter::with_opts(opts(
                "endpoint_moves_total",
                "Connections that were reset for being older than the hook.",
            ))?,
            probes: HistogramVec::new(probes.buckets(vec![0.001, 0.005, 0.025, 0.1, 0.5, 2.5]), &["backend"])?,
        };
        // A rate needs the zero that comes before the first event.
        for state in [State::Dead, State::Refusing, State::Unready] {
            metrics.failovers.with_label_values(&[state.to_string()]).reset();
        }
        for reason in ["dead", "unready", "draining", "rebalance"] {
            metrics.count_resets(reason, 0);
        }
        Ok(metrics)
    }

    pub fn count_failover(&self, reason: State) {
        self.failovers.with_label_values(&[reason.to_string()]).inc();
    }

    pub fn count_resets(&self, reason: &str, connections: u64) {
        self.resets.with_label_values(&[reason]).inc_by(connections);
    }

    pub fn count_move(&self) {
        self.moves.inc();
    }

    pub fn observe_probe(&self, backend: SocketAddr, took: Duration) {
        self.probes.with_label_values(&[backend.to_string()]).observe(took.as_secs_f64());
    }

    pub fn forget_backend(&self, backend: SocketAddr) {
        // It has no series if no probe was ever answered.
        let _ = self.probes.remove_label_values(&[backend.to_string()]);
    }

    pub fn render(&self, status: &Status, tables: &[TableUse], counters: &[CounterRow]) -> Result<String> {
        let registry = Registry::new();
        let gauge = |name, help, labels: &[&str], rows: Vec<(Vec<String>, u64)>| {
            let family = IntGaugeVec::new(opts(name, help), labels)?;
            for (labels, value) in rows {
                family.with_label_values(&labels).set(value as i64);
            }
            registry.register(Box::new(family))
        };
        gauge("build_info", "The agent's version.", &["version"], vec![(vec![env!("CARGO_PKG_VERSION").into()], 1)])?;
        gauge(
            "ready",
            "1 when every VIP has a proved path and a working backend.",
            &[],
            vec![(vec![], status.ready.into())],
        )?;
        let age = status.agent.iter().filter_map(|agent| Some((vec![], agent.sync_age_seconds?)));
        gauge("sync_age_seconds", "Time since the list of backends was last known to be current.", &[], age.collect())?;

        let states = status.backends.iter().flat_map(|backend| {
            State::ALL
                .map(|state| (vec![backend.address.to_string(), state.to_string()], (state == backend.state).into()))
        });
        gauge("backend_state", "1 for the state that a backend is in.", &["backend", "state"], states.collect())?;
        let connections =
            status.backends.iter().map(|backend| (vec![backend.address.to_string()], backend.connections));
        gauge("backend_connections", "Clients' connections to a backend.", &["backend"], connections.collect())?;
        let (load, help) = (status.summary().load(), "What a backend would have if this node's connections were even.");
        let even = GaugeVec::new(opts("backend_even_connections", help), &["backend"])?;
        for &backend in load.backends.keys() {
            even.with_label_values(&[backend.to_string()]).set(load.even_share(backend));
        }
        registry.register(Box::new(even))?;
        let incomplete = vec![(vec![], status.counts_incomplete.into())];
        gauge("counts_incomplete", "1 while some connections cannot be counted.", &[], incomplete)?;
        let drains = status.backends.iter().flat_map(|backend| {
            backend.drains.iter().map(|drain| {
                (vec![backend.address.to_string(), drain.scope.to_string(), drain.until.is_some().to_string()], 1)
            })
        });
        gauge(
            "backend_drained",
            "1 while an operator has drained a backend.",
            &["backend", "scope", "expires"],
            drains.collect(),
        )?;
        let stale = status.agent.iter().map(|agent| (vec![], agent.settings_problem.is_some().into()));
        gauge("settings_stale", "1 while the settings file is not wholly in force.", &[], stale.collect())?;
        let vips = status.vips.iter().flat_map(|vip| {
            VipState::OF_AN_AGENT.map(|state| {
                (
                    vec![vip.address.to_string(), vip.dataplane.to_string(), state.to_string()],
                    (state == vip.state).into(),
                )
            })
        });
        gauge("vip_state", "1 for the dataplane and state of a VIP.", &["vip", "dataplane", "state"], vips.collect())?;
        let labels =
            |each: &Endpoint| vec![each.endpoint.clone(), each.address.map(|at| at.to_string()).unwrap_or_default()];
        let endpoints = status.endpoints.iter().flat_map(|each| {
            EndpointState::ALL
                .map(|state| ([labels(each), vec![state.to_string()]].concat(), (state == each.state).into()))
        });
        gauge(
            "endpoint_state",
            "1 for the state of an endpoint's address.",
            &["endpoint", "address", "state"],
            endpoints.collect(),
        )?;
        let older = status.endpoints.iter().filter_map(|each| Some((labels(each), each.older_connections?)));
        gauge(
            "endpoint_older_connections",
            "Connections from before the hook that have not been moved.",
            &["endpoint", "address"],
            older.collect(),
        )?;
        let clients = status.clients.iter().flat_map(|it| [(true, it.protected), (false, it.unprotected.len())]);
        let clients = clients.map(|(is_protected, count)| (vec![is_protected.to_string()], count as u64));
        gauge(
            "clients",
            "Connections of the host's processes to the API, by whether they have failover.",
            &["protected"],
            clients.collect(),
        )?;
        let kubelet = status.clients.iter().map(|it| {
            (
                vec![if it.is_control_plane { "control-plane" } else { "worker" }.into()],
                (it.kubelet == KubeletState::Protected).into(),
            )
        });
        gauge(
            "kubelet_protected",
            "1 while all of kubelet's connections to the API have failover.",
            &["role"],
            kubelet.collect(),
        )?;
        let pods = PodsState::ALL.map(|state| (vec![state.to_string()], (state == status.pods_state()).into()));
        gauge("pods_state", "1 for how the clients of the kubernetes Service stand.", &["state"], pods.into())?;

        let elected = status.floating.iter().filter(|floating| floating.announce == Announce::L2);
        let held = elected.flat_map(|floating| {
            floating.addresses().into_iter().map(|vip| (vec![vip.to_string()], floating.held.into()))
        });
        gauge("floating_vip_held", "1 while this node holds the floating VIP.", &["vip"], held.collect())?;
        let routes = status.floating.iter().flat_map(|floating| floating.addresses().into_iter().zip(&floating.routes));
        let routes = routes.flat_map(|(vip, route)| {
            Announcement::ALL.map(|state| (vec![vip.to_string(), state.to_string()], (state == route.state).into()))
        });
        gauge(
            "floating_vip_route",
            "1 for the state of this node's route to the floating VIP.",
            &["vip", "state"],
            routes.collect(),
        )?;
        let sessions = status.floating.iter().flat_map(|floating| &floating.sessions);
        let sessions = sessions.map(|each| (vec![each.name()], (!each.carries.is_empty()).into()));
        gauge(
            "bgp_session_up",
            "1 while a BGP session is established, and can carry the floating VIP.",
            &["peer"],
            sessions.collect(),
        )?;
        let table =
            |value: fn(&TableUse) -> u64| tables.iter().map(|t| (vec![t.dataplane.to_string()], value(t))).collect();
        gauge("flows", "Entries in a dataplane's flow table.", &["dataplane"], table(|table| table.used))?;
        gauge("flows_limit", "The size of a dataplane's flow table.", &["dataplane"], table(|table| table.capacity))?;

        let events = IntCounterVec::new(
            opts("dataplane_events_total", "Rare events on the data path."),
            &["dataplane", "reason"],
        )?;
        for row in counters {
            events.with_label_values(&[&row.dataplane.to_string(), &row.name]).inc_by(row.count);
        }
        let kept: [Box<dyn Collector>; 5] = [
            Box::new(self.moves.clone()),
            Box::new(events),
            Box::new(self.failovers.clone()),
            Box::new(self.resets.clone()),
            Box::new(self.probes.clone()),
        ];
        kept.into_iter().try_for_each(|collector| registry.register(collector))?;
        TextEncoder::new().encode_to_string(&registry.gather())
    }
}
