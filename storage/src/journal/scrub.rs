//! Reads the journal through while it is in use, to find damage before a restart needs it.

use std::ops::ControlFlow;

use super::files::folder_failure;
use super::reader::Reader;
use super::scan::{self, BadFrame};
use super::{Journal, recovery};
use crate::disk::{DiskError, Pace};

impl Journal {
    /// Checks every write that has not been released. A head that is damaged is written again.
    pub fn verify(&self, pace: Pace<'_>) -> Result<(), DiskError> {
        let (layout, end) = {
            // No file comes or goes while the writer is held.
            let mut writer = self.writer();
            let listing = self.files.list().map_err(folder_failure(&*self.files))?;
            recovery::check_lengths(&*self.files, &listing, writer.stream.layout())?;
            writer.stream.mend_heads(&listing)?;
            (self.index.layout(), writer.stream.end())
        };
        let mut reader = Reader::new(&*self.files, &layout);
        reader.read_ahead_to = end;
        let mut position = layout.start;
        while position < end {
            let read = scan::write_at(&mut reader, position, None);
            let start = self.index.layout().start;
            position = match read {
                // Its segment may have been reused or deleted meanwhile.
                _ if position < start => start,
                Ok(Ok(write)) => match pace(write.last_frame.end() - position) {
                    ControlFlow::Continue(()) => write.last_frame.end(),
                    ControlFlow::Break(()) => break,
                },
                Ok(Err(BadFrame(bad))) => return Err(reader.unreadable(bad)),
                Err(error) => return Err(error),
            };
        }
        Ok(())
    }
}
