//! A persistent subscriber that acknowledges as the standard says, and records what it hands on.

use std::collections::HashSet;
use std::rc::Rc;
use std::time::Instant;

use super::checker::is_complete;
use super::session::{Event, Session};
use super::state::{LINGER, POLL, RunState};
use super::{Error, MessageId, Published, Received};
use crate::wire::{Ack, Packet, Publish, Subscribe};

pub struct Subscriber {
    state: Rc<RunState>,
    session: Session,
    online: bool,
    history: Received,
    /// QoS 2 packet ids that await PUBREL. A PUBLISH with one of them is a resend [MQTT-4.3.3-10].
    unreleased: HashSet<u16>,
    subscribed: bool,
}

impl Subscriber {
    pub async fn join(state: &Rc<RunState>, index: usize, online: bool) -> Result<Self, Error> {
        let mut session = Session::create(state, if online { "on" } else { "off" }, index).await?;
        let client = session.client().expect("a new session is connected");
        match client.subscribe(state.filter(), 2).await? {
            2 => {}
            granted => return Err(Error::Granted(granted)),
        }
        if !online {
            session.leave().await;
        }
        let history = Received { client_id: session.client_id.clone(), ..Received::default() };
        let (state, unreleased) = (state.clone(), HashSet::new());
        Ok(Self { state, session, online, history, unreleased, subscribed: true })
    }

    pub async fn run(mut self) -> Result<Received, Error> {
        let state = self.state.clone();
        loop {
            match state.published.get() {
                Some(published) => return self.drain(published).await,
                None if self.online => _ = self.step().await?,
                None => tokio::time::sleep(POLL).await,
            }
        }
    }

    /// Reads until it has every acknowledged message, or the broker has nothing more to say.
    async fn drain(mut self, published: &[Published]) -> Result<Received, Error> {
        // A broker that sends without end would otherwise keep the run from ending.
        let sent: usize = published.iter().map(|each| each.acknowledged.len()).sum();
        let flood = self.heard() + 10 * sent;
        let (mut advanced, mut quiet_since, mut checked) = (Instant::now(), Instant::now(), false);
        while self.heard() <= flood {
            match self.step().await? {
                Activity::Delivery => {
                    (advanced, quiet_since, checked) = (Instant::now(), Instant::now(), false);
                }
                Activity::Other => {
                    let id = &self.session.client_id;
                    self.state.check_recovery_time(advanced, || {
                        format!("{id} could not finish its queue")
                    })?;
                    quiet_since = Instant::now();
                }
                Activity::Silence if quiet_since.elapsed() >= self.state.options.patience => break,
                Activity::Silence if !checked && quiet_since.elapsed() >= LINGER => {
                    checked = true;
                    if is_complete(published, &self.history) {
                        break;
                    }
                }
                Activity::Silence => {}
            }
        }
        self.session.leave().await;
        // What is missing behind a flood may yet be stored, so it cannot be called lost.
        if self.heard() > flood && !is_complete(published, &self.history) {
            return Err(Error::Flood(self.history.client_id));
        }
        Ok(self.history)
    }

    fn heard(&self) -> usize {
        self.history.deliveries.len() + self.history.corrupt
    }

    async fn step(&mut self) -> Result<Activity, Error> {
        match self.session.next().await? {
            Event::Packet(Packet::Publish(publish)) => return Ok(self.receive(&publish)),
            Event::Packet(Packet::Pubrel(ack)) => {
                self.unreleased.remove(&ack.id);
                self.session.send(Packet::Pubcomp(Ack::new(ack.id)));
            }
            Event::Packet(Packet::Suback(_)) => self.subscribed = true,
            Event::Reconnected { resumed } => self.resume(resumed),
            Event::Packet(_) | Event::Offline => {}
            Event::Quiet => return Ok(Activity::Silence),
        }
        Ok(Activity::Other)
    }

    fn receive(&mut self, publish: &Publish) -> Activity {
        match publish.qos {
            0 => {}
            1 => self.session.send(Packet::Puback(Ack::new(publish.id))),
            _ => self.session.send(Packet::Pubrec(Ack::new(publish.id))),
        }
        let is_resend = publish.qos == 2 && !self.unreleased.insert(publish.id);
        // RETAIN marks a copy that subscribing again has brought, which is no delivery.
        if is_resend || publish.retain {
            return Activity::Other;
        }
        match MessageId::from_payload(&publish.payload) {
            Some(id) => self.history.deliveries.push(id),
            None => self.history.corrupt += 1,
        }
        Activity::Delivery
    }

    /// A resumed session is not subscribed again, since that would hide a lost subscription.
    fn resume(&mut self, resumed: bool) {
        if !resumed {
            self.unreleased.clear();
            self.subscribed = false;
        }
        if !self.subscribed {
            self.session.send(Subscribe::new(self.state.filter(), 2).id(1));
        }
    }
}

enum Activity {
    Delivery,
    /// Connected, and nothing came.
    Silence,
    Other,
}
