//! How many messages a link sends in a second: `max_message_rate`, or what the upstream has taken
//! before it began to discard or refuse them.

use std::time::Duration;

use crate::time::Uptime;

/// A second's worth is spread over this long, so that no second holds more of them at the upstream,
/// even if the network delays some.
const PERIOD: Duration = Duration::from_millis(1050);

/// How much of a late timer is made up for.
const CATCH_UP: Duration = Duration::from_millis(20);

/// An upstream that takes fewer than this before it stops is full or broken, and has no rate limit.
pub(crate) const MIN_RATE: u64 = 3;

/// A rate that has risen to this is no limit any more.
const MAX_RATE: u64 = 1_000_000;

/// How long a rate holds before the bridge tries a higher one. Each setback doubles it, up to
/// [`MAX_DOUBLINGS`] times.
const HOLD_SECS: u64 = 30;
const MAX_DOUBLINGS: u32 = 6;

/// When one link may send its next message.
pub(crate) struct Pace {
    stated: Option<u64>,
    pub(crate) estimate: RateEstimate,
    /// When the next message is due.
    due_at: Uptime,
    /// The messages of each of the last tenths of a second. The newest is at `tenth % 10`.
    recent: [u32; 10],
    tenth: u64,
}

/// What the links have shown of the upstream's rate limit.
#[derive(Clone, Copy, Default)]
pub(crate) struct RateEstimate {
    limit: Option<Limit>,
    /// What the last link got through before the upstream stopped. Once may be any other fault.
    suspected: Option<u64>,
    /// If this many more messages go without a stop, the next one is no repetition.
    messages_until_acquittal: u64,
    setbacks: u32,
}

#[derive(Clone, Copy)]
struct Limit {
    rate: u64,
    /// The rate after the last setback.
    base: u64,
    messages_until_raise: u64,
}

impl Pace {
    pub(crate) fn new(stated: Option<u64>, estimate: RateEstimate) -> Self {
        Self { stated, estimate, due_at: Uptime::ZERO, recent: [0; 10], tenth: 0 }
    }

    pub(crate) fn rate(&self) -> Option<u64> {
        self.stated.into_iter().chain(self.estimate.rate()).min()
    }

    /// Counts a message. Returns until when the next has to wait, if it has to.
    pub(crate) fn charge(&mut self, now: Uptime) -> Option<Uptime> {
        let tenth = (now.as_millis() / 100) as u64;
        for passed in (self.tenth + 1..=tenth).take(self.recent.len()) {
            self.recent[passed as usize % 10] = 0;
        }
        self.tenth = tenth;
        self.recent[tenth as usize % 10] += 1;
        self.estimate.on_sent();
        let interval = Duration::from_nanos(PERIOD.as_nanos() as u64 / self.rate()?);
        self.due_at = self.due_at.max(now.saturating_sub(CATCH_UP)) + interval;
        Some(self.due_at).filter(|due_at| *due_at > now)
    }

    /// How many messages went in the second before the last one.
    pub(crate) fn before_last(&self) -> u64 {
        self.recent.iter().map(|count| u64::from(*count)).sum::<u64>().saturating_sub(1)
    }
}

impl RateEstimate {
    pub(crate) fn rate(&self) -> Option<u64> {
        self.limit.map(|limit| limit.rate)
    }

    /// A link has ended with a message that the upstream did not take, right after it had `taken`
    /// this many in a second. `is_certain` if it has said that the rate was too high.
    pub(crate) fn on_overrun(&mut self, taken: u64, is_certain: bool) {
        let is_near = |other: &u64| taken <= 2 * other && *other <= 2 * taken;
        let rate = match (self.rate().filter(is_near), self.suspected.take().filter(is_near)) {
            _ if taken < MIN_RATE => return,
            (Some(rate), _) => (rate * 4 / 5).min(taken),
            (None, Some(earlier)) => earlier.min(taken),
            (None, None) if is_certain => taken,
            (None, None) => {
                (self.suspected, self.messages_until_acquittal) = (Some(taken), taken * HOLD_SECS);
                return;
            }
        };
        let messages_until_raise = (rate * HOLD_SECS) << self.setbacks.min(MAX_DOUBLINGS);
        self.limit = Some(Limit { rate, base: rate, messages_until_raise });
        self.setbacks = self.setbacks.saturating_add(1);
    }

    /// A link has ended in any other way.
    pub(crate) fn on_other_end(&mut self) {
        self.suspected = None;
    }

    /// The limit may have been misjudged or lifted. So the rate rises: with care at first, and
    /// quickly once it is twice what had seemed to be the limit.
    fn on_sent(&mut self) {
        self.messages_until_acquittal = self.messages_until_acquittal.saturating_sub(1);
        self.suspected.take_if(|_| self.messages_until_acquittal == 0);
        let Some(Limit { rate, base, messages_until_raise }) = &mut self.limit else { return };
        *messages_until_raise -= 1;
        if *messages_until_raise == 0 {
            *rate += if *rate < 2 * *base { rate.div_ceil(8) } else { *rate };
            *messages_until_raise = 2 * *rate;
        }
        if *rate >= MAX_RATE {
            *self = Self::default();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// When each message goes, if every timer is up to `max_delay_ms` late.
    fn schedule(mut pace: Pace, count: u64, max_delay_ms: u64) -> Vec<Uptime> {
        let mut now = Duration::from_secs(5);
        let send = |number: u64| {
            let sent_at = now;
            if let Some(until) = pace.charge(now) {
                now = until + Duration::from_millis(number * 7919 % (max_delay_ms + 1));
            }
            sent_at
        };
        (0..count).map(send).collect()
    }

    fn after(overruns: &[u64]) -> RateEstimate {
        let mut estimate = RateEstimate::default();
        overruns.iter().for_each(|taken| estimate.on_overrun(*taken, false));
        estimate
    }

    #[test]
    fn no_second_holds_more_than_the_rate_and_late_timers_cost_little() {
        for (rate, max_delay_ms) in [(1, 0), (10, 15), (100, 0), (100, 15), (5000, 2)] {
            let times = schedule(Pace::new(Some(rate), after(&[])), 20 * rate + 1, max_delay_ms);
            let spans = times.windows(rate as usize + 1).map(|it| it[rate as usize] - it[0]);
            assert!(spans.min().unwrap() > Duration::from_secs(1), "{rate}");
            assert!(times[times.len() - 1] - times[0] < Duration::from_millis(21_100), "{rate}");
        }
    }

    #[test]
    fn a_limit_takes_two_links_that_agree_and_falls_with_each_further_one() {
        for (overruns, rate) in [
            (&[100][..], None),
            (&[100, 0], None),
            (&[100, 0, 100], None),
            (&[1000, 100], None),
            (&[170, 100], Some(100)),
            (&[100, 100, 90], Some(80)),
            (&[100, 100, 5], Some(100)),
        ] {
            assert_eq!(after(overruns).rate(), rate, "{overruns:?}");
        }
    }

    #[test]
    fn two_stalls_that_are_far_apart_set_no_limit() {
        for (between, rate) in [(149, Some(5)), (150, None)] {
            let mut estimate = after(&[5]);
            (0..between).for_each(|_| estimate.on_sent());
            estimate.on_overrun(5, false);
            assert_eq!(estimate.rate(), rate);
        }
    }

    #[test]
    fn a_limit_that_nothing_confirms_is_outgrown() {
        let times = schedule(Pace::new(None, after(&[10, 10])), 100_000, 0);
        assert!(times[299] - times[0] > Duration::from_secs(30));
        assert!(times[99_999] - times[0] < Duration::from_secs(75));
    }
}
