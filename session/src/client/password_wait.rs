//! Ends the wait for a password check when the client has gone, or has waited too long.

use std::time::Duration;

use keelmq_protocol::{Reason, Violation};

use crate::drive::{Step, Unread};
use crate::settings::Settings;
use crate::time::Uptime;

/// The deadline, in `limits.connect_timeout`. It is long because a client that is refused in a
/// storm only comes back.
const DEADLINE_TIMEOUTS: u32 = 6;

/// Some sensors send CONNECT and PUBLISH, and hang up without reading. The check for such a
/// message goes on for this long.
const PUBLISH_GRACE: Duration = Duration::from_secs(1);

/// The high four bits of that packet's first byte.
const PUBLISH: u8 = 3;

const TOO_BUSY: Violation = Violation::new(
    Reason::ServerUnavailable,
    "the login was not checked within six times limits.connect_timeout",
);

#[derive(Clone, Copy)]
pub(super) struct PasswordWait {
    deadline: Uptime,
    behind: Behind,
}

/// What the client has sent after its CONNECT.
#[derive(Clone, Copy)]
enum Behind {
    Nothing,
    /// A message that counts until then, even if the client has gone.
    Publish(Uptime),
    /// Packets that count only if the client stays.
    Other,
}

impl PasswordWait {
    pub(super) fn new(settings: &Settings, now: Uptime) -> Self {
        let deadline = now + DEADLINE_TIMEOUTS * settings.connect_timeout;
        Self { deadline, behind: Behind::Nothing }
    }

    /// `input` follows the CONNECT, and stays unread.
    pub(super) fn notice(&mut self, input: &[u8], now: Uptime) {
        if let (Behind::Nothing, Some(first)) = (&self.behind, input.first()) {
            self.behind = match first >> 4 {
                PUBLISH => Behind::Publish(now + PUBLISH_GRACE),
                _ => Behind::Other,
            };
        }
    }

    /// An error at the deadline.
    pub(super) fn advance(&mut self, now: Uptime) -> Result<(), Violation> {
        if matches!(self.behind, Behind::Publish(until) if now >= until) {
            self.behind = Behind::Other;
        }
        if now < self.deadline { Ok(()) } else { Err(TOO_BUSY) }
    }

    pub(super) fn step<T>(&self) -> Step<T> {
        match self.behind {
            Behind::Nothing => Step::Read,
            Behind::Publish(_) => Step::Wait,
            Behind::Other => Step::Watch(Unread::IsDropped),
        }
    }

    /// When [`Self::advance`] has to be called again.
    pub(super) fn deadline(&self) -> Uptime {
        match self.behind {
            Behind::Publish(until) => until.min(self.deadline),
            Behind::Nothing | Behind::Other => self.deadline,
        }
    }
}
