//! Shows an operator the retained messages in order, or one level of their topics' tree.

use serde::{Deserialize, Serialize};

use super::Shard;
use super::inspection::{Excerpt, MAX_READ_BYTES};
use super::retained::{Gathered, SEPARATOR};
use crate::disk::{Family, Scan};
use crate::{StoreError, Timestamp, format};

/// How many keys one query visits. Each may cost a seek.
const MAX_KEYS: usize = 256;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Browse {
    pub subset: Subset,
    /// The topic that has ended the previous page.
    pub after: Option<String>,
    /// The [`Branches::rest`] of this shard's last answer, or empty.
    pub from: Box<[u8]>,
    pub limit: usize,
    pub max_payload: usize,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Subset {
    Matching(String),
    /// The topics one level under this one, or the first levels.
    Children(Option<String>),
}

/// In the order of their levels.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Branches {
    pub list: Vec<Branch>,
    /// Where to go on, if the query has used up its share of work.
    pub rest: Option<Box<[u8]>>,
}

/// A topic with a retained message, or with children, or with both.
#[derive(Debug, Serialize, Deserialize)]
pub struct Branch {
    pub topic: String,
    pub retained: Option<Excerpt>,
    /// Only looked for among [`Subset::Children`].
    pub has_children: bool,
}

impl Shard {
    pub(super) fn browse(&self, browse: &Browse, now: Timestamp) -> Result<Branches, StoreError> {
        // A topic's children have its key and a separator, so these are the keys right after it,
        // and after all its children.
        let past = |end: u8| {
            let key = browse.after.as_ref().map(|it| [self.retained_key(it), vec![end]].concat());
            key.unwrap_or_default().max(browse.from.to_vec())
        };
        let pattern = match &browse.subset {
            Subset::Matching(pattern) => pattern,
            Subset::Children(parent) => {
                return self.children(parent.as_deref(), past(SEPARATOR + 1), browse, now);
            }
        };
        let mut page = Gathered::default();
        let rest = self.gather_retained(pattern, &past(SEPARATOR), now, &mut page)?;
        let branches = page.messages.iter().take(browse.limit).map(|message| Branch {
            topic: message.topic().into(),
            retained: Some(Excerpt::of(message, browse.max_payload)),
            has_children: false,
        });
        Ok(Branches { list: branches.collect(), rest })
    }

    fn children(
        &self,
        parent: Option<&str>,
        from: Vec<u8>,
        browse: &Browse,
        now: Timestamp,
    ) -> Result<Branches, StoreError> {
        let (first, until) = match parent.map(|it| self.retained_key(it)) {
            Some(key) => ([&key[..], &[SEPARATOR]].concat(), [&key[..], &[SEPARATOR + 1]].concat()),
            None => (self.retained_key(""), format::end_of(self.id())),
        };
        let (mut found, mut keys, mut bytes) = (Branches::default(), 0, 0);
        self.tables.scan(Family::Retained, &from.max(first.clone()), &until, |key, value| {
            if keys >= MAX_KEYS || bytes >= MAX_READ_BYTES {
                found.rest = Some(key.into());
                return Ok(Scan::Stop);
            }
            (keys, bytes) = (keys + 1, bytes + value.len());
            let message = self.decode_retained(value)?;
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
        })?;
        Ok(found)
    }
}
