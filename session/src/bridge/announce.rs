//! Says that a link is up: in the status, in the log, and on the state topics of both sides.

use keelmq_protocol::{Packet, Publish, QoS};
use keelmq_storage::ids::ConnectionId;

use crate::link::{Dialect, Link, State};
use crate::worker::Worker;

const PER_SECOND: &str = "/s";

/// The upstream has accepted a link, which does not yet show that it takes messages.
pub(super) fn stalled(link: &Link, worker: &Worker) {
    enter(link, State::Stalled(link.agreement.dialect.version()), worker);
}

pub(super) fn up(link: &Link, id: ConnectionId, worker: &mut Worker) {
    enter(link, State::Connected(link.agreement.dialect.version()), worker);
    publish_up_here(link, id, worker);
    if let Some(topic) = &link.remote_state_topic {
        let retain = link.agreement.retains_state;
        let state = Publish { topic, payload: b"1", retain, ..Publish::default() };
        worker.clients.own(id).outbound.reply(&Packet::Publish(state));
    }
}

pub(super) fn publish_up_here(link: &Link, id: ConnectionId, worker: &mut Worker) {
    worker.publish_unanswered(id, &link.plan.state_message(true));
    if let Some(topic) = &link.local_state_topic {
        worker.publish_unanswered(id, &link.plan.state_message_on(topic, true));
    }
}

pub(super) fn log(Link { plan, agreement, .. }: &Link) {
    let (bridge, version) = (&*plan.name, agreement.dialect.version());
    let (url, window) = (&*plan.urls[agreement.url], agreement.window);
    tracing::info!(bridge, url, %version, window, "the link is up");
    if agreement.dialect == Dialect::V311 && !plan.incoming.filters().is_empty() {
        tracing::warn!(bridge, "the upstream knows no bridges, and may echo what it is sent");
    }
}

/// Shows in the status how the link differs from the config, and logs what is new in that.
pub(super) fn adaptations(link: &Link) {
    let Link { plan, agreement, status, .. } = link;
    let filters =
        plan.outgoing.filters().into_values().chain(plan.incoming.filters().into_values());
    let lowers_qos = filters.max().unwrap_or(QoS::AtMostOnce) > agreement.max_qos;
    let is_clean = agreement.is_clean && plan.clean_session != Some(true);
    let clears_retain = plan.forward_retain && !agreement.takes_retained;
    let lacks_will = plan.remote_state_topic.is_some() && link.remote_state_topic.is_none();
    let clears_state_retain =
        link.remote_state_topic.is_some() && agreement.takes_retained && !agreement.retains_state;
    let (qos, rate) = (agreement.max_qos as u8, link.pace.borrow().estimate.rate());
    let all = [
        (lowers_qos, format!("QoS {qos}"), "takes only a lower QoS"),
        (is_clean, "clean session".into(), "keeps no session, so it queues nothing for the bridge"),
        (clears_retain, "no retain".into(), "takes no retained messages, so the flag is cleared"),
        (lacks_will, "no will".into(), "refuses a will or its topic; remote_state_topic is unused"),
        (clears_state_retain, "state not retained".into(), "takes no retained remote_state_topic"),
        (
            agreement.refuses_broker_id,
            "no broker id".into(),
            "refuses a CONNECT with user properties, so it is not asked whether it is a KeelMQ",
        ),
        (
            rate.is_some(),
            format!("{}{PER_SECOND}", rate.unwrap_or(0)),
            "limits the rate of messages",
        ),
    ];
    let earlier = std::mem::take(&mut status.report().adapted);
    for (_, adapted, why) in all.into_iter().filter(|(applies, ..)| *applies) {
        if !earlier.contains(&adapted) {
            tracing::warn!(bridge = plan.name, adapted, "the upstream {why}");
        }
        status.report().adapted.push(adapted);
    }
}

/// The rate that the link has begun with has been raised, or is no limit any more.
pub(super) fn new_rate(link: &Link, rate: Option<u64>) {
    let adapted = &mut link.status.report().adapted;
    adapted.retain(|it| !it.ends_with(PER_SECOND));
    adapted.extend(rate.map(|rate| format!("{rate}{PER_SECOND}")));
}

fn enter(Link { plan, status, agreement, .. }: &Link, state: State, worker: &Worker) {
    status.enter(state, &plan.urls[agreement.url], worker.now.uptime);
}
