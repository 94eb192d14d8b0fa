//! Shows an operator the retained messages in order, or one level of their topics' tree.

use crate::admin::{Branch, Branches, Browse, Excerpt, MAX_READ_BYTES, Subset};
use crate::disk::{Family, Scan};
use crate::error::StoreError;
use crate::format;
use crate::query::RetainedMatches;
use crate::shard::retained::{SEPARATOR, decode_retained, retained_key};
use crate::shard::state::Shard;
use crate::time::Timestamp;

/// How many keys one query visits. Each may cost a seek.
const MAX_KEYS: usize = 256;

pub(super) fn browse_retained(
    shard: &Shard,
    browse: &Browse,
    now: Timestamp,
) -> Result<Branches, StoreError> {
    // A topic's children have its key and a separator, so these are the keys right after it,
    // and after all its children.
    let past = |end: u8| {
        let key = browse
            .after
            .as_ref()
            .map(|it| [retained_key(shard.context.tables.shard, it), vec![end]].concat());
        key.unwrap_or_default().max(browse.from.to_vec())
    };
    let pattern = match &browse.subset {
        Subset::Matching(pattern) => pattern,
        Subset::Children(parent) => {
            return browse_children(shard, parent.as_deref(), past(SEPARATOR + 1), browse, now);
        }
    };
    let mut page = RetainedMatches::default();
    let rest = shard.retained.gather(&shard.context, pattern, &past(SEPARATOR), now, &mut page)?;
    let branches = page.messages.iter().take(browse.limit).map(|message| Branch {
        topic: message.topic().into(),
        retained: Some(Excerpt::of(message, browse.max_payload)),
        has_children: false,
    });
    Ok(Branches { list: branches.collect(), rest })
}

fn browse_children(
    shard: &Shard,
    parent: Option<&str>,
    from: Vec<u8>,
    browse: &Browse,
    now: Timestamp,
) -> Result<Branches, StoreError> {
    let (first, until) = match parent.map(|it| retained_key(shard.context.tables.shard, it)) {
        Some(key) => ([&key[..], &[SEPARATOR]].concat(), [&key[..], &[SEPARATOR + 1]].concat()),
        None => (
            retained_key(shard.context.tables.shard, ""),
            format::end_of(shard.context.tables.shard),
        ),
    };
    let (mut found, mut keys, mut bytes) = (Branches::default(), 0, 0);
    shard.context.tables.scan(
        Family::Retained,
        &from.max(first.clone()),
        &until,
        |key, value| {
            if keys >= MAX_KEYS || bytes >= MAX_READ_BYTES {
                found.rest = Some(key.into());
                return Ok(Scan::Stop);
            }
            (keys, bytes) = (keys + 1, bytes + value.len());
            let message = decode_retained(&shard.context.tables, value)?;
            if message.parts().has_expired(now) {
                return Ok(Scan::Next);
            }
            let level_len = key[first.len()..].iter().position(|byte| *byte == SEPARATOR);
            let end = level_len.map_or(key.len(), |len| first.len() + len);
            // A key has one byte before its topic.
            let topic = message.topic().get(..end - 1).unwrap_or_default();
            let is_full = found.list.len() >= browse.limit;
            match found.list.last_mut().filter(|last| last.topic == topic) {
                Some(last) => last.has_children = true,
                None if is_full => return Ok(Scan::Stop),
                None => found.list.push(Branch {
                    topic: topic.into(),
                    retained: level_len
                        .is_none()
                        .then(|| Excerpt::of(&message, browse.max_payload)),
                    has_children: level_len.is_some(),
                }),
            }
            let past_children = || Scan::Seek([&key[..end], &[SEPARATOR + 1]].concat());
            Ok(level_len.map_or(Scan::Next, |_| past_children()))
        },
    )?;
    Ok(found)
}
