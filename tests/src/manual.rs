//! The manual's code blocks. The tests run its commands, so that they cannot drift.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, anyhow};

fn root() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..")
}

pub fn pages() -> Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for dir in [".", "docs", "docs/design"] {
        files.extend(fs::read_dir(root().join(dir))?.flatten().map(|entry| entry.path()));
    }
    files.retain(|path| path.extension().is_some_and(|ending| ending == "md"));
    Ok(files)
}

/// The blocks between a heading and the next, apart from transcripts. It is an error if there are not exactly `N`.
pub fn blocks<const N: usize>(page: &str, heading: &str) -> Result<[String; N]> {
    let text = fs::read_to_string(root().join(page))?;
    let mut lines = text.lines();
    let is_heading = |line: &str| line.starts_with('#');
    lines
        .find(|line| is_heading(line) && line.trim_start_matches('#').trim() == heading)
        .with_context(|| format!("{page} has no heading {heading:?}"))?;
    let mut blocks = Vec::new();
    while let Some(line) = lines.next().filter(|line| !is_heading(line)) {
        if line.starts_with("```") {
            let block: String =
                lines.by_ref().take_while(|line| *line != "```").flat_map(|line| [line, "\n"]).collect();
            if line != "```console" {
                blocks.push(block.replace("REPOSITORY", "localhost/apiserver-lb"));
            }
        }
    }
    blocks.try_into().map_err(|found: Vec<_>| anyhow!("{page} has {} blocks under {heading:?}, not {N}", found.len()))
}
