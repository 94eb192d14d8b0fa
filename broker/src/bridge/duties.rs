//! What a client has to do and a server has not. These run beside the connection, in its task.

use std::convert::Infallible;
use std::time::Duration;

use keelmq_protocol::{
    Packet, Position, Publish, Reason, RetainHandling, Subscribe, SubscriptionOptions, Unsubscribe,
    Violation,
};
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::backoff::Backoff;
use super::greeting::{Dialect, patience};
use super::status::State;
use super::suspicion::{Later, Suspicion, Treatment, quiet_time};
use super::{Link, plan};
use crate::connection::Handle;
use crate::worker::Client;

/// How long a link goes on after one side has had no room, for the rest to be acknowledged.
const FULL_GRACE: Duration = Duration::from_secs(2);

const UNANSWERED: Violation =
    Violation::new(Reason::UnspecifiedError, "the upstream has not answered a SUBSCRIBE");
const FULL_THERE: Violation =
    Violation::new(Reason::QuotaExceeded, "the upstream has no room; its messages stay queued");
const FULL_HERE: Violation = Violation::new(
    Reason::QuotaExceeded,
    "the disk or a queue here has no room; incoming messages stay with the upstream",
);

/// How the upstream's subscriptions have to change.
pub struct Subscribing {
    /// `None` if it is certain to have them. Asking again makes MQTT 3 resend all that is retained.
    pub retain_handling: Option<RetainHandling>,
    pub obsolete: Vec<String>,
}

pub struct Duties<'a> {
    pub link: &'a Link,
    pub client: Handle,
    pub suspicion: &'a Suspicion,
}

impl Duties<'_> {
    /// To end the link, it dismisses the connection.
    pub async fn run(
        &self,
        subscribing: Subscribing,
        interruption: impl Future<Output = Violation>,
    ) -> Infallible {
        let interrupt = async {
            let why = interruption.await;
            self.client.with(|it| it.dismiss(why));
        };
        let begin = self.begin(subscribing);
        tokio::join!(self.ping(), begin, self.pace(), self.retry(), self.count(), interrupt).0
    }

    /// The queue waits for the SUBACKs, so that no answer to its messages can be missed.
    async fn begin(&self, subscribing: Subscribing) {
        let Self { link, client, .. } = self;
        self.subscribe(subscribing);
        let is_answered = || link.unanswered.borrow().is_empty();
        // The answers may be behind a message that takes minutes to arrive, but so is any PINGRESP.
        client.until(|_| is_answered() || link.has_answered_ping.get()).await;
        if timeout(patience(&link.plan), client.until(|_| is_answered())).await.is_err() {
            return client.with(|it| it.dismiss(UNANSWERED));
        }
        self.announce();
        client.with(|it| it.outbound.release_out_of_turn());
        if let Treatment::Try(suspect) = link.treatment {
            self.try_alone(suspect).await;
        }
        self.open(u16::MAX);
    }

    /// The wait between two tries passes on the link, so that incoming messages go on meanwhile.
    async fn try_alone(&self, suspect: Position) {
        let Self { link, client, suspicion } = self;
        let delay = Backoff::after(suspicion.failures()).next(&link.plan.config);
        if suspicion.needs_later() {
            self.try_later(delay).await;
        } else {
            sleep(delay).await;
        }
        sleep(quiet_time(link.agreement.round_trip)).await;
        // The window grows slowly, since the culprit may be any of those that were in flight.
        let mut window = 1;
        while window <= link.agreement.window.into() {
            self.open(window as u16);
            client.until(|it| it.outbound.window.start().0 >= suspect.0 + window).await;
            self.clear_problem();
            window *= 2;
        }
    }

    /// Sends a message from behind the suspect, if there is one or one comes within `wait`.
    async fn try_later(&self, wait: Duration) {
        let Self { link, client, suspicion } = self;
        let choose = |it: &Client| {
            suspicion.choose_later(
                it.outbound.window.waiting().map(|(at, stage, it)| (at, stage, &it.0)),
            )
        };
        client.look_ahead().await;
        _ = timeout(wait, client.until(|it| choose(it).is_some())).await;
        let Some(later @ Later { position, .. }) = client.with(|it| choose(it)) else { return };
        link.later.replace(Some(later));
        client.with(|it| it.outbound.send_out_of_turn(position));
        client.until(|it| !it.outbound.is_in_flight(position)).await;
    }

    fn clear_problem(&self) {
        self.link.status.tally().problem.take_if(|_| !self.link.lacks_subscription.get());
    }

    /// One filter in each packet, since some brokers take only a few.
    fn subscribe(&self, Subscribing { retain_handling, obsolete }: Subscribing) {
        self.client.with(|client| {
            let mut unused = client.outbound.window.end();
            let mut id_for = |filter: &str| {
                unused = unused.next();
                self.link.unanswered.borrow_mut().insert(unused.packet_id(), filter.into());
                unused.packet_id()
            };
            for filter in &obsolete {
                let (id, filters) = (id_for(filter), vec![&**filter]);
                client.outbound.reply(&Packet::Unsubscribe(Unsubscribe { id, filters }));
            }
            let Some(retain_handling) = retain_handling else { return };
            for (filter, qos) in self.link.plan.incoming.filters() {
                let options = SubscriptionOptions { retain_handling, ..plan::options(qos) };
                let (id, filters) = (id_for(filter), vec![(filter, options)]);
                let subscribe = Subscribe { id, subscription_id: None, filters };
                client.outbound.reply(&Packet::Subscribe(subscribe));
            }
        });
    }

    fn announce(&self) {
        let Link { plan, status, agreement, .. } = self.link;
        status.enter(State::Connected(agreement.dialect.version()), &agreement.url);
        status.tally().connects += 1;
        // While the upstream keeps hanging up, a new link is no news and solves no problem.
        if self.suspicion.failures() == 0 || matches!(self.link.treatment, Treatment::SetAside(_)) {
            self.clear_problem();
            self.log_link();
        }
        self.client.publish(&plan.state("1"));
        if let Some(topic) = &agreement.state_topic {
            let state = Publish { topic, payload: b"1", retain: true, ..Publish::default() };
            self.client.with(|it| it.outbound.reply(&Packet::Publish(state)));
        }
    }

    fn log_link(&self) {
        let Link { plan, status, agreement, .. } = self.link;
        let (bridge, version) = (&*status.name, agreement.dialect.version());
        let (url, window) = (agreement.url.to_string(), agreement.window);
        tracing::info!(bridge, url, %version, window, "the link is up");
        if plan.outgoing.filters().values().any(|qos| *qos > agreement.max_qos) {
            let qos = agreement.max_qos as u8;
            tracing::warn!(bridge, qos, "the upstream takes only a lower QoS");
        }
        if agreement.dialect == Dialect::V311 && !plan.incoming.filters().is_empty() {
            tracing::warn!(bridge, "the upstream knows no bridges, and may echo what it is sent");
        }
    }

    fn open(&self, window: u16) {
        let Self { link, client, .. } = self;
        link.opened_at.update(|at| at.or(Some(Instant::now())));
        client.with(|it| {
            it.outbound.window.set_limit(window.min(link.agreement.window));
            if it.dismissal.is_none() && !link.is_pushed_back.get() {
                it.outbound.open();
            }
        });
    }

    /// Also while it sends: only an answer shows that the link is not half open.
    async fn ping(&self) -> Infallible {
        loop {
            sleep(Duration::from_secs(self.link.agreement.keep_alive_secs.into())).await;
            self.client.with(|it| it.outbound.reply(&Packet::PingReq));
        }
    }

    async fn pace(&self) {
        loop {
            self.client.until(|_| self.link.is_paused()).await;
            sleep_until(self.link.paused_until.get().unwrap_or_else(Instant::now)).await;
            self.link.paused_until.set(None);
            self.client.with(|it| it.outbound.transmit());
        }
    }

    /// MQTT sends a message again only on a new connection (MQTT-4.4.0-1).
    async fn retry(&self) {
        self.client.until(|it| it.is_muted || self.link.is_pushed_back.get()).await;
        sleep(FULL_GRACE).await;
        self.client.with(|it| it.dismiss(if it.is_muted { FULL_HERE } else { FULL_THERE }));
    }

    /// Shows the drops of the connection in the bridge's status.
    async fn count(&self) {
        let (before, mut known) = (self.link.status.tally().drops.clone(), 0);
        loop {
            self.client.until(|it| it.outbound.drops.total() > known).await;
            let mut drops = self.client.with(|it| it.outbound.drops.clone());
            known = drops.total();
            drops.add_all(&before);
            self.link.status.tally().drops = drops;
        }
    }
}
