//! Decides which node holds the floating VIP.
//!
//! The LAN decides, which needs no API. A node claims the address when the holder has gone silent while some other
//! machine went on answering, since without that the silence may be the node's own. Two holders find each other by the
//! same questions, and then the Lease says which stays; if it cannot be read, the lower MAC address does.

mod eligibility;
mod event;
mod holder;
mod peers;
mod proxies;
#[cfg(test)]
mod simulation;
mod standby;

use std::{collections::VecDeque, time::Duration};

use lb_core::model::Time;
use tracing::debug;

use self::{
    holder::Holder,
    proxies::Proxies,
    standby::{Round, Standby},
};

pub use self::{
    eligibility::Eligibility,
    event::{Action, Asker, Event},
    peers::{Peer, Peers},
};

pub type Mac = [u8; 6];

pub fn format_mac(mac: Mac) -> String {
    mac.map(|byte| format!("{byte:02x}")).join(":")
}

const fn ms(count: u64) -> Duration {
    Duration::from_millis(count)
}

/// The time between rounds while all is well, and after one went unanswered.
const PROBE_INTERVAL: Duration = ms(500);
const RETRY_INTERVAL: Duration = ms(100);
/// A holder that is this late for its round may have been replaced.
const STALL: Duration = ms(400);
/// A holder that has been without a link for this long has been replaced.
const LINK_DOWN_LIMIT: Duration = ms(1500);
/// This is longer than the other nodes can take to find their apiservers unready, or ready again, when etcd is the cause.
const KEEP_LIMIT: Duration = ms(8000);
/// An eligible standby is heard from more often than this.
const ELIGIBLE_PEER_LIFE: Duration = ms(1200);
/// After a handover, a node leaves the address to the others for this long before it takes it back.
const HANDOVER_WAIT: Duration = ms(2500);
const REMEMBERED_MACHINES: usize = 16;

enum Role {
    Standby(Standby),
    Holder(Holder),
}

pub struct Election {
    role: Role,
    round_at: Time,
    context: Context,
    eligibility_since: Time,
    /// The first and the last of a run of questions from eligible nodes.
    eligible_peer: Option<(Time, Time)>,
    abstains_until: Time,
    proxies: Proxies,
    /// The first and the last of a run of questions that could not be sent.
    unsent_probes: Option<(Time, Time)>,
}

/// What both roles share.
struct Context {
    own_mac: Mac,
    eligibility: Eligibility,
    has_known_a_holder: bool,
    has_address: bool,
    /// Standbys answer too, so only an announcement shows a rival.
    kernels_answer: bool,
    /// This grows with each round that a live holder did not answer, and shrinks with each that it did.
    recent_misses: u32,
    /// These machines have answered a TCP ping, so an answer in their name counts only while they still do.
    pingable: VecDeque<Mac>,
    rng: fastrand::Rng,
    actions: Vec<Action>,
}

impl Context {
    fn answers_tcp_pings(&self, mac: Mac) -> bool {
        self.pingable.contains(&mac)
    }

    fn probe(&mut self, is_standby: bool) {
        let asker = Asker { is_eligible: self.eligibility == Eligibility::Eligible, is_standby };
        self.actions.push(Action::Probe { asker });
    }
}

impl Election {
    pub fn new(own_mac: Mac, now: Time, seed: u64) -> Self {
        let mut context = Context {
            own_mac,
            eligibility: Eligibility::Ineligible,
            has_known_a_holder: false,
            has_address: true,
            kernels_answer: false,
            recent_misses: 0,
            pingable: VecDeque::new(),
            rng: fastrand::Rng::with_seed(seed),
            actions: Vec::new(),
        };
        Self {
            role: Role::Standby(Standby::new(None, &mut context)),
            round_at: now + RETRY_INTERVAL.mul_f64(context.rng.f64()),
            context,
            eligibility_since: now,
            eligible_peer: None,
            abstains_until: now,
            proxies: Proxies::default(),
            unsent_probes: None,
        }
    }

    /// Whether this node serves the address, if only to itself.
    pub fn holds(&self) -> bool {
        matches!(self.role, Role::Holder(_)) || self.is_alone()
    }

    pub fn is_alone(&self) -> bool {
        matches!(&self.role, Role::Standby(standby) if standby.is_alone)
    }

    /// Whether it tells the LAN so when it is asked.
    pub fn answers(&self) -> bool {
        matches!(&self.role, Role::Holder(holder) if holder.is_sure())
    }

    /// Whether it is finding out if it has been replaced. That takes a tenth of a second.
    pub fn is_checking(&self) -> bool {
        matches!(&self.role, Role::Holder(holder) if holder.is_checking())
    }

    pub fn holder(&self) -> Option<Mac> {
        match &self.role {
            Role::Standby(standby) if !standby.is_alone => standby.holder.filter(|_| !standby.has_lost_holder()),
            _ => Some(self.context.own_mac),
        }
    }

    /// Whether another node has lately said that it could serve the address.
    fn has_eligible_peer(&self, now: Time) -> bool {
        self.eligible_peer.is_some_and(|(_, last)| now < last + ELIGIBLE_PEER_LIFE)
    }

    fn stand_by(&mut self, holder: Option<Mac>, now: Time) {
        if let Role::Holder(_) = self.role {
            self.context.actions.push(Action::Resign);
        }
        self.role = Role::Standby(Standby::new(holder, &mut self.context));
        self.round_at = now + RETRY_INTERVAL.mul_f64(self.context.rng.f64());
    }

    /// What arrives after a stall is old, and the questions that it answers are too.
    fn check_for_stall(&mut self, now: Time) {
        if let Role::Holder(holder) = &mut self.role
            && now >= self.round_at + STALL
        {
            debug!(late = ?now - self.round_at, "the holder has been stalled, and asks before it goes on");
            holder.start_checking();
            self.round_at = now;
        }
    }

    pub fn handle_event(&mut self, event: Event, now: Time) {
        self.check_for_stall(now);
        match event {
            Event::Lease(named) => {
                if let Role::Holder(holder) = &mut self.role {
                    holder.handle_lease(named);
                }
            }
            Event::Eligibility(eligibility) if eligibility != self.context.eligibility => {
                debug!(?eligibility, "eligibility for the floating VIP changed");
                (self.context.eligibility, self.eligibility_since) = (eligibility, now);
            }
            Event::Eligibility(_) => {}
            Event::KernelsAnswer(answer) => self.context.kernels_answer = answer,
            Event::HasAddress(has_address) => self.context.has_address = has_address,
            Event::ProbeNotSent => {
                let run = self.unsent_probes.filter(|&(_, last)| now < last + PROBE_INTERVAL * 2);
                let since = run.map_or(now, |(first, _)| first);
                self.unsent_probes = Some((since, now));
                if !self.holds() || now >= since + LINK_DOWN_LIMIT {
                    self.stand_by(None, now + PROBE_INTERVAL);
                }
            }
            Event::HandOver => {
                self.abstains_until = now + HANDOVER_WAIT;
                self.stand_by(None, now);
            }
            frame => self.handle_frame(frame, now),
        }
    }

    fn handle_frame(&mut self, frame: Event, now: Time) {
        if self.is_proxied(frame, now) {
            return;
        }
        let Context { pingable, has_known_a_holder, .. } = &mut self.context;
        *has_known_a_holder |= matches!(frame, Event::Answered(_) | Event::Announced(_));
        match frame {
            Event::Asked { asker: Asker { is_eligible: true, .. }, .. } => {
                let run = self.eligible_peer.filter(|&(_, last)| now < last + ELIGIBLE_PEER_LIFE);
                self.eligible_peer = Some((run.map_or(now, |(first, _)| first), now));
            }
            Event::Alive(mac) if !pingable.contains(&mac) => {
                pingable.push_front(mac);
                pingable.truncate(REMEMBERED_MACHINES);
            }
            _ => {}
        }
        match &mut self.role {
            Role::Standby(_) => self.handle_frame_as_standby(frame, now),
            Role::Holder(_) => self.handle_frame_as_holder(frame, now),
        }
    }

    /// Takes note of which standbys' kernels answer for the address, and returns whether the frame is such an answer.
    fn is_proxied(&mut self, frame: Event, now: Time) -> bool {
        match frame {
            Event::Answered(mac) | Event::Alive(mac) => return self.proxies.contains(mac, now),
            Event::Asked { by, asker: Asker { is_standby: true, .. } } => {
                let was_believed = match &mut self.role {
                    Role::Standby(standby) => standby.holder.take_if(|holder| *holder == by).is_some(),
                    Role::Holder(holder) => holder.dismiss_rival(by, now),
                };
                self.proxies.handle_standbys_question(by, was_believed, now);
            }
            Event::Announced(by) | Event::Asked { by, asker: Asker { is_eligible: true, .. } } => {
                self.proxies.remove(by)
            }
            _ => {}
        }
        false
    }

    fn handle_frame_as_standby(&mut self, frame: Event, now: Time) {
        let Self { role: Role::Standby(standby), context, .. } = self else { return };
        standby.handle_any_frame();
        let is_there = match frame {
            Event::Answered(mac) => standby.handle_answer(mac, context),
            Event::Alive(mac) => standby.handle_alive(mac, context),
            Event::Announced(mac) => {
                *standby = Standby::new(Some(mac), context);
                true
            }
            Event::Resigned(mac) => {
                self.round_at = standby.handle_resignation(mac, context).map_or(self.round_at, |pause| now + pause);
                false
            }
            Event::Asked { by, .. } => {
                standby.handle_question(by, context);
                false
            }
            Event::Witness(mac) => {
                standby.handle_witness(mac);
                false
            }
            _ => false,
        };
        if is_there {
            self.round_at = now + PROBE_INTERVAL - RETRY_INTERVAL.mul_f64(context.rng.f64());
        }
    }

    fn handle_frame_as_holder(&mut self, frame: Event, now: Time) {
        let Self { role: Role::Holder(holder), context, .. } = self else { return };
        if holder.handle_any_frame(now) {
            self.round_at = now;
        }
        let (rival, has_announced) = match frame {
            Event::Answered(mac) | Event::Alive(mac) if holder.has_just_succeeded(mac, now) => return,
            Event::Answered(mac) | Event::Alive(mac) if context.kernels_answer && !holder.is_challenged_by(mac) => {
                return;
            }
            Event::Answered(mac) if context.answers_tcp_pings(mac) => {
                return context.actions.push(Action::TcpPing(mac));
            }
            Event::Answered(mac) | Event::Alive(mac) => (mac, false),
            Event::Announced(mac) => {
                // It may have stopped answering TCP pings, and its answers must count all the same.
                context.pingable.retain(|&known| known != mac);
                context.actions.push(Action::TcpPing(mac));
                (mac, true)
            }
            Event::Resigned(mac) => return holder.handle_resignation(mac, now),
            _ => return,
        };
        self.round_at = self.round_at.min(now + RETRY_INTERVAL);
        if holder.handle_rival(rival, has_announced, context, now) {
            debug!(rival = format_mac(rival), "giving way to another holder");
            self.stand_by(Some(rival), now);
        }
    }

    fn may_claim(&self, now: Time) -> bool {
        now >= self.abstains_until
            && match self.context.eligibility {
                Eligibility::Eligible => true,
                Eligibility::LastResort => !self.has_eligible_peer(now),
                Eligibility::KeepOnly | Eligibility::Ineligible => false,
            }
    }

    fn must_resign(&self, now: Time) -> bool {
        let has_waited = now >= self.eligibility_since + KEEP_LIMIT;
        match self.context.eligibility {
            Eligibility::Eligible => false,
            Eligibility::LastResort => {
                has_waited
                    && self.has_eligible_peer(now)
                    && self.eligible_peer.is_some_and(|(first, _)| now >= first + KEEP_LIMIT)
            }
            Eligibility::KeepOnly => has_waited,
            Eligibility::Ineligible => true,
        }
    }

    /// Returns everything that is due. Call it after each event, and at [`Election::deadline`].
    pub fn poll(&mut self, now: Time) -> Vec<Action> {
        self.check_for_stall(now);
        if self.holds() && self.must_resign(now) {
            self.stand_by(None, now);
        }
        if self.round_at <= now {
            self.round_at = now + self.next_round(now);
        }
        if let Role::Holder(holder) = &mut self.role {
            holder.announce_if_due(&mut self.context, now);
        }
        std::mem::take(&mut self.context.actions)
    }

    /// Returns the time until the one after it.
    fn next_round(&mut self, now: Time) -> Duration {
        let may_claim = self.may_claim(now);
        match &mut self.role {
            Role::Holder(holder) => holder.next_round(&mut self.context, now),
            Role::Standby(standby) => match standby.next_round(may_claim, &mut self.context) {
                Round::Next(pause) => pause,
                Round::Claim => {
                    debug!("claiming the floating VIP");
                    self.role = Role::Holder(Holder::new(standby.resigned, now));
                    PROBE_INTERVAL
                }
            },
        }
    }

    pub fn deadline(&self) -> Time {
        let announcement = if let Role::Holder(holder) = &self.role { holder.next_announcement() } else { None };
        announcement.map_or(self.round_at, |at| at.min(self.round_at))
    }
}
