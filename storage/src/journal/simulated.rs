//! Files in memory that fail and lose power as real ones do, the same way for the same seed.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::path::Path;
use std::sync::{Mutex, MutexGuard};
use std::time::SystemTime;

use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::files::{BLOCK, FileName, Files};
use super::note::NOTE_LEN;
use crate::disk::WriteFault;

const SECTOR: usize = 512;

/// A clone is a copy of the whole, with all that is not yet synced.
#[derive(Default)]
pub struct SimulatedFiles(Mutex<State>);

#[derive(Clone, Default)]
struct State {
    files: BTreeMap<FileName, File>,
    /// The files whose removal is not yet synced.
    removed: BTreeMap<FileName, File>,
    note: Option<[u8; NOTE_LEN]>,
    fault: Option<WriteFault>,
    writes: u64,
    written_bytes: u64,
    cannot_allocate: bool,
}

#[derive(Clone, Default)]
struct File {
    /// What a read sees.
    cached: Vec<u8>,
    /// What a power cut is sure to leave.
    stored: Vec<u8>,
    /// The writes since the last sync, each with its offset.
    dirty: Vec<(usize, Vec<u8>)>,
    is_creation_synced: bool,
}

/// How much of a write or a sync takes effect.
#[derive(Clone, Copy)]
enum Outcome {
    Succeeds,
    Fails { halves_landed: usize },
}

impl SimulatedFiles {
    /// Keeps or forgets each sector, length, creation and removal that is not synced. Seed 0
    /// forgets them all.
    pub fn power_cut(&self, seed: u64) {
        let mut draws = (0u64..).map(|count| xxh3_64_with_seed(&count.to_le_bytes(), seed) % 64);
        // At even odds, hardly any write would survive whole.
        let odds = [32, 56, 63, 64][draws.next().unwrap_or(0) as usize % 4];
        let mut keeps = || seed != 0 && draws.next() < Some(odds);

        let State { files, removed, note, .. } = &mut *self.state();
        *note = None;
        files.retain(|_, file| file.is_creation_synced || keeps());
        for (name, file) in std::mem::take(removed) {
            if !keeps() {
                files.entry(name).or_insert(file);
            }
        }
        files.values_mut().for_each(|file| file.lose_power(&mut keeps));
    }

    /// Fails one later write or sync. If it `lands`, all or half of it takes effect all the same.
    pub fn plan(&self, fault: Option<WriteFault>) {
        self.state().fault = fault;
    }

    /// How many writes and syncs there have been.
    pub fn writes(&self) -> u64 {
        self.state().writes
    }

    pub fn written_bytes(&self) -> u64 {
        self.state().written_bytes
    }

    /// From now on it acts as a file system without `fallocate`.
    pub fn refuse_to_allocate(&self) {
        self.state().cannot_allocate = true;
    }

    /// The bytes of a file that exists.
    pub fn bytes(&self, name: FileName) -> Vec<u8> {
        self.state().files[&name].cached.clone()
    }

    /// Changes a file for good, or makes it.
    pub fn edit(&self, name: FileName, change: impl FnOnce(&mut Vec<u8>)) {
        let files = &mut self.state().files;
        let mut cached = files.remove(&name).unwrap_or_default().cached;
        change(&mut cached);
        let stored = cached.clone();
        files.insert(name, File { cached, stored, dirty: Vec::new(), is_creation_synced: true });
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap()
    }
}

impl Clone for SimulatedFiles {
    fn clone(&self) -> Self {
        Self(Mutex::new(self.state().clone()))
    }
}

impl Files for SimulatedFiles {
    fn path(&self) -> &Path {
        Path::new("simulated/journal")
    }

    fn list(&self) -> io::Result<Vec<(FileName, u64)>> {
        Ok(self.state().files.iter().map(|(&name, it)| (name, it.cached.len() as u64)).collect())
    }

    fn create(&self, name: FileName) -> io::Result<()> {
        self.state().files.entry(name).or_default();
        Ok(())
    }

    fn allocate(&self, name: FileName, len: u64) -> io::Result<()> {
        let mut state = self.state();
        if state.cannot_allocate {
            return Err(ErrorKind::Unsupported.into());
        }
        let outcome = state.next_outcome();
        let landed = match outcome {
            Outcome::Succeeds => len as usize,
            Outcome::Fails { halves_landed } => len as usize / 2 * halves_landed,
        };
        lengthen(&mut state.file(name)?.cached, landed);
        outcome.into()
    }

    fn remove(&self, name: FileName) -> io::Result<()> {
        let mut state = self.state();
        let file = state.files.remove(&name).ok_or(ErrorKind::NotFound)?;
        if file.is_creation_synced {
            state.removed.insert(name, file);
        }
        Ok(())
    }

    fn read_at(&self, name: FileName, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        assert_aligned(offset, buffer);
        let mut state = self.state();
        let bytes = state.file(name)?.cached.get(offset as usize..offset as usize + buffer.len());
        buffer.copy_from_slice(bytes.ok_or(ErrorKind::UnexpectedEof)?);
        Ok(())
    }

    fn write_at(&self, name: FileName, offset: u64, bytes: &[u8]) -> io::Result<()> {
        assert_aligned(offset, bytes);
        let mut state = self.state();
        let outcome = state.next_outcome();
        state.written_bytes += bytes.len() as u64;
        let (file, landed) = (state.file(name)?, outcome.landed(bytes));
        overwrite(&mut file.cached, offset as usize, landed);
        file.dirty.push((offset as usize, landed.to_vec()));
        outcome.into()
    }

    /// As on Linux, a sync that fails leaves the sectors clean, whether it has stored them or not.
    fn sync(&self, name: FileName) -> io::Result<()> {
        let mut state = self.state();
        let outcome = state.next_outcome();
        let file = state.file(name)?;
        for (offset, bytes) in file.dirty.drain(..) {
            overwrite(&mut file.stored, offset, outcome.landed(&bytes));
        }
        if let Outcome::Succeeds = outcome {
            lengthen(&mut file.stored, file.cached.len());
        }
        outcome.into()
    }

    fn sync_folder(&self) -> io::Result<()> {
        let mut state = self.state();
        io::Result::from(state.next_outcome())?;
        state.removed.clear();
        state.files.values_mut().for_each(|file| file.is_creation_synced = true);
        Ok(())
    }

    fn write_note(&self, note: &[u8; NOTE_LEN]) -> io::Result<()> {
        self.state().note = Some(*note);
        Ok(())
    }

    fn read_note(&self) -> io::Result<[u8; NOTE_LEN]> {
        Ok(self.state().note.ok_or(ErrorKind::NotFound)?)
    }

    /// A clone is like the image of a whole machine, which nothing tells from the original.
    fn created(&self) -> Option<SystemTime> {
        None
    }
}

impl State {
    fn file(&mut self, name: FileName) -> io::Result<&mut File> {
        Ok(self.files.get_mut(&name).ok_or(ErrorKind::NotFound)?)
    }

    fn next_outcome(&mut self) -> Outcome {
        self.writes += 1;
        let due = self.fault.take_if(|fault| fault.after_writes == 0);
        self.fault.iter_mut().for_each(|fault| fault.after_writes -= 1);
        match due {
            None => Outcome::Succeeds,
            Some(WriteFault { lands: false, .. }) => Outcome::Fails { halves_landed: 0 },
            Some(_) => Outcome::Fails { halves_landed: 1 + (self.writes / 2 % 2) as usize },
        }
    }
}

impl File {
    fn lose_power(&mut self, keeps: &mut impl FnMut() -> bool) {
        let len = if keeps() { self.cached.len() } else { self.stored.len() };
        lengthen(&mut self.stored, len);
        for (offset, bytes) in self.dirty.drain(..) {
            for (at, sector) in (offset..len).step_by(SECTOR).zip(bytes.chunks(SECTOR)) {
                if keeps() {
                    overwrite(&mut self.stored, at, sector);
                }
            }
        }
        self.cached.clone_from(&self.stored);
        self.is_creation_synced = true;
    }
}

impl Outcome {
    fn landed(self, bytes: &[u8]) -> &[u8] {
        match self {
            Self::Succeeds => bytes,
            Self::Fails { halves_landed } => &bytes[..bytes.len() / 2 * halves_landed],
        }
    }
}

impl From<Outcome> for io::Result<()> {
    fn from(outcome: Outcome) -> Self {
        match outcome {
            Outcome::Succeeds => Ok(()),
            Outcome::Fails { .. } => Err(io::Error::other("a simulated failure")),
        }
    }
}

fn overwrite(file: &mut Vec<u8>, offset: usize, bytes: &[u8]) {
    lengthen(file, offset + bytes.len());
    file[offset..][..bytes.len()].copy_from_slice(bytes);
}

/// Unlike `resize`, this is quick in a debug build.
fn lengthen(file: &mut Vec<u8>, len: usize) {
    file.extend_from_slice(&vec![0; len.saturating_sub(file.len())]);
}

fn assert_aligned(offset: u64, bytes: &[u8]) {
    let bits = offset | bytes.len() as u64 | bytes.as_ptr().addr() as u64;
    assert!(bits.is_multiple_of(BLOCK), "O_DIRECT would refuse this");
}
