//! Tables for people.

use std::{collections::BTreeMap, fmt::Display, io::IsTerminal};

use comfy_table::{Table, presets::NOTHING};

use crate::{
    control::schema::{Backend, BackendDrain, Change, Clients, Endpoint, KernelReport, Status, Vip},
    text::{printable, rough_duration},
};

pub fn table(
    header: impl IntoIterator<Item: AsRef<str>>,
    rows: impl IntoIterator<Item: IntoIterator<Item = String>>,
) -> String {
    let mut table = Table::new();
    table.load_preset(NOTHING).set_header(header.into_iter().map(|title| title.as_ref().to_owned()));
    for row in rows {
        table.add_row(row.into_iter().map(|cell| printable(&cell).into_owned()));
    }
    for column in table.column_iter_mut() {
        column.set_padding((0, 2));
    }
    table.trim_fmt() + "\n"
}

pub fn or_dash(value: Option<impl Display>) -> String {
    value.map_or("-".into(), |value| value.to_string())
}

pub fn yes_or_no(value: bool) -> String {
    if value { "yes" } else { "no" }.into()
}

/// How long ago a state began.
fn since(time: Option<&String>) -> String {
    let ago = time.and_then(|time| humantime::parse_rfc3339(time).ok()).map(|time| time.elapsed().unwrap_or_default());
    or_dash(ago.map(|ago| format!("{} ago", rough_duration(ago.as_secs()))))
}

pub fn warnings(warnings: &[String]) -> String {
    warnings.iter().map(|warning| format!("\nwarning: {}\n", printable(warning))).collect()
}

/// Colours the words that name a state, on a terminal only. They are the first such word of a line.
pub fn coloured(text: &str) -> String {
    if !std::io::stdout().is_terminal() || std::env::var_os("NO_COLOR").is_some_and(|value| !value.is_empty()) {
        return text.into();
    }
    let colour = |word: &str| match word {
        "ready" | "serving" | "intercepted" | "yielded" | "held" | "protected" | "ok" => Some(32),
        "suspect" | "draining" | "unknown" | "unproven" | "shadowed" | "untouched" | "unattended" | "warn"
        | "warning:" => Some(33),
        "dead" | "refusing" | "unready" | "unserved" | "unprotected" | "reset" | "FAIL" | "not" => Some(31),
        _ => None,
    };
    let line = |line: &str| {
        // That line's "not" is no state.
        if ["Cgroup ", "Clients", "Nodes: "].iter().any(|start| line.starts_with(start)) {
            return line.to_owned();
        }
        let mut words: Vec<String> = line.split(' ').map(Into::into).collect();
        if let Some((code, word)) = words.iter_mut().find_map(|word| Some((colour(word.trim_end())?, word))) {
            *word = format!("\x1b[{code}m{word}\x1b[0m");
        }
        words.join(" ")
    };
    text.split_inclusive('\n').map(line).collect()
}

pub fn status(status: &Status) -> String {
    let mut lines = Vec::new();
    match &status.agent {
        None if status.unresponsive => lines.push(("Agent", "not answering".into())),
        None => lines.push(("Agent", "not running".into())),
        Some(agent) => {
            let uptime = humantime::format_duration(std::time::Duration::from_secs(agent.uptime_seconds));
            let ready = if status.ready { "ready" } else { "not ready" };
            lines.push(("Agent", format!("{ready} (version {}, up {uptime})", agent.version)));
            let discovery = match (agent.discovery, agent.sync_age_seconds) {
                (Some(method), _) => method.to_string(),
                (None, Some(age)) => format!("no answer from the API for {age} s"),
                (None, None) => "off".into(),
            };
            lines.push(("Discovery", discovery));
            lines.extend(status.clients.iter().map(|clients| ("Kubelet", clients.of_kubelet())));
            lines.extend(status.pods.iter().map(|pods| ("Pods", pods.to_string())));
            lines.extend(status.clients.iter().map(|it| {
                (
                    "Clients",
                    format!("{} connections have failover, and {} have none", it.protected, it.unprotected.len()),
                )
            }));
            if let Some(cgroup) = &agent.covered_cgroup {
                lines.push(("Cgroup", cgroup.to_string()));
            }
            if let Some(summary) = &agent.calico {
                lines.push(("Calico", summary.clone()));
            }
        }
    }
    if let Some(floating) = &status.floating {
        for (address, state, detail) in floating.lines() {
            lines.push(("Floating", format!("{address} {state}: {detail}")));
        }
        for session in &floating.sessions {
            lines.push(("BGP peer", format!("{} {}: {}", session.name(), session.state(), session.detail())));
        }
    }
    let mut text: String = lines.iter().map(|(label, value)| format!("{label:11}{}\n", printable(value))).collect();
    let row = |v: &Vip| {
        [
            v.address.to_string(),
            v.dataplane.to_string(),
            v.state.to_string(),
            since(v.since.as_ref()),
            or_dash(v.reason.as_ref()),
        ]
    };
    text += "\n";
    if !status.vips.is_empty() {
        text += &(table(["VIP", "DATAPLANE", "STATE", "SINCE", "REASON"], status.vips.iter().map(row)) + "\n");
    }
    if !status.endpoints.is_empty() {
        let row = |e: &Endpoint| {
            [
                e.endpoint.clone(),
                or_dash(e.address),
                e.state.to_string(),
                since(e.since.as_ref()),
                or_dash(e.older_connections),
                or_dash(e.reason.as_ref()),
            ]
        };
        text += &(table(
            ["ENDPOINT", "ADDRESS", "STATE", "SINCE", "NOT YET MOVED", "REASON"],
            status.endpoints.iter().map(row),
        ) + "\n");
    }
    text + &backends(&status.backends)
        + &status.clients.as_ref().map(unprotected).unwrap_or_default()
        + &warnings(&status.warnings)
}

fn unprotected(clients: &Clients) -> String {
    let mut counts = BTreeMap::<_, usize>::new();
    for each in &clients.unprotected {
        *counts.entry((&each.client, each.dials, &each.reason)).or_default() += 1;
    }
    let rows = counts.iter().map(|(&(client, dials, reason), count)| {
        [client.clone(), dials.to_string(), count.to_string(), reason.clone()]
    });
    if counts.is_empty() {
        String::new()
    } else {
        format!("\n{}", table(["NO FAILOVER", "DIALS", "CONNECTIONS", "REASON"], rows))
    }
}

pub fn backends(backends: &[Backend]) -> String {
    let row = |b: &Backend| {
        let sources = or_dash(Some(b.sources.join(",")).filter(|sources| !sources.is_empty()));
        [
            b.address.to_string(),
            b.state.to_string(),
            since(b.since.as_ref()),
            b.connections.to_string(),
            b.weight.to_string(),
            sources,
            or_dash(b.reason.as_ref()),
        ]
    };
    let states =
        table(["BACKEND", "STATE", "SINCE", "CONNECTIONS", "WEIGHT", "SOURCES", "REASON"], backends.iter().map(row));
    let row = |backend: &Backend, drain: &BackendDrain| {
        let until = drain.until.clone().unwrap_or("undrain".into());
        [
            backend.address.to_string(),
            drain.scope.to_string(),
            since(drain.since.as_ref()),
            until,
            yes_or_no(drain.disconnect),
            or_dash(drain.reason.as_ref()),
        ]
    };
    let drains: Vec<_> = backends.iter().flat_map(|b| b.drains.iter().map(move |drain| row(b, drain))).collect();
    if drains.is_empty() {
        states
    } else {
        states + "\n" + &table(["DRAINED", "FOR", "SINCE", "UNTIL", "DISCONNECT", "REASON"], drains)
    }
}

pub fn kernel(kernel: &KernelReport) -> String {
    if kernel.maps.is_empty() {
        return "No eBPF dataplane is in use.\n".into();
    }
    let maps = kernel.maps.iter().map(|m| {
        let (version, id, capacity) = (m.version.to_string(), m.id.to_string(), m.capacity.to_string());
        [m.dataplane.to_string(), m.name.clone(), version, id, or_dash(m.entries), capacity, or_dash(m.bytes)]
    });
    let links = kernel.links.iter().map(|l| [l.dataplane.to_string(), l.name.clone(), yes_or_no(l.attached)]);
    let counters = kernel.counters.iter().map(|c| [c.dataplane.to_string(), c.name.clone(), c.count.to_string()]);
    [
        table(["DATAPLANE", "MAP", "VERSION", "ID", "ENTRIES", "CAPACITY", "BYTES"], maps),
        table(["DATAPLANE", "LINK", "ATTACHED"], links),
        table(["DATAPLANE", "COUNTER", "COUNT"], counters),
    ]
    .join("\n")
}

pub fn change(change: &Change) -> String {
    let Change { time, kind, address, state, reason, clients, .. } = change;
    let mut line =
        format!("{time}  {kind:8}  {:21}  {state:9}  {}", or_dash(*address), reason.as_deref().unwrap_or_default());
    if !clients.is_empty() {
        line += &format!(": {}", clients.join(", "));
    }
    format!("{}\n", printable(line.trim_end()))
}

pub fn events(events: &[Change]) -> String {
    if events.is_empty() {
        return "No agent has recorded anything here.\n".into();
    }
    let mut text = String::new();
    for event in events {
        text += &change(event);
        text.extend(event.evidence.iter().map(|line| format!("{:26}{}\n", "", printable(line))));
    }
    text
}
