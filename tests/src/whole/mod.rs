//! Whole machines, which boot Debian with systemd and containerd, and can lose their power.

mod caller;
mod guest;
mod namespaced;

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

pub use self::{
    caller::{Caller, Calls},
    guest::{Guest, SecurityModule},
    namespaced::SystemdMachine,
};
use crate::{Lab, built, eventually, manual, oci, output};

/// Every script runs here, as if an operator had downloaded a release and the source.
const WORK_DIR: &str = "/root/work";

/// What `cargo xtask` has made for whole machines.
fn made(variable: &str) -> Result<PathBuf> {
    Ok(std::env::var_os(variable)
        .with_context(|| format!("{variable} is not set; run this through `cargo xtask`"))?
        .into())
}

/// Fills a directory with what [`WORK_DIR`] starts with.
fn stage_work_dir(dir: &Path) -> Result<()> {
    fs::create_dir_all(dir)?;
    output(Command::new("cp").arg("-r").arg(Path::new(env!("CARGO_MANIFEST_DIR")).join("../deploy")).arg(dir))?;
    for (from, ending) in [("release.tar.gz", "tar.gz"), ("image.tar", "oci.tar")] {
        let name = format!("apiserver-lb-{}-{}.{ending}", env!("CARGO_PKG_VERSION"), std::env::consts::ARCH);
        fs::copy(built(from)?, dir.join(name))?;
    }
    Ok(())
}

impl Lab {
    /// An archive of the image `localhost/NAME:TAG`, for one of the programs that kubeadm runs.
    pub fn kubeadm_image(&self, name: &str, tag: &str) -> Result<PathBuf> {
        self.image_of(name, tag, &made("LB_MACHINE_DIR")?.join(format!("layers/{name}.tar")))
    }

    /// The same with the program of the release of Kubernetes before the lab's.
    pub fn older_kubeadm_image(&self, name: &str, tag: &str) -> Result<PathBuf> {
        let (layer, program) = (self.dir.join(format!("{name}-layer.tar")), format!("./bin/{name}"));
        fs::copy(made("LB_MACHINE_DIR")?.join(format!("layers/{name}.tar")), &layer)?;
        output(Command::new("tar").args(["--delete", "--file"]).arg(&layer).arg(&program))?;
        output(
            Command::new("tar")
                .current_dir(self.older_kubernetes()?)
                .args(["--append", "--file"])
                .arg(&layer)
                .arg(&program),
        )?;
        self.image_of(name, tag, &layer)
    }

    /// This directory's `bin` has that release's programs, and its name is the version.
    pub fn older_kubernetes(&self) -> Result<PathBuf> {
        made("LB_OLDER_KUBERNETES")
    }

    fn image_of(&self, name: &str, tag: &str, layer: &Path) -> Result<PathBuf> {
        let path = self.dir.join(format!("{name}.tar"));
        let image =
            oci::image_of_layer(&format!("localhost/{name}:{tag}"), fs::read(layer)?, &format!("/bin/{name}"), &[])?;
        Ok(fs::write(&path, image).map(|()| path)?)
    }
}

/// What an operator can do on either kind of machine.
pub trait Console {
    /// Runs a script as root, and gives what it printed. It ends at the first command that fails, also in a pipe.
    fn sh(&self, script: &str) -> Result<String>;

    fn install_programs(&self) -> Result<()> {
        let [script] = manual::blocks("docs/install.md", "Getting the programs")?;
        self.sh(&script).map(drop)
    }

    /// What `lbctl` prints as JSON, whatever its exit code.
    fn lbctl(&self, arguments: &str) -> Result<Value> {
        let printed = self.sh(&format!("lbctl -o json {arguments} 2>&1 || true"))?;
        serde_json::from_str(&printed).context(printed)
    }

    /// Waits for the agent to be ready with its first VIP on a dataplane, and gives its status.
    fn wait_ready_on(&self, dataplane: &str) -> Result<Value> {
        eventually(&format!("the agent to be ready on the {dataplane} dataplane"), || {
            let status = self.lbctl("status")?;
            ensure!(status["ready"] == true && status["vips"][0]["dataplane"] == dataplane, "{status}");
            Ok(status)
        })
    }
}
