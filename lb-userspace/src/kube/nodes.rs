//! What is read of Nodes. The typed Node would add much to the program's size.

use std::net::IpAddr;

use anyhow::Result;
use k8s_openapi::api::core::v1::Node;
use kube::{
    Api, Client,
    api::{ApiResource, DynamicObject, ListParams},
};

use super::access::with_timeout;

pub fn api(client: Client) -> Api<DynamicObject> {
    Api::all_with(client, &ApiResource::erase::<Node>(&()))
}

/// The internal ones come first.
pub fn addresses(node: &DynamicObject) -> Vec<IpAddr> {
    let mut all = Vec::from_iter(node.data["status"]["addresses"].as_array().into_iter().flatten());
    all.sort_by_key(|entry| entry["type"] != "InternalIP");
    all.into_iter().filter_map(|entry| entry["address"].as_str()?.parse().ok()).collect()
}

/// There are none if no Node has the name.
pub async fn addresses_of(client: &Client, name: &str) -> Result<Vec<IpAddr>> {
    let named = ListParams::default().fields(&format!("metadata.name={name}"));
    Ok(with_timeout(api(client.clone()).list(&named)).await?.iter().flat_map(addresses).collect())
}

pub async fn count(client: &Client) -> Result<usize> {
    let first = with_timeout(api(client.clone()).list(&ListParams::default().limit(1))).await?;
    Ok(first.items.len() + usize::try_from(first.metadata.remaining_item_count.unwrap_or(0))?)
}
