//! A thread that looks at clients' connections twice a second, and reports what they get from their backends.

use std::{
    io,
    sync::mpsc::{self, RecvTimeoutError},
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;
use lb_core::{
    model::Dataplane,
    pool::{Event, PendingConnects, Sample, TrafficWatch},
};
use tracing::debug;

use super::{
    inspect::Inspector,
    packet, socket,
    worker::{DataplaneReport, Reporter},
};
use crate::sys::thread::cpu_time;

/// With many thousands of connections the looks grow rarer, so that they take at most one part in this many of a core.
const CPU_SHARE: u32 = 50;

/// The thread looks for pending connects after each message, and ends when the sender is dropped.
pub fn spawn(inspector: Inspector, report: Reporter) -> io::Result<mpsc::Sender<()>> {
    let (sender, connects) = mpsc::channel();
    thread::Builder::new().name("monitor".into()).spawn(move || run(&inspector, &report, &connects))?;
    Ok(sender)
}

fn run(inspector: &Inspector, report: &Reporter, connects: &mpsc::Receiver<()>) {
    let (started, mut sample_at) = (Instant::now(), TrafficWatch::INTERVAL);
    let mut watches = [Dataplane::Socket, Dataplane::Packet, Dataplane::Proxy].map(|of| (of, TrafficWatch::default()));
    let (mut pending, mut rest_until) = (PendingConnects::default(), Duration::ZERO);
    loop {
        let wake_at = pending.deadline().map_or(sample_at, |at| at.min(sample_at)).max(rest_until);
        match connects.recv_timeout(wake_at.saturating_sub(started.elapsed())) {
            Ok(()) => pending.handle_connect(started.elapsed()),
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => return,
        }
        let (now, cpu_before) = (started.elapsed(), cpu_time());
        if now < rest_until {
            continue;
        }
        if pending.deadline().is_some_and(|at| at <= now) {
            let connects = inspector.maps(Dataplane::Socket).and_then(|maps| socket::pending_connects(&maps).ok());
            for backend in pending.observe(&connects.unwrap_or_default(), now) {
                report(DataplaneReport::Evidence(backend, Event::ConnectionTrouble));
            }
        }
        if sample_at <= now {
            for (dataplane, watch) in &mut watches {
                let failed = |error: &_| debug!("cannot look at the {dataplane} dataplane's connections: {error:#}");
                let Ok(samples) = sample(inspector, *dataplane).inspect_err(failed) else { continue };
                for (backend, event) in watch.observe(&samples, now) {
                    report(DataplaneReport::Evidence(backend, event));
                }
            }
            sample_at = now + TrafficWatch::INTERVAL;
        }
        rest_until = now + cpu_time().saturating_sub(cpu_before) * CPU_SHARE;
    }
}

fn sample(inspector: &Inspector, dataplane: Dataplane) -> Result<Vec<Sample>> {
    let mut samples = Vec::new();
    if dataplane == Dataplane::Proxy {
        samples.extend(inspector.proxy().iter().flat_map(|proxy| proxy.table().samples()));
    }
    for maps in inspector.maps_with_connections(dataplane) {
        samples.extend(if dataplane == Dataplane::Socket { socket::samples(&maps)? } else { packet::samples(&maps)? });
    }
    Ok(samples)
}
