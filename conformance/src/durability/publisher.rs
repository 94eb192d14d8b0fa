//! A publisher that keeps its window full and finishes its handshakes across reconnections.

use std::collections::VecDeque;
use std::rc::Rc;
use std::time::Instant;

use super::session::{Event, Session};
use super::state::RunState;
use super::{Error, MessageId, Published};
use crate::wire::{Ack, Packet, Publish};

/// Rare enough that a resend seldom covers up a retained update which a crash has lost.
const RETAIN_EVERY: usize = 50;

pub struct Publisher {
    state: Rc<RunState>,
    session: Session,
    index: usize,
    history: Published,
    /// In publish order.
    inflight: VecDeque<Inflight>,
    last_id: u16,
    reconnections: usize,
}

struct Inflight {
    sequence: usize,
    publish: Publish,
    /// PUBREC has come, so the PUBLISH may never be sent again [MQTT-4.3.3-6].
    released: bool,
}

impl Publisher {
    pub async fn join(state: &Rc<RunState>, index: usize) -> Result<Self, Error> {
        Ok(Self {
            state: state.clone(),
            session: Session::create(state, "pub", index).await?,
            index,
            history: Published { qos: 1 + (index % 2) as u8, ..Published::default() },
            inflight: VecDeque::new(),
            last_id: 0,
            reconnections: 0,
        })
    }

    pub async fn run(mut self) -> Result<Published, Error> {
        let start = Instant::now();
        while self.state.publishing.get() {
            let rate = self.state.options.rate.map_or(f64::MAX, |rate| rate.get().into());
            let due = (start.elapsed().as_secs_f64() * rate) as usize;
            while self.history.acknowledged.len() < due && self.inflight.len() < self.window() {
                self.publish();
            }
            self.step().await?;
        }
        let stopped = Instant::now();
        while !self.inflight.is_empty() {
            self.step().await?;
            let (id, open) = (&self.session.client_id, self.inflight.len());
            self.state.check_recovery_time(stopped, || {
                format!("{id} could not finish {open} handshakes")
            })?;
        }
        self.session.leave().await;
        Ok(self.history)
    }

    fn window(&mut self) -> usize {
        let Some(client) = self.session.client() else { return 0 };
        let receive_maximum = client.connack.properties.receive_maximum().unwrap_or(u16::MAX);
        self.state.options.window.get().min(receive_maximum).into()
    }

    fn publish(&mut self) {
        let sequence = self.history.acknowledged.len();
        self.history.acknowledged.push(false);
        // A new topic after each fault keeps later retained updates from covering up a lost one.
        let era = self.reconnections + self.state.faults_done.get();
        let topic = format!("{}/{}/{era}", self.state.name, self.index);
        let payload = MessageId { publisher: self.index, sequence }.payload();
        let mut publish = Publish::new(topic, payload).qos(self.history.qos).id(self.free_id());
        publish.retain = sequence.is_multiple_of(RETAIN_EVERY);
        self.session.send(publish.clone());
        self.inflight.push_back(Inflight { sequence, publish, released: false });
    }

    fn free_id(&mut self) -> u16 {
        loop {
            self.last_id = self.last_id.checked_add(1).unwrap_or(1);
            if self.position(self.last_id).is_none() {
                return self.last_id;
            }
        }
    }

    async fn step(&mut self) -> Result<(), Error> {
        match self.session.next().await? {
            Event::Packet(Packet::Puback(ack) | Packet::Pubrec(ack)) => self.answered(&ack),
            Event::Packet(Packet::Pubcomp(ack)) => {
                self.inflight.retain(|each| !(each.released && each.publish.id == ack.id));
            }
            Event::Reconnected { resumed } => self.resume(resumed),
            Event::Packet(_) | Event::Quiet | Event::Offline => {}
        }
        Ok(())
    }

    fn answered(&mut self, ack: &Ack) {
        let Some(position) = self.position(ack.id) else { return };
        let Inflight { sequence, publish, released } = &mut self.inflight[position];
        if ack.reason >= 0x80 {
            self.session.note(format!("a message was refused with reason {:#04x}", ack.reason));
            self.inflight.remove(position);
            return;
        }
        self.history.acknowledged[*sequence] = true;
        self.state.served[self.index].set(true);
        if publish.retain {
            let newest = self.history.retained.entry(publish.topic.clone()).or_default();
            *newest = (*newest).max(*sequence);
        }
        if publish.qos == 2 {
            *released = true;
            self.session.send(Packet::Pubrel(Ack::new(ack.id)));
        } else {
            self.inflight.remove(position);
        }
    }

    /// Resends in order [MQTT-4.4.0-1], or forgets a session that the broker has forgotten: a resend
    /// would then be a new message, and its duplicate our own fault [MQTT-3.2.2-5].
    fn resume(&mut self, resumed: bool) {
        self.reconnections += 1;
        if !resumed {
            self.inflight.clear();
        }
        for Inflight { publish, released, .. } in &self.inflight {
            let release = released.then(|| Packet::Pubrel(Ack::new(publish.id)));
            self.session.send(release.unwrap_or_else(|| publish.clone().dup().into()));
        }
    }

    fn position(&self, id: u16) -> Option<usize> {
        self.inflight.iter().position(|each| each.publish.id == id)
    }
}
