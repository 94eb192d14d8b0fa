//! Spaces out the wills and delayed messages that have many recipients, for all the shards of a lane.
//!
//! A worker paces what its clients publish. These have no client, and thousands may be due at once.

use std::collections::VecDeque;
use std::time::Duration;

use crate::ids::ShardId;

/// A message with fewer recipients never waits.
const WIDE_RECIPIENTS: usize = 32;

/// About twice what a recipient costs, so that half of the time is left for others.
const TIME_PER_RECIPIENT: Duration = Duration::from_micros(2);

/// How far one turn may get ahead.
const BURST: Duration = Duration::from_millis(16);

/// A shard that has not asked again for this long has lost its leadership, and its place.
const ABSENCE: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(crate) struct WillPacer {
    /// The time of the lane's turn.
    pub(crate) uptime: Duration,
    /// While the node starts or stops, there is nobody to leave time for.
    pub(crate) is_off: bool,
    /// The shards that wait, and when each last asked.
    line: VecDeque<(ShardId, Duration)>,
    busy_until: Duration,
}

impl WillPacer {
    /// Whether a message may go now. If not, the shard must ask again soon.
    pub(super) fn admits(&mut self, shard: ShardId, recipients: usize) -> bool {
        let now = self.uptime;
        let place = self.line.iter().position(|(waiting, _)| *waiting == shard);
        if self.is_off || recipients < WIDE_RECIPIENTS {
            place.into_iter().for_each(|place| _ = self.line.remove(place));
            return true;
        }
        match place {
            Some(place) => self.line[place].1 = now,
            None => self.line.push_back((shard, now)),
        }
        self.line.retain(|(_, asked_at)| now < *asked_at + ABSENCE);
        let has_time = self.busy_until <= now + BURST;
        let is_admitted =
            self.line.pop_front_if(|(first, _)| *first == shard && has_time).is_some();
        if is_admitted {
            self.busy_until = self.busy_until.max(now) + TIME_PER_RECIPIENT * recipients as u32;
        }
        is_admitted
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shards_take_turns_with_wide_messages_and_narrow_ones_pass() {
        let (mut pacer, mut sent) = (WillPacer::default(), Vec::new());
        for millis in 0..200 {
            pacer.uptime = Duration::from_millis(millis);
            for shard in [ShardId(0), ShardId(5)] {
                while pacer.admits(shard, 30_000) {
                    sent.push((millis, shard.0));
                }
            }
            assert!(pacer.admits(ShardId(9), 31));
        }
        assert_eq!(sent, [(0, 0), (44, 0), (104, 5), (164, 0)]);
    }
}
