//! What ships: the image, the release tarball and the plain manifest.

use std::{
    env::consts::ARCH,
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Result, ensure};
use lb_lab::{oci, output};

use crate::shell::{Profile, cargo, command, root, run};

const VERSION: &str = env!("CARGO_PKG_VERSION");
const PROGRAMS: [&str; 2] = ["apiserver-lb", "lbctl"];
const IMAGE_LIMIT: usize = 20_000_000;
const MANIFEST: &str = "deploy/apiserver-lb.yaml";

/// Writes the image and the tarball beside the programs, and gives their paths.
pub fn build(bin_dir: &Path) -> Result<[PathBuf; 2]> {
    let programs = PROGRAMS.map(|name| bin_dir.join(name));
    let image = oci::image(&format!("localhost/apiserver-lb:{VERSION}"), &programs[0], &PROGRAMS[1..], &["run"])?;
    let is_shipped = bin_dir == Profile::Release.bin_dir();
    ensure!(
        !is_shipped || image.len() < IMAGE_LIMIT,
        "the image has {} bytes, and its limit is {IMAGE_LIMIT}",
        image.len()
    );
    let licences = ["LICENSE-APACHE", "LICENSE-MIT"].map(|name| oci::file(name, 0o644, &root().join(name)));
    let files = PROGRAMS.iter().zip(&programs).map(|(name, path)| oci::file(name, 0o755, path)).chain(licences);
    fs::write(bin_dir.join("image.tar"), image)?;
    fs::write(bin_dir.join("release.tar"), oci::tar(&files.collect::<Result<Vec<_>>>()?)?)?;
    run(command("gzip")
        .args(["--force", "--no-name", if is_shipped { "-6" } else { "-1" }])
        .arg(bin_dir.join("release.tar")))?;
    Ok(["image.tar", "release.tar.gz"].map(|name| bin_dir.join(name)))
}

pub fn dist(bin_dir: &Path) -> Result<()> {
    let dir = root().join("target/dist");
    fs::create_dir_all(&dir)?;
    for (built, ending) in build(bin_dir)?.iter().zip(["oci.tar", "tar.gz"]) {
        let path = dir.join(format!("apiserver-lb-{VERSION}-{ARCH}.{ending}"));
        println!("{}: {:.1} MB", path.display(), fs::copy(built, &path)? as f64 / 1e6);
    }
    Ok(())
}

pub fn sbom() -> Result<()> {
    const NAME: &str = "sbom";
    run(cargo()
        .args("cyclonedx --format json --spec-version 1.5 --no-build-deps --override-filename".split(' '))
        .arg(NAME))?;
    let (dir, file) = (root().join("target/dist"), format!("{NAME}.json"));
    fs::create_dir_all(&dir)?;
    fs::copy(root().join("lb-userspace").join(&file), dir.join(format!("apiserver-lb-{VERSION}-{ARCH}.cdx.json")))?;
    // It writes one beside each of the workspace's crates.
    run(command("find").args([".", "-maxdepth", "2", "-name", &file, "-delete"]))
}

/// Writes the plain manifest from the chart, or only checks that it is current.
pub fn manifest(check: bool) -> Result<()> {
    let flags = "template apiserver-lb deploy/chart --namespace kube-system --no-hooks --set backends={placeholder}";
    let rendered = output(command("helm").args(flags.split(' ')))?.replace("=placeholder", "=<apiservers>");
    // Helm's versions differ in their blank lines.
    let lines = rendered.lines().filter(|line| !line.is_empty() && !line.starts_with("# Source:"));
    let header = "# Made from the chart by `cargo xtask manifest`. Fill in --backend, as docs/helm.md shows.\n";
    let text = lines.fold(header.to_owned(), |text, line| text + line + "\n");
    if check {
        ensure!(fs::read_to_string(root().join(MANIFEST))? == text, "{MANIFEST} is stale: run `cargo xtask manifest`");
    }
    Ok(fs::write(root().join(MANIFEST), text)?)
}

#[test]
fn everything_that_ships_names_this_version() {
    for (file, text) in [
        ("chart/Chart.yaml", format!("version: {VERSION}\nappVersion: {VERSION}\n")),
        ("ansible/galaxy.yml", format!("version: {VERSION}\n")),
        ("cleanup.yaml", format!("apiserver-lb:{VERSION}\n")),
        ("ansible/roles/apiserver_lb/defaults/main.yml", format!("apiserver-lb:{VERSION}\n")),
    ] {
        assert!(fs::read_to_string(root().join("deploy").join(file)).unwrap().contains(&text), "{file}");
    }
}
