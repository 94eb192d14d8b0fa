//! What a node finds out about itself when it starts: who it is, and whether it may have lost data.

use std::sync::Arc;

use keelmq_storage::folder::Remains;
use keelmq_storage::ids::{DEFAULT_SHARDS, ShardId};
use keelmq_storage::journal::{Record, TEAR_KEY, Values};
use keelmq_storage::store::Storage;
use keelmq_storage::{CLUSTER_KEY, StoreError};

use crate::consensus::{GroupState, Loss};
use crate::ids::{ClusterId, NodeId};
use crate::metadata::ClusterMetadata;
use crate::record::{
    self, CREATED_KEY, Identity, METADATA_GROUP, METADATA_KEY, Membership, NODE_KEY, RESET_KEY,
};
use crate::witness::{Progress, Witness};

/// Counts this start, and records a doubt if there is cause for one. A node without an id is given
/// one, which is made from `seed`.
pub fn identify(storage: &Storage, seed: u64) -> Result<Arc<Witness>, StoreError> {
    storage.check_journal_age()?;
    let (mut random, mut records) = (fastrand::Rng::with_seed(seed), Vec::new());
    let stored: Option<Identity> = record::load(storage, NODE_KEY)?;
    let former = storage.disk.member().as_deref().and_then(parse_member);
    let mut reset_at: u32 = record::load(storage, RESET_KEY)?.unwrap_or_default();
    let Identity { id, starts } = match (stored, former) {
        (Some(identity), _) => {
            if let Some(Membership { cluster, has_left }) = record::load(storage, CLUSTER_KEY)? {
                records.extend(
                    suspicion(storage)?
                        .map(|it| doubt(storage, it))
                        .transpose()?
                        .unwrap_or_default(),
                );
                if former.is_none() && !has_left {
                    record_member(storage, cluster, identity)?;
                }
            }
            identity
        }
        (None, Some((cluster, identity))) => {
            records.push(record::put(CLUSTER_KEY, &Membership { cluster, has_left: false }));
            // Without these, a founder would found its shards again.
            let blank = |shard| record::put(&record::group_key(shard), &GroupState::default());
            records.extend(ShardId::all(DEFAULT_SHARDS).map(blank));
            records.extend(doubt(storage, Loss::Total)?);
            // The number is from a head, which may lack the last start.
            reset_at = identity.starts + 2;
            Identity { starts: reset_at, ..identity }
        }
        (None, None) => Identity { id: NodeId(random.u64(1..)), starts: 0 },
    };
    let began_at = Progress { starts, position: storage.journal.position(), reset_at };
    records.extend([
        record::put(NODE_KEY, &Identity { id, starts: starts + 1 }),
        record::put(RESET_KEY, &reset_at),
        record::put(CREATED_KEY, &storage.journal.created()),
        Record::Value(TEAR_KEY.into(), None),
    ]);
    record::write(storage, records)?;
    Ok(Arc::new(Witness::open(id, random.u32(..), began_at, storage.clone())?))
}

/// Whose the data of a damaged folder is.
#[derive(Debug, PartialEq, Eq)]
pub enum Owner {
    /// A member of a cluster whose other nodes have copies.
    Member(String),
    /// No other node has it.
    Alone,
    Unknown,
}

impl Owner {
    pub fn of(remains: &Remains) -> Self {
        // The values are those of a head, which may be from before the node joined.
        let values = remains.values.as_ref().filter(|values| values.contains_key(CLUSTER_KEY));
        match (values, remains.member()) {
            (Some(values), _) => Self::in_journal(values).unwrap_or(Self::Alone),
            (None, Some(member)) => Self::Member(member),
            (None, None) if remains.has_manifest() || remains.values.is_some() => Self::Alone,
            (None, None) => Self::Unknown,
        }
    }

    fn in_journal(values: &Values) -> Option<Self> {
        let Membership { cluster, has_left } = record::decode(values.get(CLUSTER_KEY)?).ok()?;
        let metadata =
            values.get(METADATA_KEY).and_then(|it| record::decode::<ClusterMetadata>(it).ok());
        let is_only_copy =
            metadata.is_some_and(|it| it.is_formed && (it.replicas == 1 || it.members.len() == 1));
        let identity = record::decode(values.get(NODE_KEY)?).ok()?;
        (!is_only_copy && !has_left).then(|| Self::Member(member_text(cluster, identity)))
    }
}

/// Keeps who the node is where it outlives the journal.
pub(crate) fn record_member(
    storage: &Storage,
    cluster: ClusterId,
    identity: Identity,
) -> Result<(), StoreError> {
    Ok(storage.disk.set_member(Some(&member_text(cluster, identity)))?)
}

/// The records that put all of the node's groups in doubt from its next start on.
pub(crate) fn doubt(storage: &Storage, loss: Loss) -> Result<Vec<Record>, StoreError> {
    let put = |group| {
        let key = record::doubt_key(group);
        Ok(record::put(&key, &record::load(storage, &key)?.map_or(loss, |it: Loss| it.max(loss))))
    };
    ShardId::all(DEFAULT_SHARDS).chain([METADATA_GROUP]).map(put).collect()
}

fn suspicion(storage: &Storage) -> Result<Option<Loss>, StoreError> {
    let created = record::load(storage, CREATED_KEY)?;
    let cause = if storage.journal.value(TEAR_KEY).is_some() {
        "this node's last write is incomplete"
    } else if created.is_some_and(|created: Option<_>| created != storage.journal.created()) {
        "this node's journal/head-0 is a new file, so its data folder may be an old copy"
    } else {
        return Ok(None);
    };
    tracing::warn!("{cause}. It takes no part in elections until the other replicas have answered");
    Ok(Some(Loss::Possible))
}

fn member_text(cluster: ClusterId, Identity { id, starts }: Identity) -> String {
    format!("{cluster}-{:016x}-{starts:x}", id.0)
}

fn parse_member(text: &str) -> Option<(ClusterId, Identity)> {
    let mut numbers = text.split('-').map(|it| u64::from_str_radix(it, 16).ok());
    let (cluster, id, starts) = (numbers.next()??, numbers.next()??, numbers.next()??);
    Some((ClusterId(cluster), Identity { id: NodeId(id), starts: starts.try_into().ok()? }))
}
