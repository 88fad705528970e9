//! The manual's code blocks. The tests run its commands, and the lab writes its output, so that neither can drift.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, anyhow};

use crate::transcripts::Transcripts;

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

/// A page in which each block that follows a line `<!-- output: NAME -->` holds that transcript.
pub fn with_transcripts(page: &str, transcripts: &Transcripts) -> Result<String> {
    let (mut lines, mut text) = (page.lines(), String::new());
    while let Some(line) = lines.next() {
        text += &format!("{line}\n");
        if let Some(name) = line.strip_prefix("<!-- output: ").and_then(|rest| rest.strip_suffix(" -->")) {
            lines.find(|line| *line == "```").with_context(|| format!("no block follows {line}"))?;
            let transcript = transcripts.get(name).with_context(|| format!("the lab records no {name}"))?;
            text += &format!("```console\n{transcript}```\n");
        }
    }
    Ok(text)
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
