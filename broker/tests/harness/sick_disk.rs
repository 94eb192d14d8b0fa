//! Syncs that are slow, hang or fail on command.

use super::{Setup, command};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Syncs {
    Work,
    TakeMillis(u32),
    Hang,
    Fail,
}

impl Setup {
    /// Lets [`Self::set_syncs`] take effect, from the next start on.
    pub fn tamper_with_syncs(&mut self) {
        let (source, library) =
            (self.write("sick_disk.c", include_str!("sick_disk.c")), self.path("sick_disk.so"));
        let compiled =
            command("cc").args(["-shared", "-fPIC", "-o"]).arg(&library).arg(source).status();
        assert!(compiled.unwrap().success());
        self.launcher.push(format!("LD_PRELOAD={}", library.display()).into());
        self.launcher.push(format!("SICK_DISK={}", self.path("syncs").display()).into());
    }

    pub fn set_syncs(&self, syncs: Syncs) {
        let state = match syncs {
            Syncs::Work => "0".into(),
            Syncs::TakeMillis(millis) => millis.to_string(),
            Syncs::Hang => "hang".into(),
            Syncs::Fail => "fail".into(),
        };
        self.write("syncs", state);
    }
}
