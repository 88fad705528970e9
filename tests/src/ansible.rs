//! Ansible, on the lab's switch, with an inventory of the lab's machines.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result};
use serde_json::{Value, json};

use crate::{Console, Lab, Machine, SystemdMachine, eventually, output};

pub struct Ansible<'a> {
    lab: &'a Lab,
    pub inventory: PathBuf,
    /// Its commands run here, where they find kubespray's `ansible.cfg` and playbooks.
    pub work_dir: PathBuf,
    /// This is empty for the programs on the `PATH`.
    pub bin_dir: PathBuf,
}

impl<'a> Ansible<'a> {
    pub fn new(lab: &'a Lab) -> Result<Self> {
        let inventory = lab.dir.join("inventory");
        fs::create_dir(&inventory)?;
        output(Command::new("ssh-keygen").args(["-q", "-t", "ed25519", "-N", "", "-f"]).arg(lab.dir.join("ssh-key")))?;
        Ok(Self { lab, inventory, work_dir: lab.dir.clone(), bin_dir: PathBuf::new() })
    }

    /// A playbook of ours, by its path below `deploy/ansible`.
    pub fn ours(playbook: &str) -> String {
        format!("{}/../deploy/ansible/{playbook}", env!("CARGO_MANIFEST_DIR"))
    }

    /// Starts sshd on a machine, and gives the variables by which Ansible reaches it.
    pub fn admit(&self, machine: &SystemdMachine) -> Result<Value> {
        let key = self.lab.dir.join("ssh-key");
        let public = fs::read_to_string(key.with_extension("pub"))?;
        machine.sh(&format!(
            "mkdir -p ~/.ssh /run/sshd; echo '{public}' > ~/.ssh/authorized_keys
            systemd-run --quiet --unit lab-sshd /usr/sbin/sshd -D -o UsePAM=no"
        ))?;
        eventually("sshd", || machine.sh("ss -Hltn sport 22 | grep ."))?;
        Ok(json!({"ansible_host": format!("192.0.2.{}", machine.number), "ansible_user": "root",
            "ansible_ssh_private_key_file": key, "ansible_python_interpreter": "/usr/bin/python3",
            "ansible_ssh_common_args": "-F /dev/null -o UserKnownHostsFile=/dev/null -o IdentityAgent=none"}))
    }

    /// The same for a machine that has no sshd, and whose agent must keep to the lab's cgroup.
    pub fn enter(&self, machine: &Machine) -> Value {
        json!({"ansible_ssh_executable": machine.script("ssh"), "ansible_ssh_transfer_method": "piped",
            "ansible_python_interpreter": "/usr/bin/python3", "ansible_remote_tmp": "/run/ansible", "ansible_become": false,
            "apiserver_lb_extra_args": [format!("--cgroup={}", self.lab.cgroup.display()), "--pin-dir=/sys/fs/bpf/apiserver-lb"]})
    }

    /// Writes a file of the inventory. JSON is YAML too.
    pub fn write(&self, path: &str, contents: &Value) -> Result<()> {
        let path = self.inventory.join(path);
        fs::create_dir_all(path.parent().context("the path has no directory")?)?;
        Ok(fs::write(path, contents.to_string())?)
    }

    pub fn fact_cache(&self) -> PathBuf {
        self.lab.dir.join("facts")
    }

    pub fn command(&self, program: impl AsRef<Path>) -> Command {
        let mut command = self.lab.switch.command(self.bin_dir.join(program));
        command
            .current_dir(&self.work_dir)
            .env("PWD", &self.work_dir)
            .env("ANSIBLE_HOME", self.lab.dir.join("ansible"))
            .env("ANSIBLE_CACHE_PLUGIN", "jsonfile")
            .env("ANSIBLE_CACHE_PLUGIN_CONNECTION", self.fact_cache())
            .env("ANSIBLE_SSH_CONTROL_PATH_DIR", self.lab.dir.join("ssh"))
            .env("ANSIBLE_HOST_KEY_CHECKING", "0")
            .env("ANSIBLE_PIPELINING", "1")
            // With this set, Python reads each module from its pipe one byte at a time.
            .env_remove("PYTHONUNBUFFERED")
            .env("LC_ALL", "C.UTF-8");
        command
    }

    pub fn playbook(&self, playbook: &str, arguments: &[&str]) -> Command {
        let mut command = self.command("ansible-playbook");
        command.arg("-i").arg(self.inventory.join("hosts.json")).arg(playbook).args(arguments);
        command
    }

    /// Runs a playbook of ours, and gives what it printed.
    pub fn play(&self, playbook: &str, arguments: &[&str]) -> Result<String> {
        output(&mut self.playbook(&Self::ours(playbook), arguments))
    }

    /// How many tasks changed something, on all hosts together, by what a playbook printed.
    pub fn changes(printed: &str) -> Result<u32> {
        let (_, recap) = printed.split_once("PLAY RECAP").context("the playbook printed no recap")?;
        recap.split_whitespace().filter_map(|word| word.strip_prefix("changed=")).map(|n| Ok(n.parse::<u32>()?)).sum()
    }
}

/// The keys of both objects. Of one that both have, the second's value counts.
pub fn merged(mut first: Value, second: &Value) -> Value {
    second.as_object().into_iter().flatten().for_each(|(name, value)| first[name] = value.clone());
    first
}
