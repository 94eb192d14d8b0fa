//! Reads the shards from the nodes' disks.

use keelmq_storage::disk::Durability;
use keelmq_storage::ids::ShardId;
use keelmq_storage::message::Message;
use keelmq_storage::query::{Answer, Query};
use keelmq_storage::replica::Replica;
use keelmq_storage::time::Timestamp;

use crate::broker::Broker;
use crate::client::client_id;
use crate::world::World;

/// What one copy of a shard holds.
#[derive(Debug, PartialEq)]
struct Contents {
    applied: u64,
    route_version: u64,
    sessions: Vec<String>,
    retained: Vec<Message>,
}

impl World {
    /// The retained messages, if all copies of each shard agree and no other node has one.
    pub fn compare_copies(&self) -> Result<Vec<Message>, String> {
        let status = self.status(self.in_service().next().unwrap());
        let mut retained = Vec::new();
        for (shard, placed) in ShardId::all(self.layout.shards).zip(status.shards) {
            let mut copies = Vec::new();
            for node in self.in_service() {
                let contents = self.read_copy(node, shard);
                if placed.copies.iter().any(|copy| copy.node == node.to_string()) {
                    copies.push(contents);
                } else if contents.applied > 0 {
                    return Err(format!("node {node} still has a copy of {shard:?}"));
                }
            }
            if copies.iter().any(|copy| *copy != copies[0]) {
                return Err(format!("the copies of {shard:?} differ: {copies:#?}"));
            }
            retained.append(&mut copies[0].retained);
        }
        Ok(retained)
    }

    fn read_copy(&self, node: usize, shard: ShardId) -> Contents {
        let mut replica =
            Replica::load(shard, self.nodes[node].disk.clone(), Durability::Os).unwrap();
        replica.replay(u64::MAX).unwrap();
        let (applied, route_version) = (replica.applied(), replica.route_version());
        let mut ask = |query| replica.answer(query, Timestamp(0), &mut Broker::default()).unwrap();
        let reports = (0..self.clients.len()).map(|client| ask(Query::Session(client_id(client))));
        let sessions = reports.map(|report| format!("{report:?}")).collect();
        let (mut retained, mut next) = (Vec::new(), Some(Box::default()));
        while let Some(from) = next.take() {
            if let Answer::Retained(page, rest) =
                ask(Query::Retained("#".into(), from, Default::default()))
            {
                retained.extend(page.messages);
                next = rest;
            }
        }
        Contents { applied, route_version, sessions, retained }
    }
}
