//! Work queues and their dead letters, streams, and delayed messages.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::drops::Dropped;
use super::messages::StoredMessage;

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct QueuePage {
    pub queues: Vec<Queue>,
    pub next: Option<String>,
}

/// The sums over all filters of one group.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
pub struct Queue {
    pub group: String,
    /// Each has a backlog of its own.
    pub filters: Vec<String>,
    /// Whether it has a `[[queues]]` section, so that its backlogs outlive their members.
    pub declared: bool,
    /// The filters that have no member, and that no config names. These can be deleted.
    pub unused_filters: Vec<String>,
    /// `spread`, `sticky` or `single`. `null` if only dead letters are left of the group.
    pub dispatch: Option<String>,
    /// Whether it has a backlog. If not, its clean members take turns.
    pub durable: bool,
    /// Its subscriptions, and those of them that have a connection.
    pub members: u64,
    pub connected: u64,
    /// Up to 100 for each filter.
    pub member_list: Vec<QueueMember>,
    /// The messages that no member has acknowledged, those in flight included.
    pub depth: u64,
    pub bytes: u64,
    pub inflight: u64,
    /// Those that wait because no member may read them, or takes packets of their size.
    pub blocked: u64,
    pub oldest_age_seconds: Option<f64>,
    /// How often a message has come back unacknowledged, to be sent again.
    pub redeliveries: u64,
    /// How many dead letters it has made, and how many of those are listed.
    pub dead_lettered: u64,
    pub dead_letters: u64,
    /// Dead letters included.
    #[serde(flatten)]
    pub dropped: Dropped,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct QueueMember {
    pub client_id: String,
    pub filter: String,
    pub connected: bool,
    pub inflight: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Emptied {
    pub purged: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct DeadLetterPage {
    pub messages: Vec<DeadLetter>,
    pub next: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct DeadLetter {
    pub id: u64,
    /// The cause of its drop.
    pub reason: String,
    /// How often it was sent.
    pub count: u32,
    /// Since it was given up.
    pub age_seconds: f64,
    /// As it was published.
    #[serde(flatten)]
    pub message: StoredMessage,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Retried {
    pub retried: u64,
    /// Those that stay listed, because nothing would take them now.
    pub left: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Streams {
    pub streams: Vec<Stream>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Stream {
    pub name: String,
    /// `null` if it is in no node's config any more, and takes no new messages.
    pub filter: Option<String>,
    pub max_age_seconds: Option<f64>,
    pub max_bytes: Option<u64>,
    pub depth: u64,
    pub bytes: u64,
    pub oldest_age_seconds: Option<f64>,
    /// Its replaying subscriptions, connected or not.
    pub readers: u64,
    /// Up to 100 of them.
    pub reader_list: Vec<Reader>,
    /// The messages that were removed before a reader had them, summed over the readers.
    pub skipped: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Reader {
    pub client_id: String,
    pub connected: bool,
    /// The stream's messages that lie ahead of it, whether or not they match its filter.
    pub lag: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct DelayedPage {
    /// How many there are in all.
    pub pending: u64,
    pub messages: Vec<DelayedMessage>,
    pub next: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct DelayedMessage {
    pub id: String,
    pub due_in_seconds: f64,
    /// With its real topic.
    #[serde(flatten)]
    pub message: StoredMessage,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Cancelled {}
