//! Calico's services-endpoint ConfigMap.

pub mod config_map;
pub mod keeper;
