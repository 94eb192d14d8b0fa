//! The id by which bridges tell a lone node from all other brokers. A cluster uses its own id.

use std::fs;

use keelmq_session::link::hash;

use crate::config::Config;

const ID_FILE: &str = "broker.id";

/// Machines that were cloned from one image share the file, so the id depends on the node's name
/// and its bridges' client ids too.
pub fn lone_broker_id(config: &Config, node_name: &str) -> String {
    let file = config.node.data_dir.join(ID_FILE);
    let stored = fs::read_to_string(&file).ok().filter(|text| !text.is_empty());
    let random = stored.unwrap_or_else(|| {
        let random = format!("{:016x}\n", getrandom::u64().unwrap_or_default());
        // If this fails, the id changes at a restart. A message in a loop then passes once more.
        _ = fs::write(&file, &random);
        random
    });
    let client_ids = config.bridges.iter().filter_map(|bridge| bridge.client_id.as_deref());
    hash(&Vec::from_iter(client_ids.chain([node_name, &random])))
}
