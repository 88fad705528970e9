//! Choosing a kubeconfig's cluster and user by kubectl's rules.
//!
//! Only the chosen entries are checked, since people's files collect half-made ones.

use std::{
    collections::HashSet,
    env,
    io::ErrorKind,
    path::{Path, PathBuf, absolute},
};

use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use kube::config::Kubeconfig;
use serde_json::{Value, json};

use crate::config::has_service_account;

#[derive(Args, Default)]
#[group(id = "kubeconfig_flags")]
pub struct KubeconfigFlags {
    /// The credentials [default: the files in $KUBECONFIG, else ~/.kube/config, else the pod's service account]
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// The kubeconfig's context [default: its current one]
    #[arg(long, value_name = "NAME")]
    context: Option<String>,
}

struct File {
    /// The paths in the file are relative to this.
    dir: PathBuf,
    contents: Value,
}

/// Returns None if there is no such file.
fn read(path: &Path) -> Result<Option<File>> {
    let cannot_use = || format!("cannot use {}", path.display());
    let file = match std::fs::File::open(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        opened => opened.with_context(cannot_use)?,
    };
    let contents = serde_saphyr::from_reader(file).with_context(cannot_use)?;
    refuse_repeated_names(&contents).with_context(cannot_use)?;
    Ok(Some(File { dir: absolute(path)?.parent().unwrap_or(Path::new("/")).into(), contents }))
}

/// kubectl refuses such a file too, since either entry may be the stale one.
fn refuse_repeated_names(contents: &Value) -> Result<()> {
    for kind in ["clusters", "contexts", "users"] {
        let mut seen = HashSet::new();
        for name in contents[kind].as_array().into_iter().flatten().filter_map(|entry| entry["name"].as_str()) {
            ensure!(seen.insert(name), "it has two {kind} named {name}");
        }
    }
    Ok(())
}

/// The first file that has an entry of that name wins. Its paths are made absolute.
fn find(files: &[File], kind: &str, name: &Value) -> Option<Value> {
    files.iter().find_map(|File { dir, contents }| {
        let mut entry =
            contents[format!("{kind}s")].as_array()?.iter().find(|entry| entry["name"] == *name)?[kind].clone();
        for field in ["/certificate-authority", "/client-certificate", "/client-key", "/tokenFile", "/exec/command"] {
            // A command without a slash is looked for in PATH.
            let is_path = |text: &str| if field == "/exec/command" { text.contains('/') } else { !text.is_empty() };
            if let Some(Value::String(path)) = entry.pointer_mut(field)
                && is_path(path)
            {
                *path = dir.join(&path).to_string_lossy().into();
            }
        }
        Some(entry)
    })
}

impl KubeconfigFlags {
    /// A kubeconfig with only the chosen entries, or None for the pod's service account.
    pub fn choose(&self) -> Result<Option<Kubeconfig>> {
        let listed = env::var_os("KUBECONFIG").filter(|list| !list.is_empty());
        let is_named = self.kubeconfig.is_some() || listed.is_some() || self.context.is_some();
        let paths: Vec<_> = match (&self.kubeconfig, listed) {
            (Some(path), _) => vec![path.clone()],
            (None, Some(list)) => env::split_paths(&list).filter(|path| !path.as_os_str().is_empty()).collect(),
            (None, None) => env::home_dir().map(|home| home.join(".kube/config")).into_iter().collect(),
        };
        let files = paths.iter().filter_map(|path| read(path).transpose()).collect::<Result<Vec<_>>>()?;
        if files.is_empty() {
            let paths = paths.iter().map(|path| path.display().to_string()).collect::<Vec<_>>().join(" or ");
            ensure!(!is_named && has_service_account(), "there is no kubeconfig at {paths}: give --kubeconfig FILE");
            return Ok(None);
        }
        self.choose_among(&files).map(Some)
    }

    fn choose_among(&self, files: &[File]) -> Result<Kubeconfig> {
        let current =
            files.iter().map(|file| &file.contents["current-context"]).find(|name| !name.is_null() && *name != "");
        let given = self.context.as_deref().filter(|name| !name.is_empty()).map(Value::from);
        let Some(name) = given.or(current.cloned()) else {
            bail!("the kubeconfig has no current context: give --context NAME")
        };
        let context = find(files, "context", &name).with_context(|| format!("the kubeconfig has no context {name}"))?;
        let cluster =
            find(files, "cluster", &context["cluster"]).filter(|cluster| cluster["server"].as_str() > Some(""));
        let cluster = cluster.with_context(|| format!("the context {name} names no cluster that has a server"))?;
        // kubectl sends no credentials without TLS, as to `kubectl proxy`.
        let has_tls = !cluster["server"].as_str().is_some_and(|server| server.starts_with("http://"));
        let user = find(files, "user", &context["user"]).filter(|user| has_tls && user.is_object());
        let shown = name.as_str().map_or_else(|| name.to_string(), String::from);
        serde_json::from_value(json!({
            "current-context": shown,
            "contexts": [{"name": shown, "context": {"cluster": "chosen", "user": "chosen"}}],
            "clusters": [{"name": "chosen", "cluster": cluster}],
            "users": [{"name": "chosen", "user": user.unwrap_or(json!({}))}],
        }))
        .with_context(|| format!("cannot use the context {name}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FIRST: &str = "current-context: ''
contexts: [{name: a, context: {cluster: one, user: u}}, {name: half}, {name: b, context: {cluster: two}}]
clusters: [{name: one, cluster: {server: 'https://one', certificate-authority: ca.crt}}, {name: unused, cluster: null}]
users: null";
    const SECOND: &str = "current-context: a
clusters: [{name: one, cluster: {server: 'https://other'}}, {name: two, cluster: {server: 'https://two'}}]
users: [{name: u, user: {exec: {command: bin/token}}}, {name: unused, user: {exec: 7}}]";

    fn chosen(context: Option<&str>) -> Result<Value> {
        let file = |dir: &str, text| File { dir: dir.into(), contents: serde_saphyr::from_str(text).unwrap() };
        let flags = KubeconfigFlags { kubeconfig: None, context: context.map(Into::into) };
        Ok(json!(flags.choose_among(&[file("/first", FIRST), file("/second", SECOND)])?))
    }

    #[test]
    fn the_first_file_that_has_an_entry_wins_and_paths_are_relative_to_that_file() {
        let current = chosen(None).unwrap();
        let cluster = json!({"server": "https://one", "certificate-authority": "/first/ca.crt"});
        assert_eq!(current["clusters"][0]["cluster"], cluster);
        assert_eq!(current["users"][0]["user"]["exec"]["command"], "/second/bin/token");
        assert_eq!(chosen(Some("b")).unwrap()["clusters"][0]["cluster"]["server"], "https://two");
    }

    #[test]
    fn a_context_that_is_missing_or_half_made_is_an_error_and_no_other_stands_in() {
        for (context, expected) in [("c", "no context \"c\""), ("half", "names no cluster")] {
            assert!(chosen(Some(context)).unwrap_err().to_string().contains(expected), "{context}");
        }
    }

    #[test]
    fn a_file_as_windows_saves_it_is_read() {
        let (file, text) =
            (tempfile::NamedTempFile::new().unwrap(), format!("\u{feff}{}", SECOND.replace('\n', "\r\n")));
        for bytes in [text.encode_utf16().flat_map(u16::to_le_bytes).collect(), text.into_bytes()] {
            std::fs::write(&file, bytes).unwrap();
            assert_eq!(read(file.path()).unwrap().unwrap().contents["current-context"], "a");
        }
        std::fs::write(&file, "").unwrap();
        assert!(read(file.path()).unwrap().unwrap().contents.is_null());
    }
}
