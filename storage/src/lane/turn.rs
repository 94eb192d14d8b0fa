//! One turn of a lane: it takes what has been posted, lets its shards act on it, and sends off what
//! comes of that.

use std::task::Waker;
use std::time::Duration;

use super::checkpoints::CheckpointSchedule;
use super::context::LaneContext;
use super::replication::Replication;
use crate::error::StoreError;
use crate::ids::{ShardId, ShardSet};
use crate::notice::NoticeSink;
use crate::replica::WillPacer;
use crate::request::Events;
use crate::store::LaneInput;
use crate::time::{ClockReading, Timestamp};

/// How often in one turn the shards may act on what they have sent each other. A job takes four
/// rounds from one member's acknowledgement to the next member's queue, and back.
const MAX_ROUNDS: usize = 6;

const HOUSEKEEPING_INTERVAL: Duration = Duration::from_secs(1);

/// How often a shard whose wills have to wait asks again.
const PACING_INTERVAL: Duration = Duration::from_millis(1);

/// After an error it must be dropped. What it has not answered may or may not be stored.
pub struct Lane<R> {
    context: LaneContext,
    replication: R,
    checkpoints: CheckpointSchedule,
    will_pacer: WillPacer,
    /// The shards that have a deadline, and by shard when that is.
    timed: ShardSet,
    deadlines: [Timestamp; 64],
    next_housekeeping: Timestamp,
    /// How much the journal had written at the last housekeeping.
    written_bytes: u64,
    /// While the node starts or stops, nothing is proposed by the clock.
    is_settling: bool,
    /// Kept only for its capacity.
    inputs: Vec<LaneInput>,
}

impl<R: Replication> Lane<R> {
    pub fn new(context: LaneContext, replication: R) -> Self {
        Self {
            checkpoints: CheckpointSchedule::new(&context),
            will_pacer: WillPacer::default(),
            timed: ShardSet::default(),
            deadlines: [Timestamp::default(); 64],
            next_housekeeping: context.time.now,
            written_bytes: 0,
            is_settling: false,
            inputs: Vec::new(),
            context,
            replication,
        }
    }

    /// `waker` is woken when the lane needs a turn sooner than [`Self::step`] has said.
    pub fn set_waker(&mut self, waker: &Waker) {
        let LaneContext { store, index, .. } = &self.context;
        store.inbox(*index).set_waker(waker);
        store.storage().checkpoints.watch(waker);
        self.replication.set_waker(waker);
        self.context.waker = waker.clone();
    }

    pub fn replication(&mut self) -> &mut R {
        &mut self.replication
    }

    /// Does what is due, and returns how long the lane can wait if nothing wakes it.
    pub fn step(&mut self, time: ClockReading, uptime: Duration) -> Result<Duration, StoreError> {
        (self.context.time, self.context.uptime) = (time, uptime);
        (self.will_pacer.uptime, self.will_pacer.is_off) = (uptime, self.is_settling);
        self.checkpoints.release(&mut self.replication, &self.context);

        self.take_inputs()?;
        let mut is_housekeeping = self.run_housekeeping()?;
        let is_low = is_housekeeping && self.context.store.storage().disk.is_low_on_space();
        let due = self.timed.iter().filter(|shard| self.deadlines[shard.index()] <= time.now);
        self.context.changed.extend(due.collect());

        let (mut touched, mut has_more) = (ShardSet::default(), true);
        for _ in 0..MAX_ROUNDS {
            self.replication.advance(&mut self.context)?;
            // The proposer must hear of a cut before it forwards what came after that.
            self.notify_proposer();
            let changed = std::mem::take(&mut self.context.changed);
            for shard in changed.iter() {
                self.poll_replica(shard, !touched.contains(shard), is_housekeeping)?;
            }
            touched.extend(changed);
            (is_housekeeping, has_more) = (false, self.run_proposer());
            if !has_more {
                break;
            }
        }
        self.checkpoints.run(touched, is_low, &mut self.replication, &self.context);
        let wait = self.replication.end_turn(&mut self.context);
        self.post_to_others();
        let deadlines = self.timed.iter().map(|shard| self.deadlines[shard.index()]);
        let wake_at = deadlines.fold(self.next_housekeeping, Timestamp::min);
        Ok(if has_more { Duration::ZERO } else { wait.min(wake_at.since(time.now)) })
    }

    fn take_inputs(&mut self) -> Result<(), StoreError> {
        let mut inputs = std::mem::take(&mut self.inputs);
        self.context.store.inbox(self.context.index).take(&mut inputs);
        self.replication.begin_turn(&mut self.context)?;
        self.run_proposer();
        inputs.drain(..).for_each(|input| self.on_input(input));
        self.inputs = inputs;
        Ok(())
    }

    #[inline]
    fn on_input(&mut self, input: LaneInput) {
        let lane = &mut self.context;
        match input {
            LaneInput::Shard(from, shard, request) => {
                if Some(from.incarnation()) == lane.incarnation() {
                    self.replication.submit(from, shard, request, lane);
                }
            }
            LaneInput::Proposer(mail) => lane.client.receive(mail, lane.time.now),
            LaneInput::Declare(declaration, done) => {
                lane.declaration = declaration;
                lane.declare(lane.shards, Some(&done));
            }
        }
    }

    /// Does the work that no request asks for, about once a second. Returns whether it did.
    fn run_housekeeping(&mut self) -> Result<bool, StoreError> {
        let (now, lane) = (self.context.time.now, &mut self.context);
        // A cluster may set the clock back.
        let is_early = now < self.next_housekeeping
            && self.next_housekeeping <= now.after(HOUSEKEEPING_INTERVAL);
        if is_early || self.is_settling {
            return Ok(false);
        }
        // Each run sweeps a bounded amount, and the next follows at once while there is more.
        let (storage, mut has_more) = (lane.store.storage(), false);
        for shard in lane.shards.iter().filter(|_| !storage.is_congested()) {
            has_more |= self.replication.replica(shard).sweep()?;
        }
        self.next_housekeeping = if has_more { now } else { now.after(HOUSEKEEPING_INTERVAL) };
        lane.changed.extend(lane.shards);
        if lane.index == 0 && !has_more {
            storage.journal.follow_wall_clock(lane.time);
            let written_bytes = storage.journal.written_bytes();
            storage
                .checkpoints
                .tidy(std::mem::replace(&mut self.written_bytes, written_bytes) == written_bytes);
        }
        Ok(true)
    }

    /// Lets a shard propose what it has to. It gets one `Tick` in a turn, when this `is_first`, so
    /// that the slices of a long job leave room for what is posted meanwhile.
    fn poll_replica(
        &mut self,
        shard: ShardId,
        is_first: bool,
        is_housekeeping: bool,
    ) -> Result<(), StoreError> {
        let may_forward = self.replication.may_forward(shard);
        let LaneContext { store, time, client, outgoing, .. } = &mut self.context;
        self.timed.remove(shard);
        let Some(proposer) = client.proposer() else { return Ok(()) };
        let (replica, mut sink) = self.replication.with_sink(shard, outgoing);
        if self.is_settling {
            replica.propose_unfinished(proposer);
        } else if is_first {
            replica.propose_due(proposer, time.now, is_housekeeping)?;
        }
        if is_housekeeping {
            replica.report_overflows(&mut store.overflow_log(), time.now);
            replica.retry_deferred(time.now, &mut sink);
        }
        let is_paced = may_forward && replica.forward(proposer, store.host(), &mut self.will_pacer);
        replica.tell_of_growth(is_housekeeping, &mut sink);
        let paced_until = is_paced.then(|| time.now.after(PACING_INTERVAL));
        let deadline = replica.deadline().into_iter().chain(paced_until).min();
        if let Some(deadline) = deadline.filter(|_| !self.is_settling) {
            self.timed.insert(shard);
            self.deadlines[shard.index()] = deadline;
        }
        Ok(())
    }

    fn notify_proposer(&mut self) {
        let LaneContext { client, outgoing, index, .. } = &mut self.context;
        outgoing.take_for_lane(*index).into_iter().for_each(|input| client.on_input(input));
    }

    /// Gives the lane's proposer its notices, and takes what that has for the lane's own shards.
    /// Returns whether there was anything.
    fn run_proposer(&mut self) -> bool {
        let (index, mut was_busy) = (self.context.index, false);
        loop {
            self.notify_proposer();
            let unposted = self.context.client.collect();
            let (own, done) = (
                std::mem::take(&mut unposted.for_lanes[index]),
                std::mem::take(&mut unposted.done),
            );
            if own.is_empty() && done.is_empty() {
                return was_busy;
            }
            was_busy = true;
            own.into_iter().for_each(|input| self.on_input(input));
            let LaneContext { client, outgoing, changed, .. } = &mut self.context;
            let Some(proposer) = client.proposer() else { return was_busy };
            for (shard, task) in done {
                let (replica, mut sink) = self.replication.with_sink(shard, outgoing);
                replica
                    .on_done(task, proposer)
                    .into_iter()
                    .for_each(|(to, notice)| sink.send(to, notice));
                changed.insert(shard);
            }
        }
    }

    /// This comes last in a turn. What other lanes do in answer is then behind this turn's records
    /// and notices.
    fn post_to_others(&mut self) {
        let lane = &mut self.context;
        if let Some(incarnation) = lane.incarnation() {
            lane.outgoing.take_for_lanes().post(&lane.store, incarnation);
        }
        lane.client.post();
        // Some notices go to all proposers, and only those of the workers have a use for them.
        lane.client.take_events(&mut Events::default());
    }

    fn is_settled(&self) -> bool {
        self.replication.is_settled()
            && self.context.changed.is_empty()
            && self.context.store.inbox(self.context.index).is_empty()
    }
}

/// Runs all lanes of a node on this thread, until they have nothing left to tell each other.
pub(super) fn settle<R: Replication>(
    lanes: &mut [Lane<R>],
    time: ClockReading,
    uptime: Duration,
) -> Result<(), StoreError> {
    let storage = lanes[0].context.store.storage().clone();
    loop {
        for lane in lanes.iter_mut() {
            lane.is_settling = true;
            lane.step(time, uptime)?;
        }
        storage.journal.flush()?;
        storage.checkpoints.flush()?;
        if lanes.iter().all(Lane::is_settled) {
            lanes.iter_mut().for_each(|lane| lane.is_settling = false);
            return Ok(());
        }
    }
}

/// Commits all that has been submitted and checkpoints it, so that the next start is quick. Nothing
/// else may be running the lanes.
pub fn wind_down<R: Replication>(
    lanes: &mut [Lane<R>],
    time: ClockReading,
    uptime: Duration,
) -> Result<(), StoreError> {
    settle(lanes, time, uptime)?;
    for Lane { context, replication, checkpoints, .. } in lanes {
        checkpoints.run(context.shards, true, replication, context);
        context.store.storage().checkpoints.flush()?;
        checkpoints.release(replication, context);
    }
    Ok(())
}
