//! What a machine stores: the files of its journal, and its checkpoints. Each loses power by itself.

use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use keelmq_storage::disk::{Disk, DiskError, Durability, FaultyDisk, Retry, WriteFault};
use keelmq_storage::journal::{Journal, Options, SimulatedFiles};
use keelmq_storage::store::Storage;

/// So small that a run reuses its segments many times.
const JOURNAL_BYTES: u64 = 512 << 10;

/// Clones are the same disks.
#[derive(Clone, Default)]
pub struct Disks {
    pub journal: Arc<SimulatedFiles>,
    pub checkpoints: Arc<FaultyDisk>,
    /// Whether they have met damage. A node that finds any on other disks has a bug.
    pub may_be_harmed: bool,
}

impl Disks {
    /// An operation that fails is tried `tries` times in all.
    pub fn open(
        &self,
        durability: Durability,
        tries: u32,
        seed: u64,
    ) -> Result<Storage, DiskError> {
        self.checkpoints.inner.reopen();
        self.storage(durability, tries, seed)
    }

    fn storage(&self, durability: Durability, tries: u32, seed: u64) -> Result<Storage, DiskError> {
        let bodies = self.checkpoints.bodies().clone();
        let options = Options { durability, capacity_bytes: JOURNAL_BYTES, bodies, seed };
        let journal = Journal::open(self.journal.clone(), options)?;
        Ok(Storage::new(self.checkpoints.clone(), journal, Retry::new(tries, Duration::ZERO)))
    }

    /// Opens what a kill would leave, without a write to the journal's own files.
    pub fn look(&self) -> Storage {
        let journal = SimulatedFiles::clone(&self.journal);
        journal.plan(None);
        let copy = Self { journal: journal.into(), ..self.clone() };
        copy.storage(Durability::Fsync, 1, 0).unwrap()
    }

    /// An image of both, as a power cut would leave them.
    pub fn image(&self) -> Self {
        let journal = Arc::new(SimulatedFiles::clone(&self.journal));
        let checkpoints = Arc::new(self.checkpoints.inner.clone().into());
        let image = Self { journal, checkpoints, may_be_harmed: true };
        image.heal();
        image.cut_power(None);
        image
    }

    /// As a broker does with a damaged folder: nothing stays but who the node is.
    pub(super) fn set_aside(&mut self) {
        let member = self.checkpoints.member();
        *self = Self { may_be_harmed: true, ..Self::default() };
        self.checkpoints.set_member(member.as_deref()).unwrap();
    }

    /// With `None` all that is not synced is lost. Otherwise chance decides, sector by sector.
    pub fn cut_power(&self, rng: Option<&mut Rng>) {
        let (seed, keep) = rng.map_or((0, 0), |rng| (rng.u64(1..), rng.usize(..3)));
        self.journal.power_cut(seed);
        self.checkpoints.inner.power_cut(keep);
    }

    /// Fails a later write, mostly of the journal.
    pub fn plan_fault(&self, within_writes: u32, rng: &mut Rng) {
        let (after_writes, lands) = (rng.u32(..within_writes), rng.bool());
        match rng.u32(..5) {
            0 => self.checkpoints.plan(Some(WriteFault { after_writes: after_writes / 4, lands })),
            _ => self.journal.plan(Some(WriteFault { after_writes, lands })),
        }
    }

    pub fn heal(&self) {
        self.journal.plan(None);
        self.checkpoints.plan(None);
    }

    pub fn writes(&self) -> u64 {
        self.journal.writes() + self.checkpoints.inner.writes()
    }
}
