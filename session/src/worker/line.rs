//! A queue of connections that have costly work to do, in which cheap work need not wait for dear.

use std::collections::BTreeMap;
use std::rc::{Rc, Weak};
use std::task::Waker;

/// A connection is due once the others have done as much work as it brings. So cheap work goes
/// first, and dear work is not put off for ever.
#[derive(Default)]
pub(super) struct Line {
    waiting: BTreeMap<Rank, Weak<Waker>>,
    /// All the work that has begun.
    begun: u64,
    arrivals: u64,
    /// The last that was woken as the first.
    called: Rank,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Rank {
    due: u64,
    arrival: u64,
}

/// A connection is in a line until it drops this.
pub(super) struct Place {
    rank: Rank,
    _waker: Rc<Waker>,
}

impl Line {
    pub(super) fn join(&mut self, work: usize, waker: &Waker) -> Place {
        self.arrivals += 1;
        let rank = Rank { due: self.begun + work as u64, arrival: self.arrivals };
        let _waker = Rc::new(waker.clone());
        self.waiting.insert(rank, Rc::downgrade(&_waker));
        Place { rank, _waker }
    }

    #[inline]
    pub(super) fn count_begun(&mut self, work: usize) {
        self.begun += work as u64;
    }

    pub(super) fn is_first(&mut self, place: &Place) -> bool {
        self.first().is_some_and(|(rank, _)| rank == place.rank)
    }

    #[inline]
    pub(super) fn is_empty(&mut self) -> bool {
        self.waiting.is_empty() || self.first().is_none()
    }

    /// Wakes the first if it `may_begin`, or has not been the first before.
    pub(super) fn call_first(&mut self, may_begin: bool) {
        if let Some((rank, waker)) = self.first()
            && (std::mem::replace(&mut self.called, rank) != rank || may_begin)
        {
            waker.wake_by_ref();
        }
    }

    fn first(&mut self) -> Option<(Rank, Rc<Waker>)> {
        loop {
            let first = self.waiting.first_entry()?;
            match first.get().upgrade() {
                Some(waker) => return Some((*first.key(), waker)),
                None => first.remove(),
            };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cheap_work_goes_first_but_only_for_as_much_as_the_dear_work_costs() {
        let (mut line, mut passed) = (Line::default(), 0);
        let dear = line.join(1000, Waker::noop());
        while let cheap = line.join(100, Waker::noop())
            && line.is_first(&cheap)
        {
            line.count_begun(100);
            passed += 1;
        }
        assert_eq!((passed, line.is_first(&dear)), (9, true));
    }
}
