//! Archives and container images, made without a container engine. The same files give the same bytes.

use std::{fs, path::Path};

use anyhow::{Context, Result};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

/// A path in the archive, a mode and the contents.
pub type File = (String, u32, Vec<u8>);

pub fn file(name: &str, mode: u32, from: &Path) -> Result<File> {
    Ok((name.into(), mode, fs::read(from).with_context(|| format!("cannot read {}", from.display()))?))
}

fn header(kind: tar::EntryType, mode: u32, size: usize) -> tar::Header {
    let mut header = tar::Header::new_gnu();
    header.set_entry_type(kind);
    header.set_mode(mode);
    header.set_size(size as u64);
    header.set_uid(0);
    header.set_gid(0);
    header.set_mtime(1);
    header
}

fn builder(files: &[File]) -> Result<tar::Builder<Vec<u8>>> {
    let mut archive = tar::Builder::new(Vec::new());
    for (name, mode, bytes) in files {
        archive.append_data(&mut header(tar::EntryType::Regular, *mode, bytes.len()), name, &bytes[..])?;
    }
    Ok(archive)
}

pub fn tar(files: &[File]) -> Result<Vec<u8>> {
    Ok(builder(files)?.into_inner()?)
}

/// An OCI archive of one layer, which holds `program` in `/bin`, with a hard link for each of its other names.
pub fn image(name: &str, program: &Path, other_names: &[&str], arguments: &[&str]) -> Result<Vec<u8>> {
    let path = format!("bin/{}", program.file_name().unwrap_or_default().display());
    let mut layer = builder(&[file(&path, 0o755, program)?])?;
    for name in other_names {
        layer.append_link(&mut header(tar::EntryType::Link, 0o755, 0), format!("bin/{name}"), &path)?;
    }
    image_of_layer(name, layer.into_inner()?, &format!("/{path}"), arguments)
}

pub fn image_of_layer(name: &str, layer: Vec<u8>, program: &str, arguments: &[&str]) -> Result<Vec<u8>> {
    let mut files = Vec::new();
    let mut blob = |kind: &str, bytes: Vec<u8>| {
        let hash = format!("{:x}", Sha256::digest(&bytes));
        let media_type = format!("application/vnd.oci.image.{kind}");
        let descriptor = json!({"mediaType": media_type, "digest": format!("sha256:{hash}"), "size": bytes.len()});
        files.push((format!("blobs/sha256/{hash}"), 0o644, bytes));
        descriptor
    };
    let bytes = |value: Value| value.to_string().into_bytes();
    let layer = blob("layer.v1.tar", layer);
    let architecture = if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" };
    let config = json!({"architecture": architecture, "os": "linux",
        "config": {"Env": ["PATH=/bin"], "Entrypoint": [program], "Cmd": arguments},
        "rootfs": {"type": "layers", "diff_ids": [layer["digest"]]}});
    let config = blob("config.v1+json", bytes(config));
    // For `docker load` before version 25.
    let path =
        |descriptor: &Value| format!("blobs/{}", descriptor["digest"].as_str().unwrap_or_default().replace(':', "/"));
    let docker = json!([{"Config": path(&config), "RepoTags": [name], "Layers": [path(&layer)]}]);
    let manifest = json!({"schemaVersion": 2, "mediaType": "application/vnd.oci.image.manifest.v1+json", "config": config, "layers": [layer]});
    let mut manifest = blob("manifest.v1+json", bytes(manifest));
    manifest["annotations"] = json!({"io.containerd.image.name": name, "org.opencontainers.image.ref.name": name});
    files.push(("index.json".into(), 0o644, bytes(json!({"schemaVersion": 2, "manifests": [manifest]}))));
    files.push(("manifest.json".into(), 0o644, bytes(docker)));
    files.push(("oci-layout".into(), 0o644, bytes(json!({"imageLayoutVersion": "1.0.0"}))));
    tar(&files)
}
