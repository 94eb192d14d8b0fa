//! What a lane has to tell this node's proposers. It gathers during a turn.

use std::mem::take;

use crate::ids::Incarnation;
use crate::store::{ProposerInput, ProposerMail, Store};

pub struct Outgoing {
    /// By proposer: the workers, and then the lanes.
    inputs: Vec<Vec<ProposerInput>>,
    /// How much each got last time, as a guess at the next.
    last_lens: Vec<usize>,
    workers: usize,
}

/// Inputs, with the index of the proposer that they are for.
pub(super) struct Addressed(Vec<(usize, Vec<ProposerInput>)>);

impl Outgoing {
    pub(super) fn new(store: &Store) -> Self {
        let inputs = (0..store.proposers()).map(|_| Vec::new()).collect();
        Self { inputs, last_lens: vec![0; store.proposers()], workers: store.workers() }
    }

    /// A shard may remember a connection on a worker that this node no longer has.
    #[inline]
    pub fn send(&mut self, proposer: usize, input: ProposerInput) {
        let Some(inputs) = self.inputs.get_mut(proposer) else { return };
        if inputs.capacity() == 0 {
            inputs.reserve(self.last_lens[proposer]);
        }
        inputs.push(input);
    }

    pub fn broadcast(&mut self, input: impl Fn() -> ProposerInput) {
        self.inputs.iter_mut().for_each(|inputs| inputs.push(input()));
    }

    #[inline]
    pub(super) fn is_worker(&self, proposer: usize) -> bool {
        proposer < self.workers
    }

    pub(super) fn take_for_lane(&mut self, lane: usize) -> Vec<ProposerInput> {
        take(&mut self.inputs[self.workers + lane])
    }

    pub(super) fn take_for_workers(&mut self) -> Addressed {
        self.take_for(0..self.workers)
    }

    pub(super) fn take_for_lanes(&mut self) -> Addressed {
        self.take_for(self.workers..self.inputs.len())
    }

    fn take_for(&mut self, proposers: std::ops::Range<usize>) -> Addressed {
        let addressed = proposers.filter_map(|index| {
            let inputs = Some(take(&mut self.inputs[index])).filter(|it| !it.is_empty())?;
            self.last_lens[index] = inputs.len();
            Some((index, inputs))
        });
        Addressed(addressed.collect())
    }
}

impl Addressed {
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn post(self, store: &Store, incarnation: Incarnation) {
        let mail =
            self.0.into_iter().map(|(to, inputs)| (to, ProposerMail::Inputs(incarnation, inputs)));
        let (for_workers, for_lanes): (Vec<_>, Vec<_>) =
            mail.partition(|(to, _)| *to < store.workers());
        if !for_workers.is_empty() {
            store.host().post(for_workers);
        }
        for_lanes.into_iter().for_each(|(to, mail)| store.post(to, mail));
    }
}
