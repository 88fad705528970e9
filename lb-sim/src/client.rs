//! A machine's clients, which behave as client-go does: each has one connection, and opens another when that ends.

use std::{collections::BTreeMap, net::SocketAddr, time::Duration};

use lb_common::Exchange;
use lb_core::{
    backends::pool::{Event, Sample},
    balance::Load,
    coverage::{self, Role, Survey},
    model::{Dataplane, Time},
    node::Input,
};

use crate::{Condition, ENDPOINT, Machine, SERVICE, apiserver, machine::Happening, ms, secs};

const REQUEST: u32 = 600;
const ANSWER: u32 = 700;
const FIRST_RETRANSMISSION: Duration = ms(200);
const RECONNECT_PAUSE: Duration = ms(100);
/// client-go gives a connection up after an unanswered ping, and its informers then list everything again.
const PATIENCE: Duration = secs(45);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Workload {
    /// It only watches.
    Idle,
    /// It sends a request this often, unless it still waits for the last.
    Requests(Duration),
    /// It opens a new connection for each request.
    Connects(Duration),
    /// It receives all the time.
    Streaming,
}

pub struct Client {
    pub target: SocketAddr,
    pub is_pod: bool,
    pub workload: Workload,
    /// The longest time from wanting an answer to getting one, over any number of connections.
    pub longest_wait: Duration,
    pub waiting_since: Option<Time>,
    pub failed_connects: u32,
    pub relists: u32,
    pub(crate) connection: Option<Connection>,
}

#[derive(Clone, Copy)]
pub(crate) struct Connection {
    pub id: u64,
    /// This is None for a connection that went to the endpoint by itself.
    pub dataplane: Option<Dataplane>,
    /// This is the balancer or an apiserver.
    pub peer: SocketAddr,
    pub apiserver: usize,
    pub is_open: bool,
    pub asked_at: Option<Time>,
    sent: u32,
    received: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ResetCause {
    Failover,
    GiveBack,
    Drain,
    Rebalance,
    Adoption,
    /// Its dataplane has lost the VIP, or ended with the agent.
    PathRemoved,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Reset {
    pub at: Time,
    pub client: usize,
    pub cause: ResetCause,
}

impl Client {
    /// The apiserver that it is connected to.
    pub fn apiserver(&self) -> Option<usize> {
        self.connection.filter(|connection| connection.is_open).map(|connection| connection.apiserver)
    }

    /// The dataplane that carries its connection.
    pub fn dataplane(&self) -> Option<Dataplane> {
        self.connection?.dataplane
    }
}

impl Machine {
    /// Returns the client's number.
    pub fn add_client(&mut self, target: SocketAddr, workload: Workload, is_pod: bool) -> usize {
        let (longest_wait, number) = (Duration::ZERO, self.clients.len());
        let client = Client {
            target,
            is_pod,
            workload,
            longest_wait,
            waiting_since: None,
            failed_connects: 0,
            relists: 0,
            connection: None,
        };
        self.clients.push(client);
        self.connect(number);
        if let Workload::Requests(interval) | Workload::Connects(interval) = workload {
            let first = interval.mul_f64(self.rng.f64());
            self.schedule(first, Happening::Work(number));
        }
        number
    }

    pub fn end_clients(&mut self) {
        self.clients.clear();
        self.queue.retain(|_, next| {
            !matches!(next, Happening::Work(_) | Happening::Connect(_) | Happening::Retransmit { .. })
        });
    }

    /// How the connection's far end behaves, as its client finds it.
    pub(crate) fn far_end(&self, target: SocketAddr, connection: &Connection) -> Condition {
        match connection.dataplane {
            Some(Dataplane::Packet) if self.kernel.is_local(target) => Condition::Silent,
            Some(Dataplane::Proxy) if !self.is_running() => Condition::Hung,
            _ if connection.peer == ENDPOINT => self.control_plane.conditions[connection.apiserver],
            _ => self.links[&connection.peer].condition,
        }
    }

    pub(crate) fn connect(&mut self, number: usize) {
        let Client { target, is_pod, connection: None, .. } = self.clients[number] else { return };
        let through = self.kernel.dataplane_for(target, is_pod, self.now);
        let load = |backend| self.carried().filter(|(.., connection)| connection.peer == backend).count() as u64;
        let chosen = through.and_then(|through| self.kernel.choose(through, load, self.now, &mut self.rng.clone()));
        let dataplane = chosen.and(through).map(|(dataplane, _)| dataplane);
        let translated =
            (chosen.is_none() && (target == SERVICE || !is_pod)).then(|| self.choose_in_netfilter(target)).flatten();
        let (chosen, dataplane) = (chosen.or(translated), translated.map(|_| Dataplane::Netfilter).or(dataplane));
        let is_blocked =
            dataplane.is_some_and(|dataplane| !is_pod && self.kernel.blocked.contains(&(target, dataplane)));
        let peer = chosen.or((target == ENDPOINT).then_some(ENDPOINT)).filter(|_| !is_blocked);
        let id = self.rng.u64(..);
        let reached = match peer {
            Some(ENDPOINT) => self.rng.choice(Vec::from_iter(self.control_plane.serving())),
            _ => (0..self.control_plane.conditions.len()).find(|&index| Some(apiserver(index)) == peer),
        };
        self.check_connect(target, dataplane, peer);
        let Some((peer, apiserver)) = peer.zip(reached) else { return self.fail_connect(number) };
        let mut connection =
            Connection { id, dataplane, peer, apiserver, is_open: true, asked_at: None, sent: 0, received: 0 };
        match self.far_end(target, &connection) {
            Condition::Closed | Condition::Broken | Condition::Foreign => {
                self.report_trouble(target, &connection, Event::ConnectionFailed);
                return self.fail_connect(number);
            }
            Condition::Silent | Condition::Overloaded => connection.is_open = false,
            _ => {}
        }
        self.clients[number].connection = Some(connection);
        self.send_request(number);
    }

    fn fail_connect(&mut self, number: usize) {
        let client = &mut self.clients[number];
        client.failed_connects += 1;
        if !matches!(client.workload, Workload::Connects(_)) {
            client.waiting_since.get_or_insert(self.now);
            self.schedule(RECONNECT_PAUSE, Happening::Connect(number));
        }
    }

    fn report_trouble(&mut self, target: SocketAddr, connection: &Connection, event: Event) {
        if self.is_followed(target, connection) {
            self.kernel.troubled_at.insert(connection.peer, self.now);
            if event == Event::ConnectionFailed || !connection.is_open {
                self.kernel.failed_at.insert(connection.peer, self.now);
            }
            self.tell_later(Duration::ZERO, Input::Backend(connection.peer, event));
        }
    }

    pub(crate) fn work(&mut self, number: usize) {
        let (Workload::Requests(interval) | Workload::Connects(interval)) = self.clients[number].workload else {
            return;
        };
        self.schedule(interval, Happening::Work(number));
        self.serve(number);
        if self.clients[number].workload == Workload::Connects(interval) {
            self.clients[number].connection.take_if(|connection| connection.asked_at.is_none());
            self.connect(number);
        } else {
            self.send_request(number);
        }
    }

    /// A client that still waits for its last request sends no other.
    pub fn send_request(&mut self, number: usize) {
        let client = &mut self.clients[number];
        client.waiting_since.get_or_insert(self.now);
        let Some(connection) = client.connection.as_mut().filter(|connection| connection.asked_at.is_none()) else {
            return;
        };
        (connection.asked_at, connection.sent) = (Some(self.now), connection.sent + REQUEST);
        let id = connection.id;
        if !self.serve(number) {
            self.schedule(FIRST_RETRANSMISSION, Happening::Retransmit { client: number, id, asked_at: self.now });
        }
    }

    /// Answers the client's request if it is time, and returns whether it was.
    pub(crate) fn serve(&mut self, number: usize) -> bool {
        let Client { target, connection: Some(connection), .. } = self.clients[number] else { return false };
        let far_end = self.far_end(target, &connection);
        let is_unaccepted = connection.received == 0 && far_end == Condition::OutOfDescriptors;
        let due_at = connection.asked_at.zip(far_end.delay()).map(|(asked_at, delay)| asked_at + delay);
        if !connection.is_open || is_unaccepted || due_at.is_none_or(|at| at > self.now) {
            return false;
        }
        let client = &mut self.clients[number];
        client.connection = Some(Connection { asked_at: None, received: connection.received + ANSWER, ..connection });
        client.longest_wait = client.longest_wait.max(self.now - client.waiting_since.take().unwrap_or(self.now));
        if let Some(link) = self.links.get_mut(&connection.peer) {
            link.last_heard = self.now;
        }
        true
    }

    /// TCP's timer for a request, which doubles each time. It also stands for the client's own patience.
    pub(crate) fn retransmit(&mut self, number: usize, id: u64, asked_at: Time) {
        self.serve(number);
        let Client { target, connection: Some(connection), .. } = self.clients[number] else { return };
        if (connection.id, connection.asked_at) != (id, Some(asked_at)) {
            return;
        }
        let (waited, far_end) = (self.now - asked_at, self.far_end(target, &connection));
        if far_end == Condition::Silent || !connection.is_open {
            self.report_trouble(target, &connection, Event::ConnectionTrouble);
        }
        // Except on the socket dataplane, a later SYN may go to another backend.
        let is_rerouted = connection.dataplane != Some(Dataplane::Socket) || far_end != Condition::Silent;
        if !connection.is_open && waited >= secs(1) && is_rerouted {
            self.reconnect(number);
        } else if waited >= PATIENCE {
            self.clients[number].relists += 1;
            self.reconnect(number);
        } else {
            let pause = (waited + FIRST_RETRANSMISSION).min(PATIENCE - waited);
            self.schedule(pause, Happening::Retransmit { client: number, id, asked_at });
        }
    }

    pub(crate) fn reconnect(&mut self, number: usize) {
        self.clients[number].connection = None;
        self.schedule(ms(1), Happening::Connect(number));
    }

    /// Each connection, with its client's number and target.
    pub(crate) fn connections(&self) -> impl Iterator<Item = (usize, SocketAddr, Connection)> {
        self.clients.iter().enumerate().filter_map(|(number, client)| Some((number, client.target, client.connection?)))
    }

    /// The same for those that a dataplane carries.
    pub(crate) fn carried(&self) -> impl Iterator<Item = (usize, SocketAddr, Connection)> {
        self.connections().filter(|(_, target, connection)| self.is_followed(*target, connection))
    }

    pub(crate) fn counts(&self) -> BTreeMap<SocketAddr, u64> {
        let mut counts = BTreeMap::new();
        self.carried().for_each(|(.., connection)| *counts.entry(connection.peer).or_default() += 1);
        counts
    }

    /// What the agent would tell `lbctl rebalance`.
    pub fn load(&self) -> Option<Load> {
        let (status, counts) = (self.status()?, self.counts());
        let choices = status.backends.iter().map(|backend| (backend.entry.address, backend.choice));
        let backends = choices.map(|(address, choice)| (address, (choice, counts.get(&address).copied().unwrap_or(0))));
        Some(Load { backends: backends.collect(), seed: status.rounding_seed })
    }

    /// The first client is kubelet.
    pub(crate) fn survey(&self) -> Survey {
        let client = |(number, dialled, connection): (usize, SocketAddr, Connection)| coverage::Client {
            name: number.to_string(),
            role: if number == 0 { Role::Kubelet } else { Role::Other },
            address: SocketAddr::new(dialled.ip(), connection.id as u16),
            dialled,
            carried_to: self.is_followed(dialled, &connection).then_some(connection.peer),
            is_server: false,
        };
        let of_host = self.connections().filter(|(number, _, it)| it.is_open && !self.clients[*number].is_pod);
        Survey { clients: of_host.map(client).collect(), has_kubelet: !self.clients.is_empty() }
    }

    pub(crate) fn sample(&self, number: usize, connection: &Connection) -> Sample {
        let Client { target, workload, .. } = self.clients[number];
        let Connection { id, peer, sent, mut received, asked_at, .. } = *connection;
        let exchange = match asked_at {
            None => Exchange::BackendSentLast,
            Some(_) if received == 0 => Exchange::Greeting,
            Some(_) => Exchange::ClientSentLast,
        };
        if workload == Workload::Streaming {
            received += self.now.as_millis() as u32;
        }
        let is_lost = asked_at.is_some() && self.far_end(target, connection) == Condition::Silent;
        Sample { id, backend: peer, sent, received, unacknowledged: if is_lost { REQUEST } else { 0 }, exchange }
    }

    pub(crate) fn reset(
        &mut self,
        cause: ResetCause,
        is_chosen: impl Fn(&Self, usize, SocketAddr, &Connection) -> bool,
    ) -> u64 {
        let chosen: Vec<_> =
            self.connections().filter(|(number, target, it)| is_chosen(self, *number, *target, it)).collect();
        for &(client, target, connection) in &chosen {
            self.check_reset(cause, target, &connection);
            self.resets.push(Reset { at: self.now, client, cause });
            self.reconnect(client);
        }
        chosen.len() as u64
    }
}
