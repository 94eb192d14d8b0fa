//! The data folder as a whole: its [`checkpoint`](crate::checkpoint) database and its
//! [`journal`](crate::journal).
//!
//! | Subject | Module |
//! |---|---|
//! | Who holds it, and what it holds | `data_dir`, `manifest` |
//! | The journal's place in it | `journal_dir` |
//! | Filling it from a backup or an import | `staging` |
//! | Upgrading it from format 1 | `format_1` |
//! | Emptying it when it is damaged | `set_aside` |

pub(crate) mod data_dir;
mod format_1;
mod journal_dir;
mod lost_manifest;
mod manifest;
mod set_aside;
mod staging;

pub use self::data_dir::{DataDir, DataDirError};
use self::journal_dir::JournalDir;
pub use self::lost_manifest::remake_manifest;
pub use self::set_aside::{
    Remains, folders_set_aside, forget_damage, record_damage, recorded_damage,
};
pub(crate) use self::staging::Staging;
pub use crate::checkpoint::NO_DAMAGE;
use crate::checkpoint::RocksDisk;
use crate::disk::{Disk, DiskError, Durability};
use crate::journal::Journal;

/// The folder stays locked for as long as `disk` lives, so drop `journal` first.
pub struct Opened {
    pub journal: Journal,
    pub disk: RocksDisk,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Folder(#[from] DataDirError),
    #[error(transparent)]
    Disk(#[from] DiskError),
}

impl Error {
    /// What is damaged, without the advice that suits only a lone node.
    pub fn damage(&self) -> Option<String> {
        match self {
            Self::Folder(error) => error.damage(),
            Self::Disk(error) => error.damage(),
        }
    }
}

/// Opens the database and the journal. It makes them in a new folder, and upgrades a folder of
/// format 1. `min_free_space` is as in [`RocksDisk::open`].
pub fn open(
    dir: DataDir,
    min_free_space: Option<u64>,
    durability: Durability,
) -> Result<Opened, Error> {
    let journal_dir = JournalDir::of(&dir)?;
    if dir.has_format_1() {
        format_1::upgrade(&dir, &journal_dir)?;
    }
    journal_dir.check_presence()?;
    let disk = RocksDisk::open(dir, min_free_space)?;
    let journal = with_reserve(&disk, || journal_dir.open(durability, disk.bodies()))?;
    with_reserve(&disk, || format_1::delete_moved_keys(&disk))?;
    Ok(Opened { journal, disk })
}

/// Opens a folder that may be damaged, keeping all that can still be read, and says what it did.
pub fn salvage(dir: DataDir, min_free_space: Option<u64>) -> Result<(Opened, String), Error> {
    let journal_dir = JournalDir::of(&dir)?;
    let mut is_upgraded = !dir.has_format_1();
    if !is_upgraded {
        match format_1::upgrade(&dir, &journal_dir) {
            Err(Error::Disk(DiskError::Damaged { .. })) => {}
            upgraded => is_upgraded = upgraded.map(|()| true)?,
        }
    }
    let (disk, of_database) = RocksDisk::salvage(dir, min_free_space)?;
    if !is_upgraded {
        format_1::upgrade_from(&*disk.snapshot()?, disk.dir(), &journal_dir)?;
    }
    let (journal, of_journal) = with_reserve(&disk, || journal_dir.salvage(disk.bodies()))?;
    with_reserve(&disk, || format_1::delete_moved_keys(&disk))?;
    let account = match of_journal {
        None => of_database,
        Some(of_journal) if of_database == NO_DAMAGE => of_journal,
        Some(of_journal) => format!("{of_database}\n{of_journal}"),
    };
    Ok((Opened { journal, disk }, account))
}

/// Tries a second time with the room of the reserve, in case the volume is full.
fn with_reserve<T>(
    disk: &RocksDisk,
    attempt: impl Fn() -> Result<T, DiskError>,
) -> Result<T, DiskError> {
    match attempt() {
        Err(DiskError::Unavailable { .. }) => {
            disk.release_reserve();
            attempt()
        }
        done => done,
    }
}
