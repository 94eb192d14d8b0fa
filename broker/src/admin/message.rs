//! A message as JSON. A payload is text where it is UTF-8, and otherwise base64.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use keelmq_protocol::{Properties, Property};
use keelmq_storage::{Excerpt, Timestamp};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::ApiError;

#[derive(Serialize, ToSchema)]
pub struct Content {
    payload: String,
    encoding: Encoding,
    /// The bytes of the whole payload.
    size: usize,
    /// Whether `payload` is only its start.
    truncated: bool,
    retain: bool,
    properties: MessageProperties,
}

#[derive(Serialize, ToSchema)]
pub struct StoredMessage {
    topic: String,
    pub qos: u8,
    #[serde(flatten)]
    content: Content,
    /// The client id that has published it, unless it came from the API or is a dead letter.
    publisher: Option<String>,
    expires_in_seconds: Option<f64>,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Encoding {
    #[default]
    Utf8,
    /// The standard alphabet, with padding.
    Base64,
}

/// Those of MQTT 5. What a message does not have is left out.
#[derive(Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct MessageProperties {
    #[serde(skip_serializing_if = "Option::is_none")]
    payload_is_utf8: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    content_type: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    response_topic: Option<String>,
    /// In base64.
    #[serde(skip_serializing_if = "Option::is_none")]
    correlation_data: Option<String>,
    /// Pairs of a name and a value.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schema(value_type = Vec<Vec<String>>)]
    user: Vec<(String, String)>,
}

impl Content {
    /// `start` is the start of a payload of `size` bytes.
    pub fn new(start: &[u8], size: usize, retain: bool, properties: &[u8]) -> Self {
        let truncated = start.len() < size;
        let text = match std::str::from_utf8(start) {
            // The cut has split a character.
            Err(error) if truncated && error.error_len().is_none() => {
                std::str::from_utf8(&start[..error.valid_up_to()])
            }
            text => text,
        };
        let (payload, encoding) = match text {
            Ok(text) => (text.into(), Encoding::Utf8),
            Err(_) => (BASE64_STANDARD.encode(start), Encoding::Base64),
        };
        let properties = MessageProperties::decode(properties);
        Self { payload, encoding, size, truncated, retain, properties }
    }
}

impl StoredMessage {
    pub fn new(Excerpt { message, payload_len }: &Excerpt, now: Timestamp) -> Self {
        let parts = message.parts();
        Self {
            topic: message.topic().into(),
            qos: parts.qos as u8,
            content: Content::new(parts.payload, *payload_len, parts.retain, parts.properties),
            publisher: Some(String::from_utf8_lossy(parts.origin).into_owned())
                .filter(|it| !it.is_empty() && !it.starts_with("\0\0")),
            expires_in_seconds: parts.expires_at.map(|at| at.since(now).as_secs_f64()),
        }
    }
}

impl Encoding {
    pub fn decode(self, field: &str, text: &str) -> Result<Vec<u8>, ApiError> {
        match self {
            Self::Utf8 => Ok(text.into()),
            Self::Base64 => BASE64_STANDARD
                .decode(text)
                .map_err(|error| ApiError::invalid(format!("{field} is not base64: {error}"))),
        }
    }
}

impl MessageProperties {
    pub fn encode(&self) -> Result<Properties<'static>, ApiError> {
        let decode = |text| Encoding::Base64.decode("correlation_data", text);
        let correlation_data = self.correlation_data.as_deref().map(decode).transpose()?;
        let single = [
            self.payload_is_utf8.map(Property::PayloadIsUtf8),
            self.content_type.as_deref().map(Property::ContentType),
            self.response_topic.as_deref().map(Property::ResponseTopic),
            correlation_data.as_deref().map(Property::CorrelationData),
        ];
        let user = self.user.iter().map(|(name, value)| Property::User(name, value));
        let built = Properties::build(single.into_iter().flatten().chain(user));
        built.map_err(|why| ApiError::invalid(why.detail))
    }

    fn decode(bytes: &[u8]) -> Self {
        let mut all = Self::default();
        for property in Properties::from_bytes(bytes).unwrap_or_default().iter() {
            match property {
                Property::PayloadIsUtf8(is_so) => all.payload_is_utf8 = Some(is_so),
                Property::ContentType(kind) => all.content_type = Some(kind.into()),
                Property::ResponseTopic(topic) => all.response_topic = Some(topic.into()),
                Property::CorrelationData(data) => {
                    all.correlation_data = Some(BASE64_STANDARD.encode(data));
                }
                Property::User(name, value) => all.user.push((name.into(), value.into())),
            }
        }
        all
    }
}
