//! Random writes, faults, crashes and power cuts, judged by a model.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use fastrand::Rng;
use keelmq_storage::disk::{DiskError, Durability, WriteFault};
use keelmq_storage::encoding::Encoded;
use keelmq_storage::ids::ShardId;
use keelmq_storage::journal::{Journal, Record, SimulatedFiles};

use crate::records::{CAPACITY, body, bytes, open, options, read_all};

const SHARDS: [u8; 3] = [0, 1, 0xfe];
const KEYS: u8 = 3;

#[test]
fn every_synced_write_survives_faults_and_power_cuts() {
    seeds().for_each(|seed| Run::new(seed, Durability::Fsync).play());
}

#[test]
fn without_syncs_a_power_cut_leaves_a_prefix_of_the_writes() {
    seeds().for_each(|seed| Run::new(seed, Durability::Os).play());
}

#[test]
fn a_creation_that_is_cut_short_begins_again() {
    for (after_writes, seed) in (0..24).flat_map(|at| (0..8).map(move |seed| (at, seed))) {
        let files = Arc::new(SimulatedFiles::default());
        files.plan(Some(WriteFault { after_writes, lands: seed % 2 == 1 }));
        drop(open(&files));
        files.plan(None);
        files.power_cut(seed);
        open(&files).unwrap().write(&[Record::Clear(ShardId(0))]).unwrap();
    }
}

fn seeds() -> std::ops::Range<u64> {
    0..std::env::var("KEELMQ_JOURNAL_SEEDS").map_or(100, |count| count.parse().unwrap())
}

#[derive(Clone, Default, PartialEq)]
struct Model {
    entries: BTreeMap<(u8, u64), Encoded>,
    values: BTreeMap<Vec<u8>, Bytes>,
}

impl Model {
    fn of(journal: &Journal) -> Self {
        let mut model = Self::default();
        for shard in SHARDS {
            let entries = read_all(journal, shard).into_iter();
            model.entries.extend(entries.map(|(index, entry)| ((shard, index), entry)));
        }
        let value = |key| Some((vec![key], journal.value(&[key])?));
        model.values.extend((0..KEYS).filter_map(value));
        model
    }

    fn apply(&mut self, record: &Record) {
        match record.clone() {
            Record::Entry { shard, index, entry, .. } => {
                self.entries.retain(|&(of, at), _| of != shard.0 || at < index);
                self.entries.insert((shard.0, index), entry);
            }
            Record::Clear(shard) => self.entries.retain(|&(of, _), _| of != shard.0),
            Record::Value(key, Some(value)) => _ = self.values.insert(key, value),
            Record::Value(key, None) => _ = self.values.remove(&key),
            Record::Rewrite(_) => {}
        }
    }

    fn trimmed(&self, trims: &BTreeMap<u8, u64>) -> Self {
        let mut model = self.clone();
        model.entries.retain(|(shard, index), _| *index > trims[shard]);
        model
    }

    fn last_index(&self, shard: u8) -> u64 {
        self.entries.range((shard, 0)..=(shard, u64::MAX)).next_back().map_or(0, |(key, _)| key.1)
    }
}

struct Run {
    seed: u64,
    rng: Rng,
    durability: Durability,
    files: Arc<SimulatedFiles>,
    journal: Journal,
    model: Model,
    trims: BTreeMap<u8, u64>,
    /// The earlier states that a power cut may go back to.
    unsynced: Vec<Model>,
    /// The states that failed writes would have led to.
    failed: Vec<Model>,
}

impl Run {
    fn new(seed: u64, durability: Durability) -> Self {
        let files = Arc::new(SimulatedFiles::default());
        Self {
            seed,
            rng: Rng::with_seed(seed),
            durability,
            journal: Journal::open(files.clone(), options(durability, CAPACITY)).unwrap(),
            files,
            model: Model::default(),
            trims: SHARDS.map(|shard| (shard, 0)).into(),
            unsynced: Vec::new(),
            failed: Vec::new(),
        }
    }

    fn play(mut self) {
        for _ in 0..120 {
            if self.rng.u8(..6) == 0 {
                self.plan_fault(8);
            }
            match self.rng.u8(..24) {
                0..14 => self.write(),
                14..19 => self.trim(),
                19 => _ = self.journal.mark(),
                20 => self.journal.shrink(),
                21 if self.journal.seal().is_ok() => {
                    (self.unsynced, self.failed) = (vec![], vec![])
                }
                21 => {}
                _ => self.restart(),
            }
        }
        assert!(Model::of(&self.journal) == self.model, "seed {}", self.seed);
    }

    fn plan_fault(&mut self, within: u32) {
        let fault = WriteFault { after_writes: self.rng.u32(..within), lands: self.rng.bool() };
        self.files.plan(Some(fault));
    }

    fn write(&mut self) {
        let mut next = self.model.clone();
        let mut records = Vec::new();
        for _ in 0..self.rng.usize(1..5) {
            records.push(self.record(&next));
            next.apply(records.last().unwrap());
        }
        while let Err(error) = self.journal.write(&records) {
            assert!(matches!(error, DiskError::Unavailable { .. }), "seed {}: {error}", self.seed);
            self.failed.push(next.clone());
            match self.rng.u8(..4) {
                0 => return,
                1 => return self.restart(),
                _ => {}
            }
        }
        let before = std::mem::replace(&mut self.model, next);
        // A rewrite of nothing writes nothing, and so does not cover a failed write.
        let covers_failed = records.iter().any(|record| !matches!(record, Record::Rewrite(_)));
        match self.durability {
            Durability::Os => self.unsynced.push(before),
            Durability::Fsync if covers_failed => self.failed.clear(),
            Durability::Fsync => {}
        }
    }

    fn record(&mut self, model: &Model) -> Record {
        let rng = &mut self.rng;
        let shard = SHARDS[rng.usize(..SHARDS.len())];
        let max_len = [10, 300, 5_000, 20_000][rng.usize(..4)];
        let content = bytes(rng.u64(..), rng.usize(..max_len));
        match rng.u8(..20) {
            0 => Record::Clear(ShardId(shard)),
            1 | 2 => Record::Rewrite(ShardId(shard)),
            3 => Record::Value(vec![rng.u8(..KEYS)], None),
            4..7 => Record::Value(vec![rng.u8(..KEYS)], Some(content)),
            _ => {
                let next = model.last_index(shard) + [0, 1, 3, 3, 3, 3, 3, 5][rng.usize(..8)];
                let index = next.saturating_sub(2).max(self.trims[&shard] + 1);
                let numbers = [rng.u64(..5), rng.u64(..5)];
                let numbers = &numbers[..[0, 0, 1, 2][rng.usize(..4)]];
                let bodies = numbers.iter().map(|&it| body(it, 600 << it)).collect();
                let entry = Encoded { bytes: content, bodies };
                Record::Entry { shard: ShardId(shard), index, term: 1, entry }
            }
        }
    }

    fn trim(&mut self) {
        let shard = SHARDS[self.rng.usize(..SHARDS.len())];
        let index = self.model.last_index(shard).saturating_sub(self.rng.u64(..3));
        self.trims.entry(shard).and_modify(|trim| *trim = index.max(*trim));
        self.journal.trim(ShardId(shard), index);
        self.model = self.model.trimmed(&self.trims);
    }

    /// A crash of the process or of the machine, and more of them while the journal is opened.
    fn restart(&mut self) {
        let seed = self.seed;
        assert!(Model::of(&self.journal) == self.model, "seed {seed}");
        let mut has_lost_power = false;
        self.journal = loop {
            if self.rng.bool() {
                self.files.power_cut(self.rng.u64(..) * u64::from(self.rng.u8(..4) > 0));
                has_lost_power = true;
            }
            if self.rng.u8(..3) == 0 {
                self.plan_fault(12);
            }
            match Journal::open(self.files.clone(), options(self.durability, CAPACITY)) {
                Ok(journal) => break journal,
                Err(DiskError::Unavailable { .. }) => {}
                Err(damaged) => panic!("seed {seed}: {damaged}"),
            }
        };
        // Even the entries that were trimmed must be readable, if they are back.
        let found = Model::of(&self.journal).trimmed(&self.trims);
        self.trims.iter().for_each(|(&shard, &index)| self.journal.trim(ShardId(shard), index));
        self.unsynced.retain(|_| has_lost_power);
        let mut allowed =
            self.unsynced.iter().chain(&self.failed).chain(std::iter::once(&self.model));
        assert!(allowed.any(|model| model.trimmed(&self.trims) == found), "seed {seed}");
        (self.model, self.unsynced, self.failed) = (found, vec![], vec![]);
    }
}
