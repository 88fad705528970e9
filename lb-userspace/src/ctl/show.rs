//! Tables for people.

use std::{fmt::Display, io::IsTerminal};

use comfy_table::{Table, presets::NOTHING};

use crate::control::schema::{Backend, Change, Endpoint, Flow, KernelReport, Status, Vip};

pub fn table<const N: usize>(header: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> String {
    let mut table = Table::new();
    table.load_preset(NOTHING).set_header(header).add_rows(rows);
    for column in table.column_iter_mut() {
        column.set_padding((0, 2));
    }
    table.trim_fmt() + "\n"
}

fn or_dash(value: Option<impl Display>) -> String {
    value.map_or("-".into(), |value| value.to_string())
}

/// Colours the words that name a state, on a terminal only. They are the first such word of a line.
pub fn coloured(text: &str) -> String {
    if !std::io::stdout().is_terminal() || std::env::var_os("NO_COLOR").is_some_and(|value| !value.is_empty()) {
        return text.into();
    }
    let colour = |word: &str| match word {
        "ready" | "serving" | "intercepted" | "yielded" | "held" | "ok" => Some(32),
        "suspect" | "draining" | "unproven" | "shadowed" | "untouched" | "unattended" | "warn" | "warning:" => Some(33),
        "dead" | "refusing" | "unready" | "unserved" | "reset" | "FAIL" | "not" => Some(31),
        _ => None,
    };
    let line = |line: &str| {
        // That line's "not" is no state.
        if line.starts_with("Cgroup ") {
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
    let mut text: String = lines.iter().map(|(label, value)| format!("{label:11}{value}\n")).collect();
    let row =
        |v: &Vip| [v.address.to_string(), v.dataplane.to_string(), v.state.to_string(), or_dash(v.reason.as_ref())];
    let vips = table(["VIP", "DATAPLANE", "STATE", "REASON"], status.vips.iter().map(row));
    text += &format!("\n{vips}\n");
    if !status.endpoints.is_empty() {
        let row = |e: &Endpoint| {
            [
                e.endpoint.clone(),
                or_dash(e.address),
                e.state.to_string(),
                or_dash(e.older_connections),
                or_dash(e.reason.as_ref()),
            ]
        };
        text += &(table(["ENDPOINT", "ADDRESS", "STATE", "NOT YET MOVED", "REASON"], status.endpoints.iter().map(row))
            + "\n");
    }
    text += &backends(&status.backends);
    for warning in &status.warnings {
        text += &format!("\nwarning: {warning}\n");
    }
    text
}

pub fn backends(backends: &[Backend]) -> String {
    let row = |b: &Backend| {
        let sources = or_dash(Some(b.sources.join(",")).filter(|sources| !sources.is_empty()));
        [
            b.address.to_string(),
            b.state.to_string(),
            b.connections.to_string(),
            b.weight.to_string(),
            sources,
            or_dash(b.reason.as_ref()),
        ]
    };
    table(["BACKEND", "STATE", "CONNECTIONS", "WEIGHT", "SOURCES", "REASON"], backends.iter().map(row))
}

pub fn flows(flows: &[Flow]) -> String {
    let row = |f: &Flow| {
        let vip = f.vip.map_or("(direct)".into(), |vip| vip.to_string());
        [
            f.client.to_string(),
            vip,
            f.backend.to_string(),
            f.source.to_string(),
            f.dataplane.to_string(),
            f.state.clone(),
        ]
    };
    table(["CLIENT", "VIP", "BACKEND", "SEEN AS", "DATAPLANE", "STATE"], flows.iter().map(row))
}

pub fn kernel(kernel: &KernelReport) -> String {
    if kernel.maps.is_empty() {
        return "No eBPF dataplane is in use.\n".into();
    }
    let maps = kernel.maps.iter().map(|m| {
        let (version, id, capacity) = (m.version.to_string(), m.id.to_string(), m.capacity.to_string());
        [m.dataplane.to_string(), m.name.clone(), version, id, or_dash(m.entries), capacity, or_dash(m.bytes)]
    });
    let links = kernel
        .links
        .iter()
        .map(|l| [l.dataplane.to_string(), l.name.clone(), if l.attached { "yes" } else { "no" }.into()]);
    let counters = kernel.counters.iter().map(|c| [c.dataplane.to_string(), c.name.clone(), c.count.to_string()]);
    [
        table(["DATAPLANE", "MAP", "VERSION", "ID", "ENTRIES", "CAPACITY", "BYTES"], maps),
        table(["DATAPLANE", "LINK", "ATTACHED"], links),
        table(["DATAPLANE", "COUNTER", "COUNT"], counters),
    ]
    .join("\n")
}

pub fn change(change: &Change) -> String {
    let Change { time, kind, address, state, reason } = change;
    format!("{time}  {kind:8}  {address:21}  {state:9}  {}", reason.as_deref().unwrap_or_default())
        .trim_end()
        .to_owned()
        + "\n"
}
