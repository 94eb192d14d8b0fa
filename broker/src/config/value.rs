//! Sizes, durations, addresses and paths as people write them. Each type here is named in a field's
//! `#[serde(with)]`, and gives that field its parser, its written form and its schema. The field
//! may be an `Option`.

use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use bytesize::ByteSize;
use schemars::JsonSchema;
use serde::de::{DeserializeOwned, Error};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::Value;

// The bounds of a `Period` are in milliseconds.
pub(super) const SECOND: u64 = 1000;
pub(super) const MINUTE: u64 = 60 * SECOND;
pub(super) const HOUR: u64 = 60 * MINUTE;
pub(super) const DAY: u64 = 24 * HOUR;
/// This stays under the four-byte interval that MQTT 5 reserves for "never".
pub(super) const CENTURY: u64 = 36_525 * DAY;

/// A number of bytes from `MIN` to `MAX`.
#[derive(JsonSchema)]
#[schemars(extend("type" = ["integer", "string"], "minimum" = MIN, "maximum" = MAX))]
#[schemars(extend("pattern" = r"^\s*[0-9.]+\s*([KkMmGgTtPpEe][Ii]?)?[Bb]?\s*$"))]
pub(super) struct Size<const MIN: u64, const MAX: u64>;

impl<const MIN: u64, const MAX: u64> Size<MIN, MAX> {
    pub fn deserialize<'de, D: Deserializer<'de>, T: DeserializeOwned>(
        from: D,
    ) -> Result<T, D::Error> {
        let rule = format!("a size from \"{:.0}\" to \"{:.0}\"", ByteSize(MIN), ByteSize(MAX));
        let bytes = parse(from, &rule, |text| {
            let ByteSize(bytes) = text.parse().ok()?;
            (MIN..=MAX).contains(&bytes).then_some(bytes)
        })?;
        T::deserialize(Value::from(bytes)).map_err(D::Error::custom)
    }

    pub fn serialize<S: Serializer>(bytes: &impl Serialize, to: S) -> Result<S::Ok, S::Error> {
        bytes.serialize(to)
    }
}

/// A duration from `MIN` to `MAX` milliseconds. A bare number is seconds.
#[derive(JsonSchema)]
#[schemars(extend("type" = ["integer", "string"]))]
#[schemars(extend("minimum" = MIN.div_ceil(SECOND), "maximum" = MAX / SECOND))]
#[schemars(extend("pattern" = r"^\s*([0-9]+\s*|([0-9.]+\s*[A-Za-zµ]+\s*)+)$"))]
pub(super) struct Period<const MIN: u64, const MAX: u64>;

impl<const MIN: u64, const MAX: u64> Period<MIN, MAX> {
    pub fn deserialize<'de, D: Deserializer<'de>, T: From<Duration>>(
        from: D,
    ) -> Result<T, D::Error> {
        let bounds = [MIN, MAX].map(Duration::from_millis);
        let [min, max] = bounds.map(humantime::format_duration);
        parse(from, &format!("a duration from \"{min}\" to \"{max}\""), |text| {
            // `serialize` can write more digits of nanoseconds than `parse_duration` takes.
            let nanos = || text.strip_suffix("ns")?.parse().ok().map(Duration::from_nanos);
            let seconds = text.parse().ok().map(Duration::from_secs);
            let duration = seconds.or_else(nanos).or_else(|| parse_duration(text))?;
            (bounds[0]..=bounds[1]).contains(&duration).then(|| duration.into())
        })
    }

    pub fn serialize<S: Serializer, T>(duration: &T, to: S) -> Result<S::Ok, S::Error>
    where
        T: Copy + Into<Option<Duration>>,
    {
        let write = |duration: Duration| match humantime::format_duration(duration).to_string() {
            text if parse_duration(&text) == Some(duration) => text,
            _ => format!("{}ns", duration.as_nanos()),
        };
        (*duration).into().map(write).serialize(to)
    }
}

/// One address to listen on. `localhost` is the only name allowed, and means 127.0.0.1.
#[derive(JsonSchema)]
#[schemars(extend("type" = "string", "pattern" = r"^\s*\S+:[0-9]+\s*$"))]
pub(super) struct Address;

impl Address {
    pub fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<SocketAddr, D::Error> {
        let rule = "an IP address and a port, such as \"127.0.0.1:1883\", \"0.0.0.0:1883\" or \
            \"[::]:1883\"";
        parse(from, rule, |text| match text.split_once(':') {
            Some((host, port)) if host.eq_ignore_ascii_case("localhost") => {
                port.parse().ok().map(|port| (Ipv4Addr::LOCALHOST, port).into())
            }
            _ => text.parse().ok(),
        })
    }

    pub fn serialize<S: Serializer>(address: &SocketAddr, to: S) -> Result<S::Ok, S::Error> {
        to.collect_str(address)
    }
}

/// The path of a file or a folder.
#[derive(JsonSchema)]
#[schemars(extend("type" = "string", "minLength" = 1))]
pub(super) struct FilePath;

impl FilePath {
    pub fn deserialize<'de, D: Deserializer<'de>, T: From<PathBuf>>(
        from: D,
    ) -> Result<T, D::Error> {
        match PathBuf::deserialize(from)? {
            path if path.as_os_str().is_empty() => Err(Error::custom("must not be empty")),
            path if path.starts_with("~") => {
                Err(Error::custom("~ is not expanded; write the whole path"))
            }
            path => Ok(path.into()),
        }
    }

    pub fn serialize<S: Serializer, T>(path: &T, to: S) -> Result<S::Ok, S::Error>
    where
        T: Clone + Into<Option<PathBuf>>,
    {
        path.clone().into().as_ref().map(|path| path.to_string_lossy()).serialize(to)
    }
}

/// `humantime` panics on a sum that just overflows, which so few digits cannot reach.
fn parse_duration(text: &str) -> Option<Duration> {
    let is_short = text.bytes().filter(u8::is_ascii_digit).count() <= 11;
    is_short.then(|| humantime::parse_duration(text).ok())?
}

/// A file says "no limit" by leaving the key out.
pub(super) fn is_unlimited(bytes: &u64) -> bool {
    *bytes == u64::MAX
}

/// The text of a string or a whole number.
pub(super) fn numeral(value: &Value) -> Option<String> {
    match value {
        Value::Number(number) if !number.is_f64() => Some(number.to_string()),
        Value::String(text) => Some(text.trim().into()),
        _ => None,
    }
}

/// A value as a message shows it. The contents of a list or a section could be secret.
pub(super) fn describe(value: &Value) -> String {
    match value {
        Value::String(text) => format!("{text:?}"),
        Value::Array(_) => "a list".into(),
        Value::Object(_) => "a section".into(),
        // JSON has no other form for these.
        Value::Null => "inf or nan".into(),
        other => other.to_string(),
    }
}

/// Reads a string or a whole number with `parser`. If that fails, the error states `rule`.
pub(super) fn parse<'de, D: Deserializer<'de>, T>(
    from: D,
    rule: &str,
    parser: impl FnOnce(&str) -> Option<T>,
) -> Result<T, D::Error> {
    let value = Value::deserialize(from)?;
    let parsed = numeral(&value).and_then(|text| parser(&text));
    parsed.ok_or_else(|| Error::custom(format!("must be {rule}, not {}", describe(&value))))
}
