//! Damages the data of one node at a time, and mostly makes its vote decide an election.
//!
//! The worst case takes four steps. One node falls behind. The other two go on, and are stopped. One
//! of them is damaged. It and the one that is behind come back first, and must wait for the third.

use crate::node::{Damage, Disks};
use crate::random::pick;
use crate::time::{MILLISECOND, Time};
use crate::world::World;

#[derive(Default)]
pub(super) struct Sickness {
    plot: Option<Plot>,
    image: Option<Image>,
}

/// Damage that is about to strike.
struct Plot {
    victim: usize,
    at: Time,
    /// The node that is down until then, if the victim's vote is to be decisive.
    behind: Option<usize>,
}

struct Image {
    node: usize,
    disks: Disks,
    /// Whether all other nodes have seen the node go on from it. Until then none could tell it from
    /// a node that was merely down.
    is_outdated: bool,
}

/// When nodes are to be started again.
pub(super) type Restarts = Vec<(usize, Time)>;

impl Sickness {
    pub(super) fn is_plotting(&self) -> bool {
        self.plot.is_some()
    }

    /// Stops a node, and takes an image of its disks.
    pub(super) fn take_image(&mut self, world: &mut World, node: usize) {
        world.nodes[node].kill();
        self.image =
            Some(Image { node, disks: world.nodes[node].disks.image(), is_outdated: false });
    }

    /// The cluster is healthy, so every node hears the present process of every other.
    pub(super) fn on_healthy(&mut self) {
        self.image.iter_mut().for_each(|image| image.is_outdated = true);
    }

    /// A node with a new disk is another node.
    pub(super) fn on_wiped(&mut self, node: usize) {
        self.image.take_if(|image| image.node == node);
    }

    /// No other node may have lost data that it has yet to get back.
    pub(super) fn plot(&mut self, world: &mut World, nodes: &[usize]) -> Restarts {
        let imaged = self.image.as_ref().filter(|it| it.is_outdated && nodes.contains(&it.node));
        let any = nodes[world.rng.usize(..nodes.len())];
        let victim = imaged.map_or(any, |image| image.node);
        let behind =
            world.rng.choice(nodes.iter().filter(|it| **it != victim).copied().collect::<Vec<_>>());
        let behind = behind.filter(|_| world.rng.u32(..4) > 0);
        let at = world.now() + behind.map_or(0, |_| world.rng.u64(1500..4500) * MILLISECOND);
        behind.iter().for_each(|node| world.nodes[*node].kill());
        self.plot = Some(Plot { victim, at, behind });
        Vec::from_iter(behind.map(|node| (node, at + MILLISECOND)))
    }

    /// Carries the plot out if it is due. Returns the kind of damage.
    pub(super) fn advance(&mut self, world: &mut World) -> Option<(&'static str, Restarts)> {
        let now = world.now();
        let Plot { victim, behind, .. } = self.plot.take_if(|plot| plot.at <= now)?;
        let (mut restarts, last) =
            (vec![(victim, now)], now + world.rng.u64(3000..6000) * MILLISECOND);
        restarts.extend(behind.map(|node| (node, now)));
        // Among more than three nodes, those two may also need others to elect a controller.
        let others =
            Vec::from_iter(world.in_service().filter(|it| *it != victim && Some(*it) != behind));
        if let Some(witness) = world.rng.choice(others).filter(|_| behind.is_some()) {
            world.nodes[witness].kill();
            restarts.push((witness, last));
        }
        world.nodes[victim].kill();
        let (disks, rng) = (&mut world.nodes[victim].disks, &mut world.rng);
        disks.heal();
        if let Some(image) = self.image.take_if(|it| it.node == victim && it.is_outdated) {
            disks.restore(image.disks, rng);
            return Some(("old copy", restarts));
        }
        let damage = pick(rng, Damage::ALL);
        if matches!(damage, Damage::FlippedBit | Damage::FlippedLastBit) && rng.bool() {
            disks.cut_power(None);
        }
        disks.damage(damage, rng);
        // A power cut before the next start could hide the damage, so the restart comes at once.
        world.boot(victim);
        Some((damage.name(), restarts))
    }

    pub(super) fn end(&mut self) {
        self.plot = None;
    }
}
