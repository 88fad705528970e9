//! The `--config` file. Its keys are turned into flags, so both have one syntax and one set of checks.

use std::{error::Error, path::Path};

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::{Arg, ArgAction, CommandFactory, Parser};
use serde_json::Value;

use super::{DirFlags, Flags, LONGEST_LIST, Settings, bgp};
use crate::sys::read_small;

#[derive(Parser)]
#[command(no_binary_name = true, disable_help_flag = true)]
struct Keys {
    #[command(flatten)]
    settings: Settings,
}

pub fn read(path: &Path) -> Result<(Flags, DirFlags)> {
    read_small(path)
        .map_err(Into::into)
        .and_then(|bytes| parse(&bytes))
        .with_context(|| format!("--config {}", path.display()))
}

fn parse(bytes: &[u8]) -> Result<(Flags, DirFlags)> {
    // A byte order mark, as Windows tools write it, names the encoding.
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    ensure!(!is_malformed, "expected text in UTF-8");
    // Text that is pasted from a web page has no-break spaces.
    let text = text.replace('\u{a0}', " ");
    let entries = match serde_saphyr::from_str::<Value>(&text).context("not valid YAML")? {
        Value::Object(entries) => entries,
        Value::Null => serde_json::Map::new(),
        _ => bail!("expected lines of `key: value`"),
    };
    let mut command = Keys::command();
    command.build();
    let known: Vec<&Arg> = command.get_arguments().filter(|arg| arg.get_long() != Some("config")).collect();
    let letters = |key: &str| key.replace(['-', '_', ' '], "").to_ascii_lowercase();
    let (mut args, mut seen) = (Vec::new(), Vec::new());
    for (key, value) in &entries {
        let Some(arg) = known.iter().find(|arg| letters(arg.get_id().as_str()) == letters(key)) else {
            let keys: Vec<_> = known.iter().filter_map(|arg| arg.get_long()).collect();
            bail!("unknown key '{key}': expected one of {}", keys.join(", "));
        };
        ensure!(!seen.contains(arg), "key '{key}' is given twice");
        seen.push(arg);
        args.extend(as_flags(arg, value).with_context(|| format!("key '{key}'"))?);
    }
    let settings = Keys::try_parse_from(args)?.settings;
    Ok((settings.flags, settings.dirs))
}

fn as_flags(arg: &Arg, value: &Value) -> Result<Vec<String>> {
    let is_list = matches!(arg.get_action(), ArgAction::Append);
    let pair;
    let items = match value {
        // The flag takes both addresses as one value.
        Value::Array(items)
            if arg.get_id() == "floating_vip" && items.len() > 1 && items.iter().all(Value::is_string) =>
        {
            pair = Value::from(items.iter().filter_map(Value::as_str).collect::<Vec<_>>().join(","));
            std::slice::from_ref(&pair)
        }
        Value::Array(items) if is_list || items.len() == 1 => items.as_slice(),
        _ => std::slice::from_ref(value),
    };
    let delimiter = arg.get_value_delimiter().unwrap_or('\n');
    let count: usize = items.iter().map(|item| item.as_str().map_or(1, |text| text.split(delimiter).count())).sum();
    ensure!(!is_list || count <= LONGEST_LIST, "it has {count} values: expected at most {LONGEST_LIST}");
    let mut flags = Vec::new();
    for item in items {
        // A peer that is wrong may have a password in it, and so is never quoted.
        if arg.get_id() == "bgp_peer" && !item.is_null() {
            let mut peers = item.as_str().unwrap_or_default().split(';');
            peers.try_for_each(|peer| bgp::peer(peer).map(drop)).map_err(|why| anyhow!("invalid value: {why}"))?;
        }
        let text = match item {
            Value::Null => continue,
            Value::String(text) => text.trim().to_owned(),
            // YAML 1.1 reads a bare `off` as false.
            Value::Bool(false) => "off".to_owned(),
            Value::Bool(true) | Value::Number(_) => item.to_string(),
            _ => bail!("expected {}, not {item}", if is_list { "a value or a list of values" } else { "one value" }),
        };
        let flag = format!("--{}={text}", arg.get_long().unwrap_or_default());
        if let Err(error) = Keys::try_parse_from([&flag]) {
            let choices: Vec<_> = arg.get_possible_values().iter().map(|choice| choice.get_name().to_owned()).collect();
            let expected = match error.source() {
                Some(cause) => cause.to_string(),
                None if choices.is_empty() => "expected a path".to_owned(),
                None => format!("expected one of {}", choices.join(", ")),
            };
            bail!("invalid value '{text}': {expected}");
        }
        flags.push(flag);
    }
    Ok(flags)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::{Config, Discovery};

    const CLEAN: &str = "backend:\n  - 192.0.2.11:6443\ndiscovery: off\ndead-after: 300ms\ningress-hook: xdp-generic\n";

    fn load(bytes: &[u8], flags: &[&str]) -> Result<Config> {
        let file = tempfile::NamedTempFile::new()?;
        std::fs::write(file.path(), bytes)?;
        let settings = Keys::try_parse_from([&["--config", file.path().to_str().unwrap()], flags].concat())?.settings;
        Config::load(settings.flags, settings.dirs)
    }

    #[test]
    fn a_file_as_people_save_it_means_the_same_as_a_clean_one() {
        let clean = load(CLEAN.as_bytes(), &[]).unwrap();
        assert_eq!((clean.discovery, clean.dead_after.as_millis()), (Discovery::Off, 300));
        assert_eq!(clean.seeds[0].to_string(), "192.0.2.11:6443");
        let messy = "\u{feff}---\r\n# nodes\r\nBackend: ' https://192.0.2.11:6443/ '  \r\ndiscovery: OFF # no watch\r\n\r\n\
                     dead_after: 300MS\r\ningressHook:\u{a0}XDP-Generic\r\nvip:\r\n";
        assert_eq!(load(messy.as_bytes(), &[]).unwrap(), clean);
        let utf16: Vec<u8> = messy.encode_utf16().flat_map(u16::to_le_bytes).collect();
        assert_eq!(load(&utf16, &[]).unwrap(), clean);
    }

    #[test]
    fn a_pair_of_floating_addresses_may_be_a_list_and_a_flag_replaces_both() {
        let file = b"floating-vip: ['[2001:db8::250]:6443', 192.0.2.250:6443]\nannounce: bgp\nbgp-asn: 64501\n\
                     bgp-peer:\n  - 192.0.2.1,asn=64500\n  - 192.0.2.2,asn=64500,multihop\n";
        let floating = load(file, &[]).unwrap().floating;
        assert_eq!((floating.vips.len(), floating.bgp_peers.len(), floating.bgp_asn), (2, 2, Some(64_501)));
        assert_eq!(load(file, &["--floating-vip=192.0.2.9:443"]).unwrap().floating.vips.len(), 1);
    }

    #[test]
    fn flags_win_over_the_file() {
        let config = load(CLEAN.as_bytes(), &["--backend", "cp2,cp3", "--dead-after", "2s"]).unwrap();
        assert_eq!(config.seeds.iter().map(ToString::to_string).collect::<Vec<_>>(), ["cp2:6443", "cp3:6443"]);
        assert_eq!((config.dead_after.as_secs(), config.discovery), (2, Discovery::Off));
    }

    #[test]
    fn errors_name_the_file_the_key_and_what_was_expected() {
        for (text, expected) in [
            ("bakend: x", "unknown key 'bakend': expected one of vip, backend"),
            ("dead-after: 1", "key 'dead-after': invalid value '1': expected a duration"),
            ("dataplane: fast", "key 'dataplane': invalid value 'fast': expected one of auto, ebpf, proxy"),
            ("dataplane: [auto, ebpf]", "key 'dataplane': expected one value"),
            ("dead-after: 1s\ndead_after: 2s", "is given twice"),
            ("bgp-peer: 192.0.2.1:64500:sesame", "key 'bgp-peer': invalid value: expected ADDR[:PORT],asn=N"),
            ("bgp-peer: [{password: sesame}]", "key 'bgp-peer': invalid value: expected ADDR[:PORT],asn=N"),
            (&format!("backend: [{}]", "a,".repeat(60_000)), "key 'backend': it has 60000 values"),
            (&format!("prefer: {}near", "::1,".repeat(60_000)), "key 'prefer': it has 60001 values"),
            ("- a", "expected lines of `key: value`"),
            (&"#".repeat(1_000_001), "larger than the limit of 1 MB"),
        ] {
            let error = format!("{:#}", load(text.as_bytes(), &[]).unwrap_err());
            assert!(error.starts_with("--config /") && error.contains(expected), "{error}");
        }
    }

    #[test]
    fn no_mutation_of_a_file_panics() {
        let mut rng = fastrand::Rng::with_seed(1);
        let rejected =
            (0..500).filter(|_| parse(&crate::mutation::mutated(CLEAN.as_bytes(), &mut rng)).is_err()).count();
        assert!((1..500).contains(&rejected));
    }
}
