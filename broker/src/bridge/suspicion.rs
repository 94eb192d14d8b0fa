//! Finds the message over which an upstream hangs up.
//!
//! MQTT 3.1.1 has no other way to refuse one, and it would be sent again for ever. But a bad link
//! ends connections too, and must cost no message. So a suspect is put on trial: it is sent alone,
//! on a link that has just stayed up for a while, and only a prompt end counts against it.

use std::time::Duration;

use keelmq_protocol::Position;

const STRIKES: u8 = 3;

#[derive(Default)]
pub struct Suspicion {
    /// The head of the queue when the last link ended.
    head: Option<Position>,
    is_on_trial: bool,
    strikes: u8,
}

/// What the next link does about the head of the queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Treatment {
    Send,
    Try(Position),
    Drop(Position),
}

/// How a link has ended.
pub struct Evidence {
    /// `None` if the queue was empty.
    pub head: Option<Position>,
    /// How long after the sending began the upstream hung up, if it did.
    pub hung_up_after: Option<Duration>,
    pub round_trip: Duration,
}

/// How long the link has to stay up before a suspect is sent.
pub fn quiet_time(round_trip: Duration) -> Duration {
    4 * reaction_time(round_trip)
}

fn reaction_time(round_trip: Duration) -> Duration {
    (4 * round_trip).max(Duration::from_millis(250))
}

impl Suspicion {
    pub fn treatment(&self) -> Treatment {
        match self.head {
            Some(head) if self.strikes >= STRIKES => Treatment::Drop(head),
            Some(head) if self.is_on_trial => Treatment::Try(head),
            _ => Treatment::Send,
        }
    }

    /// Returns whether the link has brought the queue, or the trial, any further.
    pub fn weigh(&mut self, Evidence { head, hung_up_after, round_trip }: Evidence) -> bool {
        if head != self.head {
            *self = Self { head, ..Self::default() };
            return true;
        }
        let is_prompt = hung_up_after.is_some_and(|time| time < reaction_time(round_trip));
        self.strikes =
            if self.is_on_trial && is_prompt { self.strikes.saturating_add(1) } else { 0 };
        self.is_on_trial = head.is_some() && hung_up_after.is_some();
        (1..=STRIKES).contains(&self.strikes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each link ends this many milliseconds into its sending, or otherwise.
    fn after(links: &[Option<u64>]) -> Treatment {
        let mut suspicion = Suspicion::default();
        for millis in links {
            let hung_up_after = millis.map(Duration::from_millis);
            let (head, round_trip) = (Some(Position(7)), Duration::from_millis(10));
            suspicion.weigh(Evidence { head, hung_up_after, round_trip });
        }
        suspicion.treatment()
    }

    #[test]
    fn only_three_prompt_ends_in_a_row_condemn_a_suspect() {
        let (prompt, late) = (Some(10), Some(900));
        assert_eq!(after(&[prompt]), Treatment::Send);
        assert_eq!(after(&[prompt; 4]), Treatment::Try(Position(7)));
        assert_eq!(after(&[prompt; 5]), Treatment::Drop(Position(7)));
        assert_eq!(after(&[late; 50]), Treatment::Try(Position(7)));
        let unsteady = [prompt, prompt, prompt, None].repeat(20);
        assert!((0..unsteady.len()).all(|n| !matches!(after(&unsteady[..n]), Treatment::Drop(_))));
    }
}
