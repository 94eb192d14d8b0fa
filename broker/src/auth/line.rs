//! The order in which logins get their costly checks. It has no thread and no clock.
//!
//! Those with the fewest failures go first, and among equals the newest. In a storm the newest is
//! the most likely to be there for the answer, and it need not wait for a crowd that came before.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use foldhash::HashSet;
use keelmq_protocol::Violation;
use tokio::sync::oneshot;

use super::failures::{Failures, Rank, Source};
use super::fingerprint::Fingerprint;
use super::refusal::WRONG_PASSWORD;

/// One turn in this many goes to the attempt that has waited longest, so none is locked out.
const OLDEST_EVERY: u64 = 8;

type Listener<T> = (Source, oneshot::Sender<Outcome<T>>);

/// `W` is what a check needs, and `T` what it finds if it passes. All that the line holds for an
/// attempt goes when its client goes.
pub struct Line<W, T> {
    pub failures: Failures,
    /// The attempts that wait for a turn, oldest first.
    waiting: BTreeMap<Ticket, (Rank, Check<W>)>,
    by_rank: BTreeSet<(Rank, Reverse<Ticket>)>,
    /// Every attempt that awaits an answer, by its credentials.
    listeners: BTreeMap<(Fingerprint, Ticket), Listener<T>>,
    /// The credentials that are being checked.
    running: HashSet<Fingerprint>,
    tickets: u64,
    turns: u64,
}

pub type Ticket = u64;

pub struct Check<W> {
    /// Attempts with the same credentials share one check.
    pub credentials: Fingerprint,
    pub source: Source,
    pub work: W,
}

/// A check that has begun. It has to be finished, whether or not its client stays.
pub struct Turn<W> {
    ticket: Ticket,
    pub check: Check<W>,
}

pub struct Outcome<T> {
    pub verdict: Result<T, Violation>,
    /// When the client may be told, if not at once.
    pub not_before: Option<Instant>,
}

impl<W, T: Clone> Line<W, T> {
    pub fn new() -> Self {
        Self {
            failures: Failures::default(),
            waiting: BTreeMap::new(),
            by_rank: BTreeSet::new(),
            listeners: BTreeMap::new(),
            running: HashSet::default(),
            tickets: 0,
            turns: 0,
        }
    }

    pub fn join(
        &mut self,
        check: Check<W>,
        now: Instant,
    ) -> (Ticket, oneshot::Receiver<Outcome<T>>) {
        self.tickets += 1;
        let (ticket, (sender, receiver)) = (self.tickets, oneshot::channel());
        self.listeners.insert((check.credentials, ticket), (check.source, sender));
        let rank = self.failures.rank(&check.source, now);
        self.put(ticket, rank, check);
        (ticket, receiver)
    }

    pub fn leave(&mut self, credentials: Fingerprint, ticket: Ticket) {
        self.listeners.remove(&(credentials, ticket));
        self.take(ticket);
    }

    pub fn next_turn(&mut self, now: Instant) -> Option<Turn<W>> {
        let is_for_oldest = self.turns % OLDEST_EVERY == OLDEST_EVERY - 1;
        loop {
            let ticket = match is_for_oldest {
                true => *self.waiting.first_key_value()?.0,
                false => self.by_rank.first()?.1.0,
            };
            let (known_rank, check) = self.take(ticket)?;
            // Others from its source may have failed while it waited.
            let rank = self.failures.rank(&check.source, now);
            if rank > known_rank && !is_for_oldest {
                self.put(ticket, rank, check);
            } else if self.running.insert(check.credentials) {
                self.turns += 1;
                return Some(Turn { ticket, check });
            }
        }
    }

    /// Answers all attempts that have the turn's credentials.
    pub fn finish(
        &mut self,
        turn: Turn<W>,
        verdict: Result<T, Violation>,
        cost: Duration,
        now: Instant,
    ) {
        let (Check { credentials, source, .. }, has_failed) =
            (turn.check, verdict.as_ref().err() == Some(&WRONG_PASSWORD));
        self.running.remove(&credentials);
        // It counts even if its client has gone.
        let of_turn = has_failed.then(|| self.failures.count_costly(&source, cost, now));
        let same = (credentials, Ticket::MIN)..=(credentials, Ticket::MAX);
        let listeners = Vec::from_iter(self.listeners.extract_if(same, |_, _| true));
        for ((_, ticket), (source, sender)) in listeners {
            self.take(ticket);
            let not_before = match ticket == turn.ticket {
                true => of_turn,
                false => has_failed.then(|| self.failures.count(&source, now)),
            };
            _ = sender.send(Outcome { verdict: verdict.clone(), not_before });
        }
    }

    fn put(&mut self, ticket: Ticket, rank: Rank, check: Check<W>) {
        self.by_rank.insert((rank, Reverse(ticket)));
        self.waiting.insert(ticket, (rank, check));
    }

    fn take(&mut self, ticket: Ticket) -> Option<(Rank, Check<W>)> {
        let (rank, check) = self.waiting.remove(&ticket)?;
        self.by_rank.remove(&(rank, Reverse(ticket)));
        Some((rank, check))
    }
}

#[cfg(test)]
mod tests {
    use super::super::fingerprint::fingerprint;
    use super::*;

    /// An attempt is written `ADDRESS USER CLIENT_ID PASSWORD`.
    fn check(text: &str) -> Check<String> {
        let [address, user, client_id, password] = text.split(' ').collect::<Vec<_>>()[..] else {
            panic!("{text}");
        };
        let source = Source::new([192, 0, 2, address.parse().unwrap()].into(), user, client_id);
        let credentials = fingerprint(&[user.as_bytes(), password.as_bytes()]);
        Check { credentials, source, work: text.into() }
    }

    fn join(line: &mut Line<String, ()>, text: &str) -> (Ticket, oneshot::Receiver<Outcome<()>>) {
        line.join(check(text), Instant::now())
    }

    /// Runs the next check. Only the password `right` passes.
    fn serve(line: &mut Line<String, ()>) -> Option<String> {
        let turn = line.next_turn(Instant::now())?;
        let text = turn.check.work.clone();
        let verdict = text.ends_with("right").then_some(()).ok_or(WRONG_PASSWORD);
        line.finish(turn, verdict, Duration::ZERO, Instant::now());
        Some(text)
    }

    #[test]
    fn whoever_has_failed_goes_behind_those_who_have_not() {
        for (failed, good) in [
            ("1 eve e", "1 ann a right"),
            ("1 ann e", "1 ann a right"),
            ("1 ann a", "2 ann a right"),
            ("1 eve NEW", "1 ann a right"),
            ("1 NEW e", "1 ann a right"),
            ("1 NEW NEW", "2 ann a right"),
        ] {
            let mut line = Line::new();
            join(&mut line, good);
            // They are newer, and none of them has failed when they join.
            for number in 0..100 {
                join(&mut line, &format!("{failed} NEW").replace("NEW", &number.to_string()));
            }
            assert_ne!(serve(&mut line).unwrap(), good);
            assert_eq!(serve(&mut line).unwrap(), good, "behind {failed}");
        }
    }

    #[test]
    fn a_newcomer_passes_a_crowd_that_looks_like_it() {
        let mut line = Line::new();
        for number in 0..500 {
            join(&mut line, &format!("1 {number} {number} wrong"));
        }
        serve(&mut line);
        join(&mut line, "1 ann a right");
        assert_eq!(serve(&mut line).unwrap(), "1 ann a right");
    }

    #[test]
    fn endless_newcomers_do_not_lock_out_one_who_has_failed() {
        let mut line = Line::new();
        join(&mut line, "1 ann a wrong");
        serve(&mut line);
        let (_, mut answer) = join(&mut line, "1 ann a right");
        for number in 1..OLDEST_EVERY {
            assert!(answer.try_recv().is_err());
            join(&mut line, &format!("2 {number} {number} right"));
            serve(&mut line);
        }
        assert_eq!(answer.try_recv().unwrap().verdict, Ok(()));
    }

    #[test]
    fn the_same_credentials_share_a_check_that_outlasts_its_client() {
        let (mut line, now) = (Line::new(), Instant::now());
        let (_, mut earlier) = join(&mut line, "1 ann a right");
        let (gone, _) = join(&mut line, "2 ann b right");
        let turn = line.next_turn(now).unwrap();
        line.leave(turn.check.credentials, gone);
        let (_, mut later) = join(&mut line, "3 ann c right");
        assert!(line.next_turn(now).is_none());
        line.finish(turn, Ok(()), Duration::ZERO, now);
        assert!(earlier.try_recv().is_ok() && later.try_recv().is_ok());
        assert_eq!((line.listeners.len(), line.running.len()), (0, 0));
    }

    #[test]
    fn an_attempt_that_leaves_gets_no_turn_and_leaves_nothing_behind() {
        let mut line = Line::new();
        let (ticket, _) = join(&mut line, "1 ann a right");
        line.leave(check("1 ann a right").credentials, ticket);
        assert_eq!((line.listeners.len(), line.waiting.len(), line.by_rank.len()), (0, 0, 0));
        assert_eq!(serve(&mut line), None);
    }
}
