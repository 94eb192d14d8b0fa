//! Makes the bridge's subscriptions on the upstream those of its plan.

use foldhash::HashMap;
use keelmq_protocol::{
    Packet, PacketId, QoS, Reason, RetainHandling, SubAck, Subscribe, SubscriptionOptions,
    Unsubscribe,
};

use crate::link::{Link, Unanswered, bridge_options, quote};
use crate::outbound::Outbound;

/// AWS IoT Core takes no more in one packet.
const MAX_FILTERS_IN_PACKET: usize = 8;

/// Filters share a packet only if there are more than this. Azure Event Grid takes five packets in
/// a second, and one is left for an UNSUBSCRIBE.
const USUAL_PACKETS: usize = 4;

/// What a packet takes at most, apart from its filters, and what each adds to its own length.
const HEADER_BYTES: usize = 8;
const FILTER_BYTES: usize = 3;

/// How the bridge's subscriptions on the upstream have to change.
#[derive(Default)]
pub(super) struct RemoteFilters {
    /// `None` if the upstream is certain to have them. Over MQTT 3, subscribing again would make it
    /// resend all its retained messages.
    pub(super) retain_handling: Option<RetainHandling>,
    pub(super) obsolete: Vec<String>,
}

pub(super) struct Subscribing {
    /// `None` once its packets are sent.
    change: Option<RemoteFilters>,
    /// The packets that have had no answer, with the filters of each SUBSCRIBE.
    unanswered: HashMap<PacketId, Vec<(String, QoS)>>,
    pub(super) is_refused: bool,
}

impl Subscribing {
    pub(super) fn new(change: RemoteFilters) -> Self {
        Self { change: Some(change), unanswered: HashMap::default(), is_refused: false }
    }

    pub(super) fn send(&mut self, link: &Link, outbound: &mut Outbound) {
        let RemoteFilters { retain_handling, obsolete } = self.change.take().unwrap_or_default();
        let mut unused = outbound.window.end();
        let mut id_for = |filters| {
            unused = unused.next();
            self.unanswered.insert(unused.packet_id(), filters);
            unused.packet_id()
        };
        let obsolete = Vec::from_iter(obsolete.iter().map(String::as_str));
        for filters in batches(&obsolete, 1, link) {
            let (id, filters) = (id_for(Vec::new()), filters.to_vec());
            outbound.reply(&Packet::Unsubscribe(Unsubscribe { id, filters }));
        }
        let Some(retain_handling) = retain_handling else { return };
        let wanted = link.plan.incoming.filters();
        let qos = |filter: &str| wanted[filter].min(link.agreement.max_qos);
        let options = |it| SubscriptionOptions { retain_handling, ..bridge_options(qos(it)) };
        let all = Vec::from_iter(wanted.keys().copied());
        for filters in batches(&all, USUAL_PACKETS, link) {
            let id = id_for(filters.iter().map(|it| (it.to_string(), qos(it))).collect());
            let filters = filters.iter().map(|it| (*it, options(*it))).collect();
            outbound.reply(&Packet::Subscribe(Subscribe { id, subscription_id: None, filters }));
        }
    }

    /// Whether every packet has been sent, and has had its answer.
    pub(super) fn is_done(&self) -> bool {
        self.change.is_none() && self.unanswered.is_empty()
    }

    pub(super) fn unanswered(&self) -> Option<Unanswered> {
        let has_qos2 = self.unanswered.values().flatten().any(|(_, qos)| *qos == QoS::ExactlyOnce);
        let packets = self.unanswered.len();
        (packets > 0).then_some(Unanswered::Filters { packets, has_qos2 })
    }

    pub(super) fn on_unsuback(&mut self, id: PacketId) {
        self.unanswered.remove(&id);
    }

    pub(super) fn on_suback(&mut self, ack: &SubAck<'_>, link: &Link) {
        let filters = self.unanswered.remove(&ack.id).unwrap_or_default();
        for ((filter, asked), &reason) in filters.iter().zip(&ack.reasons) {
            link.note_taken(|taken| taken.qos2 |= reason == Reason::GrantedQoS2);
            if reason.is_error() {
                self.is_refused = true;
                let why = quote(reason, ack.reason_string);
                let problem = format!("the upstream refuses {filter:?}: {why}");
                link.status.set_problem("the link lacks a subscription", problem);
            } else if reason.code() < *asked as u8 {
                let (bridge, qos) = (&*link.plan.name, reason.code());
                tracing::warn!(bridge, filter, qos, "the upstream grants a lower QoS");
            }
        }
    }
}

/// Spreads `filters` over this many `packets`, or over more if those would be too large.
fn batches<'a>(
    filters: &'a [&'a str],
    packets: usize,
    link: &Link,
) -> impl Iterator<Item = &'a [&'a str]> + use<'a> {
    let longest = filters.iter().map(|it| it.len()).max().unwrap_or(0) + FILTER_BYTES;
    let fitting = (link.agreement.max_packet_size as usize).saturating_sub(HEADER_BYTES) / longest;
    filters.chunks(filters.len().div_ceil(packets).min(fitting).clamp(1, MAX_FILTERS_IN_PACKET))
}
