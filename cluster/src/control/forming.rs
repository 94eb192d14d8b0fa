//! How a node that belongs to no cluster finds one, or founds it.

use std::collections::BTreeMap;

use super::message::{Card, Past};
use crate::{Address, ClusterError, ClusterId, NodeId};

/// The seeds, each with the addresses that its name stands for at present.
pub type Seeds = Vec<(String, Vec<Address>)>;

/// A member that has answered may have died since, so the next one is asked after so many tries.
const TRIES_PER_MEMBER: usize = 10;

#[derive(Default)]
pub(super) struct Search {
    /// By the address that they came from.
    answers: BTreeMap<Address, Card>,
    /// The cluster that this node has asked to join. It asks no second one.
    pub(super) chosen: Option<ClusterId>,
    /// The member whose place it would take.
    pub(super) namesake: Option<NodeId>,
    tries: usize,
}

pub(super) enum Plan {
    /// Why nothing can be done yet.
    Wait(String),
    Join(Address),
    Found,
}

impl Search {
    pub(super) fn hear(&mut self, via: Address, card: Card) {
        self.answers.insert(via, card);
    }

    pub(super) fn plan(
        &mut self,
        me: &Card,
        seeds: &Seeds,
        expect: u8,
    ) -> Result<Plan, ClusterError> {
        self.answers.retain(|via, _| seeds.iter().any(|(_, addresses)| addresses.contains(via)));
        let others = self.answers.values().filter(|card| card.id != me.id);
        let others: BTreeMap<_, &Card> = others.map(|card| (card.id, card)).collect();
        for other in others.values() {
            match (me.past, other.past) {
                (Past::Alone, Past::Alone | Past::Member(_)) => {
                    return Err(ClusterError::TwoStores { other: other.name.clone() });
                }
                (_, Past::Member(id)) if *self.chosen.get_or_insert(id) == id => {
                    let members = others.values().filter(|it| it.past == other.past);
                    let member = members.cycle().nth(self.tries / TRIES_PER_MEMBER % others.len());
                    self.tries += 1;
                    return Ok(Plan::Join(member.unwrap_or(other).address.clone()));
                }
                _ => {}
            }
        }
        if let Some(twin) = others.values().find(|other| other.name == me.name && other.id < me.id)
        {
            return Err(ClusterError::Refused(name_taken(&me.name, &twin.address)));
        }

        let is_silent =
            |addresses: &[Address]| !addresses.iter().any(|it| self.answers.contains_key(it));
        let silent: Vec<&str> =
            seeds.iter().filter(|it| is_silent(&it.1)).map(|it| &*it.0).collect();
        if !silent.is_empty() {
            return Ok(Plan::Wait(format!("waiting for an answer from {}", silent.join(", "))));
        }
        let count = others.len() + 1;
        if count != usize::from(expect) || self.chosen.is_some() {
            let why =
                format!("the seeds and this node are {count}, and cluster.expect is {expect}");
            return Ok(Plan::Wait(format!("waiting for a cluster to join: {why}")));
        }
        let founder =
            others.into_values().chain([me]).min_by_key(|it| (it.past != Past::Alone, it.id));
        Ok(match founder.filter(|founder| founder.id != me.id) {
            Some(founder) => {
                Plan::Wait(format!("waiting for {:?} to found the cluster", founder.name))
            }
            None => Plan::Found,
        })
    }
}

pub(super) fn name_taken(name: &str, address: &Address) -> String {
    format!("the node at {address} is called {name:?} already. Give this one another `node.name`")
}
