//! What the socket and packet dataplanes share: loading, pinning and the maps.

pub mod failure;
pub mod flow_table;

pub mod instance;
pub mod links;
pub mod load;
pub mod maps;
mod migrate;
pub mod pins;
pub mod plan;
