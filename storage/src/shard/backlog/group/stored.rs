//! How a checkpoint stores a group. The order of the fields is part of the stored format.

use std::collections::{BTreeMap, BTreeSet};

use keelmq_protocol::Position;
use serde::{Deserialize, Serialize};

use super::Group;
use super::declared::Declared;
use super::job::{Job, KeyOwners};
use super::jobs::Page;
use super::members::Worker;
use crate::log::MemberId;
use crate::policy::QueuePolicy;
use crate::shard::backlog::stored::{Part, PartKey};

/// All of a group that does not grow with its members or its jobs.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct StoredGroup {
    policy: Option<QueuePolicy>,
    inline: Inline,
    turn: u64,
    redeliveries: u64,
    dead_lettered: u64,
    is_recalled: bool,
    declared: Option<Declared>,
    bytes_to_evict: u64,
    /// How many members and how many jobs its parts hold.
    counts: (usize, usize),
}

/// What format 1 has in place of parts. It is empty otherwise.
#[derive(Debug, Default, Serialize, Deserialize)]
struct Inline {
    workers: BTreeMap<MemberId, Worker>,
    jobs: BTreeMap<Position, Job>,
    waiting: BTreeSet<Position>,
    key_owners: KeyOwners,
}

impl StoredGroup {
    pub(crate) fn is_inline(&self) -> bool {
        !self.inline.workers.is_empty() || !self.inline.jobs.is_empty()
    }

    /// `None` if the parts are not the ones that were stored with it. Jobs lie before `mark`.
    pub(crate) fn load(self, parts: Vec<Part>, mark: Position) -> Option<Group> {
        let Self { policy, turn, redeliveries, dead_lettered, is_recalled, declared, .. } = self;
        let mut group = Group {
            policy,
            turn,
            redeliveries,
            dead_lettered,
            is_recalled,
            declared,
            bytes_to_evict: self.bytes_to_evict,
            ..Group::default()
        };
        let mut jobs = BTreeMap::new();
        for Part { key, value } in parts {
            match key {
                PartKey::Member(id) => {
                    let (mut worker, has_worked): (Worker, _) =
                        postcard::from_bytes(&value).ok()?;
                    worker.has_worked = has_worked;
                    group.members.insert(id, worker, false);
                }
                PartKey::Jobs(_) => {
                    let page: Page = postcard::from_bytes(&value).ok()?;
                    jobs.extend(
                        page.into_iter().map(|(at, job, epoch)| (at, Job { epoch, ..job })),
                    );
                }
                PartKey::Missed(_) => return None,
            }
        }
        if (group.members.len(), jobs.len()) != self.counts || jobs.range(mark..).next().is_some() {
            return None;
        }
        jobs.into_iter().for_each(|(at, job)| group.add_stored(at, job));
        group.jobs.take_changed();

        let Inline { workers, jobs, key_owners, .. } = self.inline;
        if self.counts != (0, 0) && (!workers.is_empty() || !jobs.is_empty()) {
            return None;
        }
        workers.into_iter().for_each(|(id, worker)| group.members.insert(id, worker, true));
        for (at, job) in jobs {
            let owner = job.ordering_key.and_then(|key| key_owners.get(&key));
            let epoch = owner.map(|((_, epoch), _)| *epoch).unwrap_or_default();
            group.add_stored(at, Job { epoch, ..job });
        }
        Some(group)
    }
}

impl Group {
    /// Shows `write` the parts that have changed, and returns the rest.
    pub(crate) fn save(&mut self, write: &mut impl FnMut(PartKey, Option<Vec<u8>>)) -> StoredGroup {
        self.members.save(|id, value| write(PartKey::Member(id), value));
        self.jobs.save(|page, value| write(PartKey::Jobs(page), value));
        StoredGroup {
            policy: self.policy.clone(),
            inline: Inline::default(),
            turn: self.turn,
            redeliveries: self.redeliveries,
            dead_lettered: self.dead_lettered,
            is_recalled: self.is_recalled,
            declared: self.declared.clone(),
            bytes_to_evict: self.bytes_to_evict,
            counts: (self.members.len(), self.jobs.len()),
        }
    }

    fn add_stored(&mut self, at: Position, job: Job) {
        match (job.assignee, job.ordering_key) {
            (None, _) => _ = self.waiting.insert(at),
            (Some(id), Some(key)) => {
                self.key_owners.entry(key).or_insert(((id, job.epoch), 0)).1 += 1
            }
            (Some(_), None) => {}
        }
        self.refused.extend((!job.denied.is_empty()).then_some((at, 0)));
        self.jobs.push(at, job);
    }
}
