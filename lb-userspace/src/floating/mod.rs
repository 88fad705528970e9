//! Holding the floating VIP: runs the election on the LAN, and answers for the address while this node has it.
//!
//! What becomes of the connections that then arrive is the dataplanes' business.

mod election;
mod frames;
pub mod lease;
#[cfg(test)]
mod tests;
mod wire;

use std::{
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use tokio::{
    sync::{mpsc, watch},
    time::{Instant, sleep, sleep_until, timeout},
};

use self::{
    election::{Action, Election, Event, Fitness, Mac},
    frames::{Heard, Word},
    wire::Wire,
};
use crate::{
    discovery::api::{Access, changed},
    pool::{Entry, State},
    report::{self, Dataplane, VipState},
    sys::{
        address::{self, Lan, VipAddress},
        network,
    },
};

/// An address on the node outlives a killed agent by no more than this.
const LIFETIME: Duration = Duration::from_secs(2);
const RENEW_EVERY: Duration = Duration::from_millis(500);
const LOOK_EVERY: Duration = Duration::from_secs(2);

/// What the rest of the agent tells the election.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Stance {
    fitness: Fitness,
    /// A process takes the connections, so the holder needs the address on the node. eBPF needs it not to be.
    on_node: bool,
}

impl Stance {
    /// `own` is this node's own apiserver.
    pub fn of(vip: &report::Vip, plan: &[Entry], own: Option<SocketAddr>) -> Self {
        let served = !matches!(vip.state, VipState::Unserved | VipState::Shadowed);
        let another_is_ready = plan.iter().any(|entry| Some(entry.address) != own && entry.state == State::Ready);
        let fitness = match plan.iter().find(|entry| Some(entry.address) == own) {
            _ if vip.dataplane != Dataplane::Local => {
                if served {
                    Fitness::Fit
                } else {
                    Fitness::Unfit
                }
            }
            _ if !another_is_ready => Fitness::Fit,
            Some(own) if served && own.works() && own.state != State::Draining => Fitness::Fit,
            Some(own) if served && matches!(own.state, State::Unready | State::Suspect) => Fitness::Doubtful,
            _ => Fitness::Unfit,
        };
        Self { fitness, on_node: vip.dataplane != Dataplane::Packet }
    }
}

pub enum News {
    Standing(report::Floating),
    /// The holder has stopped answering.
    Alarm,
}

fn shown(mac: Mac) -> String {
    mac.map(|byte| format!("{byte:02x}")).join(":")
}

/// The MAC address that answers for `vip`, if any does within a second.
pub async fn who_has(vip: IpAddr, lan: Lan) -> Result<Option<String>, String> {
    let wire = Wire::open(vip, lan)?;
    for _ in 0..5 {
        wire.say(Word::Probe).map_err(|error| format!("cannot send on {}: {error}", wire.lan.name))?;
        let answer = async {
            loop {
                if let Heard::Held(mac) = wire.hear().await {
                    return mac;
                }
            }
        };
        if let Ok(mac) = timeout(Duration::from_millis(200), answer).await {
            return Ok(Some(shown(mac)));
        }
    }
    Ok(None)
}

/// This node in one election. However that ends, dropping it hands the address over.
struct Seat {
    wire: Wire,
    election: Election,
    address: VipAddress,
    /// When the address was last put on the node, while it is there.
    renewed: Option<Instant>,
}

impl Seat {
    fn set_address(&mut self, wanted: bool) -> Result<(), String> {
        let VipAddress { ip } = self.address;
        if wanted && self.renewed.is_none_or(|at| at.elapsed() >= RENEW_EVERY / 2) {
            let failed = |error| format!("cannot put {ip} on the node, which needs the capability NET_ADMIN: {error}");
            self.address.put(Some(LIFETIME)).map_err(failed)?;
            self.renewed = Some(Instant::now());
        } else if !wanted && self.renewed.take().is_some() {
            self.address.remove().map_err(|error| format!("cannot take {ip} off the node: {error}"))?;
        }
        Ok(())
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        // If these fail, the address expires and the others notice the silence.
        let _ = self.set_address(false);
        if self.election.holds() {
            let _ = self.wire.say(Word::Farewell);
        }
    }
}

pub struct Candidate<F> {
    vip: SocketAddr,
    interface: Option<String>,
    stance: watch::Receiver<Stance>,
    holding: watch::Sender<Option<Mac>>,
    named: mpsc::UnboundedReceiver<Mac>,
    standing: Option<report::Floating>,
    tell: F,
}

impl<F: Fn(News)> Candidate<F> {
    pub fn new(
        vip: SocketAddr,
        interface: Option<String>,
        stance: watch::Receiver<Stance>,
        api: Option<Access>,
        tell: F,
    ) -> Self {
        let (holding, (sender, named)) = (watch::Sender::new(None), mpsc::unbounded_channel());
        if let Some(access) = api {
            tokio::task::spawn_local(lease::keep(access, holding.subscribe(), sender));
        }
        Self { vip, interface, stance, holding, named, standing: None, tell }
    }

    pub async fn run(mut self) {
        // What a killed agent left would look like another program's. Failing this, it expires.
        let _ = VipAddress::remove_all(|address| address.ip != self.vip.ip());
        loop {
            let result = self.take_part().await;
            self.holding.send_replace(None);
            if let Err(problem) = result {
                self.report(None, Some(problem));
                sleep(LOOK_EVERY).await;
            }
        }
    }

    fn report(&mut self, seat: Option<&Seat>, problem: Option<String>) {
        let standing = report::Floating {
            address: self.vip,
            held: seat.is_some_and(|seat| seat.election.holds()),
            holder: seat.and_then(|seat| seat.election.holder()).map(shown),
            interface: seat.map(|seat| seat.wire.lan.name.clone()),
            problem,
        };
        if self.standing.replace(standing.clone()).as_ref() != Some(&standing) {
            (self.tell)(News::Standing(standing));
        }
    }

    /// Lasts as long as the interface stays as it is.
    async fn take_part(&mut self) -> Result<(), String> {
        let (ip, started) = (self.vip.ip(), Instant::now());
        let lan = address::lan(ip, self.interface.as_deref())?;
        let (election, address) = (Election::new(lan.mac, Duration::ZERO, fastrand::u64(..)), VipAddress { ip });
        let mut seat = Seat { wire: Wire::open(ip, lan)?, election, address, renewed: None };
        let mut look_at = started + LOOK_EVERY;
        loop {
            let stance = *self.stance.borrow_and_update();
            seat.election.observe(Event::Fitness(stance.fitness), started.elapsed());
            // No probe finds an address that is on this node.
            if seat.renewed.is_none() && network::is_local(ip) {
                return Err("another program has put the address on this node".into());
            }
            let actions = seat.election.poll(started.elapsed());
            let holds = seat.election.holds();
            seat.set_address(holds && stance.on_node)?;
            let me = holds.then_some(seat.wire.lan.mac);
            self.holding.send_if_modified(|holding| std::mem::replace(holding, me) != me);
            for action in actions {
                let sent = match action {
                    Action::Probe => seat.wire.has_link().and_then(|()| seat.wire.say(Word::Probe)),
                    Action::Announce => seat.wire.say(Word::Announce),
                    Action::Farewell => seat.wire.say(Word::Farewell),
                    Action::ReadLease => {
                        self.holding.send_modify(|_| {});
                        continue;
                    }
                    Action::Alarm => {
                        (self.tell)(News::Alarm);
                        continue;
                    }
                };
                if sent.is_err() {
                    seat.election.observe(Event::Deaf, started.elapsed());
                }
            }
            self.report(Some(&seat), None);
            if Instant::now() >= look_at {
                look_at = Instant::now() + LOOK_EVERY;
                let lan = address::lan(ip, self.interface.as_deref())?;
                if (lan.ifindex, lan.mac) != (seat.wire.lan.ifindex, seat.wire.lan.mac) {
                    return Ok(());
                }
                seat.wire.lan = lan;
            }
            let wake_at = (started + seat.election.deadline()).min(Instant::now() + RENEW_EVERY);
            let event = tokio::select! {
                            heard = seat.wire.hear() => match heard {
                                Heard::Held(mac) => Event::Held(mac),
                                Heard::Farewell => Event::Farewell,
                                Heard::Asked(mac, asker) => {
                                    // A client that gets no answer asks again.
            if holds {
                                        let _ = seat.wire.say(Word::Answer(mac, asker));
                                    }
                                    continue;
                                }
                            },
                            Some(named) = self.named.recv() => Event::Lease(named),
                            () = changed(&mut self.stance) => continue,
                            () = sleep_until(wake_at) => continue,
                        };
            seat.election.observe(event, started.elapsed());
        }
    }
}
