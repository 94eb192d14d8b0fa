//! Spreads the replicas of the shards, and their leaders, evenly and with few moves.

use std::cmp::Reverse;

use crate::ids::NodeId;

/// Changes `shards`, each a list of nodes with its leader first, so that only `eligible` nodes
/// hold them. Replicas go to a node that is not `up` only if no other can take them.
pub(crate) fn spread(
    shards: &mut [Vec<NodeId>],
    replicas: usize,
    eligible: &[NodeId],
    up: &[NodeId],
) {
    if eligible.is_empty() {
        return;
    }
    let count = replicas.min(eligible.len());
    shards.iter_mut().for_each(|nodes| nodes.retain(|node| eligible.contains(node)));
    for index in 0..shards.len() {
        while shards[index].len() > count {
            let fullest = shards[index].iter().copied().max_by_key(|node| load(shards, *node));
            shards[index].retain(|node| Some(*node) != fullest);
        }
        while shards[index].len() < count {
            let free = eligible.iter().copied().filter(|node| !shards[index].contains(node));
            let emptiest = free.min_by_key(|node| (!up.contains(node), load(shards, *node)));
            shards[index].extend(emptiest);
        }
    }
    let present: Vec<NodeId> = eligible.iter().copied().filter(|node| up.contains(node)).collect();
    while level_replicas(shards, &present) {}
    while level_leaders(shards, eligible) {}
}

/// Moves one replica from the fullest node to the emptiest, if they are more than one apart.
fn level_replicas(shards: &mut [Vec<NodeId>], nodes: &[NodeId]) -> bool {
    let loads = || nodes.iter().map(|node| (load(shards, *node), *node));
    let Some(((least, to), (most, from))) = loads().min().zip(loads().max()) else { return false };
    let movable = shards.iter_mut().filter(|nodes| nodes.contains(&from) && !nodes.contains(&to));
    let Some(shard) = movable.min_by_key(|nodes| nodes[0] == from).filter(|_| most > least + 1)
    else {
        return false;
    };
    shard.iter_mut().filter(|node| **node == from).for_each(|node| *node = to);
    true
}

/// Moves one leadership, along a chain of shards, from a node to one that leads at least two fewer.
fn level_leaders(shards: &mut [Vec<NodeId>], nodes: &[NodeId]) -> bool {
    let leads = |node: NodeId| shards.iter().filter(|nodes| nodes[0] == node).count();
    let mut busiest = nodes.to_vec();
    busiest.sort_by_key(|node| Reverse(leads(*node)));
    let chain = busiest.into_iter().find_map(|from| {
        // Each node that a leadership can reach, with the transfers that bring it there.
        let mut reached = vec![(from, Vec::<(usize, usize)>::new())];
        let mut next = 0;
        while let Some((node, chain)) = reached.get(next).cloned() {
            if leads(node) + 1 < leads(from) {
                return Some(chain);
            }
            for (shard, holders) in shards.iter().enumerate().filter(|(_, it)| it[0] == node) {
                for (rank, holder) in holders.iter().enumerate() {
                    if reached.iter().all(|(known, _)| known != holder) {
                        reached.push((*holder, [&chain[..], &[(shard, rank)]].concat()));
                    }
                }
            }
            next += 1;
        }
        None
    });
    chain.iter().flatten().for_each(|&(shard, rank)| shards[shard].swap(0, rank));
    chain.is_some()
}

fn load(shards: &[Vec<NodeId>], node: NodeId) -> usize {
    shards.iter().filter(|nodes| nodes.contains(&node)).count()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn span(counts: impl Iterator<Item = usize> + Clone) -> usize {
        counts.clone().max().unwrap() - counts.min().unwrap()
    }

    #[test]
    fn joins_and_departures_keep_the_spread_even_and_move_only_what_they_must() {
        for seed in 0..200 {
            let mut random = fastrand::Rng::with_seed(seed);
            let (replicas, mut nodes) = (random.usize(1..=3), vec![NodeId(1)]);
            let mut shards = vec![nodes.clone(); random.usize(1..=32)];
            for next in 2..12 {
                let changed = if nodes.len() > 3 && random.bool() {
                    nodes.remove(random.usize(..nodes.len()))
                } else {
                    nodes.push(NodeId(next));
                    NodeId(next)
                };
                let before = shards.clone();
                spread(&mut shards, replicas, &nodes, &nodes);

                let leads = |node: &NodeId| shards.iter().filter(|it| it[0] == *node).count();
                assert!(span(nodes.iter().map(|node| load(&shards, *node))) <= 1, "seed {seed}");
                assert!(span(nodes.iter().map(leads)) <= 1, "seed {seed}");
                assert!(
                    shards.iter().all(|it| it.len() == replicas.min(nodes.len())),
                    "seed {seed}"
                );
                let new_replicas = shards
                    .iter()
                    .zip(&before)
                    .map(|(now, before)| now.iter().filter(|node| !before.contains(node)).count());
                let least = load(&before, changed).max(load(&shards, changed));
                assert!(new_replicas.sum::<usize>() <= 2 * least, "seed {seed}");

                let settled = shards.clone();
                spread(&mut shards, replicas, &nodes, &nodes);
                assert_eq!(shards, settled, "seed {seed}");
            }
        }
    }

    #[test]
    fn a_node_that_is_down_keeps_its_replicas_and_gets_no_more() {
        let [a, b, c, d] = [1, 2, 3, 4].map(NodeId);
        let mut shards = vec![vec![a], vec![b], vec![c], vec![c], vec![c]];
        spread(&mut shards, 1, &[a, b, d], &[a, d]);
        assert_eq!([a, b, c, d].map(|node| load(&shards, node)), [2, 1, 0, 2]);
    }
}
