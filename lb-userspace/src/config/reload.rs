//! Which settings a running agent can take.

use anyhow::Result;

use super::Config;

impl Config {
    /// These settings, with those of `new` that can change without a restart.
    pub fn reloaded(&self, new: &Self) -> Result<Self> {
        let Self { given_vips, seeds, dead_after, prefer, log_level, .. } = new.clone();
        let config = Self { given_vips, seeds, dead_after, prefer, log_level, ..self.clone() };
        config.check().map(|()| config)
    }

    /// The names of the settings in which the two differ.
    pub fn differences(&self, other: &Self) -> Vec<&'static str> {
        let pairs = self.as_flags().into_iter().zip(other.as_flags());
        pairs.filter(|(ours, theirs)| ours != theirs).map(|((name, _), _)| name).collect()
    }
}
