//! Reads a node's state from its agent's metrics, which every release serves under the same names.

use lb_common::MAX_BACKENDS;
use lb_core::{
    fleet::{BackendView, NodeView},
    model::{BackendState, Dataplane},
};
use serde::de::DeserializeOwned;

struct Sample<'a> {
    name: &'a str,
    labels: &'a str,
    value: u64,
}

impl<'a> Sample<'a> {
    fn parse(line: &'a str) -> Option<Self> {
        let (series, value) = line.strip_prefix("apiserver_lb_")?.rsplit_once(' ')?;
        let (name, labels) = series.split_once('{').unwrap_or((series, ""));
        Some(Self { name, labels: labels.trim_end_matches('}'), value: value.parse::<u32>().ok()?.into() })
    }

    /// None of the labels that are read here can hold a comma or a quote.
    fn label(&self, name: &str) -> Option<&'a str> {
        self.labels.split(',').find_map(|pair| pair.strip_prefix(name)?.strip_prefix("=\"")?.strip_suffix('"'))
    }

    fn typed<T: DeserializeOwned>(&self, name: &str) -> Option<T> {
        serde_json::from_value(self.label(name)?.into()).ok()
    }
}

fn backend<'a>(view: &'a mut NodeView, sample: &Sample) -> Option<&'a mut BackendView> {
    let address = sample.typed("backend")?;
    // Beside its plan, an agent shows the former backends that still have connections.
    let has_room = view.backends.len() < 2 * MAX_BACKENDS || view.backends.contains_key(&address);
    let unknown = BackendView { state: BackendState::Suspect, connections: 0, drained: false };
    has_room.then(|| view.backends.entry(address).or_insert(unknown))
}

fn add(view: &mut NodeView, sample: &Sample) -> Option<()> {
    match sample.name {
        "build_info" => view.version = sample.label("version")?.chars().take(40).collect(),
        "ready" => view.ready = true,
        "counts_incomplete" => view.counts_incomplete = true,
        "settings_stale" => view.stale_settings = true,
        "vip_state" => drop(view.dataplanes.insert(sample.typed::<Dataplane>("dataplane")?)),
        "backend_state" => backend(view, sample)?.state = sample.typed("state")?,
        "backend_connections" => backend(view, sample)?.connections = sample.value,
        "backend_drained" => backend(view, sample)?.drained = true,
        _ => {}
    }
    Some(())
}

/// Returns None if the text is not an agent's.
pub fn parse(text: &str) -> Option<NodeView> {
    let mut view = NodeView::default();
    for sample in text.lines().filter_map(Sample::parse).filter(|sample| sample.value > 0) {
        // A later release may have states that this one does not know.
        let _ = add(&mut view, &sample);
    }
    (!view.version.is_empty()).then_some(view)
}

#[cfg(test)]
mod tests {
    use super::*;

    const TEXT: &str = r#"# TYPE apiserver_lb_ready gauge
apiserver_lb_backend_connections{backend="[2001:db8::11]:6443"} 3
apiserver_lb_backend_state{backend="[2001:db8::11]:6443",state="draining"} 1
apiserver_lb_backend_state{backend="[2001:db8::11]:6443",state="ready"} 0
apiserver_lb_build_info{version="0.1.0"} 1
apiserver_lb_ready 1
apiserver_lb_vip_state{dataplane="proxy",state="serving",vip="127.0.0.1:6443"} 1
"#;

    #[test]
    fn an_agents_metrics_are_read_and_another_programs_are_not() {
        let view = parse(TEXT).unwrap();
        assert_eq!((view.version.as_str(), view.ready, view.dataplanes), ("0.1.0", true, [Dataplane::Proxy].into()));
        let backend = BackendView { state: BackendState::Draining, connections: 3, drained: false };
        assert_eq!(view.backends, [("[2001:db8::11]:6443".parse().unwrap(), backend)].into());
        assert_eq!(parse("go_goroutines 12\n"), None);
    }

    #[test]
    fn damaged_text_gives_a_bounded_view_or_none() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..5000 {
            let view = parse(&String::from_utf8_lossy(&crate::mutation::mutated(TEXT.as_bytes(), &mut rng)));
            assert!(view.is_none_or(|view| view.version.chars().count() <= 40 && view.backends.len() <= 64));
        }
    }
}
