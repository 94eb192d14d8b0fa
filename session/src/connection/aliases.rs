//! The topics that the peer has given aliases to (MQTT 5, section 3.3.2.3.4).

use foldhash::HashMap;
use keelmq_protocol::{Publish, Reason, Violation};

pub(crate) struct Aliases {
    max: u16,
    /// Boxed, since most connections use none.
    topics: Option<Box<Topics>>,
}

#[derive(Default)]
struct Topics(HashMap<u16, Box<str>>);

impl Aliases {
    pub(super) fn new(max: u16) -> Self {
        Self { max, topics: None }
    }

    pub(crate) fn clear(&mut self) {
        self.topics = None;
    }

    /// The topic of `publish`. If that defines an alias, it is remembered.
    #[inline]
    pub(crate) fn resolve<'a>(&'a mut self, publish: &Publish<'a>) -> Result<&'a str, Violation> {
        let Some(alias) = publish.alias else { return Ok(publish.topic) };
        if alias > self.max {
            let detail = "the topic alias is above limits.max_topic_aliases";
            return Err(Violation::new(Reason::TopicAliasInvalid, detail)); // MQTT-3.3.2-9
        }
        let topics = &mut self.topics.get_or_insert_default().0;
        if !publish.topic.is_empty() {
            topics.insert(alias, publish.topic.into());
        }
        let topic = topics.get(&alias).map(|topic| &**topic);
        topic.ok_or(Violation::protocol("the topic alias has not been given a topic"))
    }
}
