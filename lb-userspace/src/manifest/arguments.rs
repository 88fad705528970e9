//! The command line that gives a configuration.

use crate::config::{Config, ConfigFile};

/// `run`, and each setting that is not at its default. With a file, it has that and the flags that win over it.
pub fn of(config: &Config, file: Option<&ConfigFile>) -> Vec<String> {
    let defaults = Config::default();
    let (base, given) = file.map_or((&defaults, &defaults), |file| (&file.alone, &file.without));
    let mut words = vec!["run".to_owned()];
    words.extend(file.map(|file| format!("--config={}", file.path.display())));
    let [defaults, base, given] = [&defaults, base, given].map(Config::as_flags);
    for (index, setting) in config.as_flags().iter().enumerate() {
        if let (name, Some(value)) = setting
            && (*setting != base[index] || given[index] != defaults[index])
        {
            words.push(format!("--{name}={value}"));
        }
    }
    words
}
