//! A thread that looks at clients' connections twice a second, and reports what they get from their backends.

use std::{
    io,
    net::SocketAddr,
    sync::mpsc::{self, RecvTimeoutError},
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;
use lb_core::{
    backends::pool::{Event, PendingConnects, Sample, TrafficWatch},
    model::{Dataplane, Time},
};
use tokio::sync::oneshot;
use tracing::debug;

use super::{
    inspect::Inspector,
    packet, socket,
    worker::{DataplaneReport, FlowKey, Reporter},
};
use crate::sys::thread::cpu_time;

pub const SAMPLED: [Dataplane; 4] = [Dataplane::Socket, Dataplane::Packet, Dataplane::Proxy, Dataplane::Netfilter];
/// With thousands of connections the looks at all of them grow rarer, so that they take at most one part in this many of
/// a core. In between, only the connections that have lately sent something are looked at, such as a leader's.
const CPU_SHARE_OF_FULL_LOOKS: u32 = 500;
const MOST_RECENT_SENDERS: usize = 32;
const ALWAYS_LOOKED_AT: usize = 200;
/// The same limit for the looks at pending connects.
const CPU_SHARE_OF_CONNECTS: u32 = 50;

pub enum Request {
    /// A connect has begun, and may stay pending.
    WatchConnects,
    /// The reply has the ids of the backend's connections whose clients wait for an answer.
    FindWaiting(SocketAddr, oneshot::Sender<Vec<u64>>),
}

struct Watch {
    dataplane: Dataplane,
    traffic: TrafficWatch,
    recent_senders: Vec<FlowKey>,
    look_at_all_at: Time,
}

impl Watch {
    fn look(&mut self, inspector: &Inspector, now: Time) -> Result<Vec<(SocketAddr, Event)>> {
        if now < self.look_at_all_at {
            let found = keyed_samples(inspector, self.dataplane, Some(&self.recent_senders))?;
            return Ok(self.traffic.observe_some(&Vec::from_iter(found.into_iter().map(|(_, sample)| sample)), now));
        }
        let cpu_before = cpu_time();
        let (keys, samples): (Vec<_>, Vec<_>) = keyed_samples(inspector, self.dataplane, None)?.into_iter().unzip();
        let events = self.traffic.observe(&samples, now);
        let ids = self.traffic.recent_senders(MOST_RECENT_SENDERS, now);
        let recent = keys.into_iter().zip(samples).filter(|(_, sample)| ids.contains(&sample.id));
        self.recent_senders = recent.map(|(key, _)| key).collect();
        // A few connections are always looked at, since the time that this took may be mostly chance.
        if self.traffic.connections() > ALWAYS_LOOKED_AT {
            self.look_at_all_at = now + cpu_time().saturating_sub(cpu_before) * CPU_SHARE_OF_FULL_LOOKS;
        }
        Ok(events)
    }

    /// Connections that cannot be looked at count as idle.
    fn waiting(&self, inspector: &Inspector, backend: SocketAddr, now: Time) -> Vec<u64> {
        let samples = sample(inspector, self.dataplane).unwrap_or_default().into_iter();
        let waiting = samples.filter(|sample| sample.backend == backend && self.traffic.awaits_answer(sample, now));
        waiting.map(|sample| sample.id).collect()
    }
}

/// The thread ends when the sender is dropped.
pub fn spawn(inspector: Inspector, report: Reporter) -> io::Result<mpsc::Sender<Request>> {
    let (sender, requests) = mpsc::channel();
    thread::Builder::new().name("monitor".into()).spawn(move || run(&inspector, &report, &requests))?;
    Ok(sender)
}

fn run(inspector: &Inspector, report: &Reporter, requests: &mpsc::Receiver<Request>) {
    let (started, mut sample_at) = (Instant::now(), TrafficWatch::INTERVAL);
    let mut watches = SAMPLED.map(|dataplane| Watch {
        dataplane,
        traffic: TrafficWatch::default(),
        recent_senders: Vec::new(),
        look_at_all_at: Time::ZERO,
    });
    let (mut pending, mut rest_until) = (PendingConnects::default(), Duration::ZERO);
    loop {
        let wake_at = pending.deadline().map_or(sample_at, |at| at.max(rest_until).min(sample_at));
        match requests.recv_timeout(wake_at.saturating_sub(started.elapsed())) {
            Ok(Request::WatchConnects) => pending.handle_connect(started.elapsed()),
            Ok(Request::FindWaiting(backend, reply)) => {
                let waiting = watches.iter().flat_map(|watch| watch.waiting(inspector, backend, started.elapsed()));
                // Whoever asked may have stopped.
                let _ = reply.send(waiting.collect());
            }
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => return,
        }
        let (now, cpu_before) = (started.elapsed(), cpu_time());
        if pending.deadline().is_some_and(|at| at.max(rest_until) <= now) {
            let connects = inspector.maps(Dataplane::Socket).and_then(|maps| socket::pending_connects(&maps).ok());
            for backend in pending.observe(&connects.unwrap_or_default(), now) {
                report(DataplaneReport::Evidence(backend, Event::ConnectionTrouble));
            }
            rest_until = now + cpu_time().saturating_sub(cpu_before) * CPU_SHARE_OF_CONNECTS;
        }
        if sample_at <= now {
            for watch in &mut watches {
                let dataplane = watch.dataplane;
                let failed = |error: &_| debug!("cannot look at the {dataplane} dataplane's connections: {error:#}");
                for (backend, event) in watch.look(inspector, now).inspect_err(failed).unwrap_or_default() {
                    report(DataplaneReport::Evidence(backend, event));
                }
            }
            sample_at = now + TrafficWatch::INTERVAL;
        }
    }
}

fn keyed_samples(
    inspector: &Inspector,
    dataplane: Dataplane,
    only: Option<&[FlowKey]>,
) -> Result<Vec<(FlowKey, Sample)>> {
    if dataplane == Dataplane::Proxy {
        return Ok(inspector.proxy().map(|proxy| proxy.table().samples(only)).unwrap_or_default());
    }
    if dataplane == Dataplane::Netfilter {
        return Ok(inspector.netfilter().samples(only));
    }
    let of_maps = if dataplane == Dataplane::Socket { socket::samples } else { packet::samples };
    let mut samples = Vec::new();
    for maps in inspector.maps_with_connections(dataplane) {
        samples.extend(of_maps(&maps, only)?);
    }
    Ok(samples)
}

pub fn sample(inspector: &Inspector, dataplane: Dataplane) -> Result<Vec<Sample>> {
    Ok(keyed_samples(inspector, dataplane, None)?.into_iter().map(|(_, sample)| sample).collect())
}
