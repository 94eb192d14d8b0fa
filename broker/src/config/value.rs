//! Values as people write them. Each can be read from text, because a variable holds nothing else.

use std::fmt::Display;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use bytesize::ByteSize;
use toml::Value;

/// The values that a whole number may take, both ends included.
pub(super) struct Count(pub u64, pub u64);

impl Count {
    pub fn parse<T: TryFrom<u64>>(self) -> impl FnOnce(&Value) -> Result<T, String> {
        move |value| {
            let number = numeral(value).and_then(|text| text.parse().ok());
            bounded(number, self.0, self.1).ok_or_else(|| self.refuse(describe(value)))
        }
    }

    pub fn check<T: TryInto<u64> + Display + Copy>(self, number: T) -> Result<u64, String> {
        bounded(number.try_into().ok(), self.0, self.1).ok_or_else(|| self.refuse(number))
    }

    fn refuse(&self, found: impl Display) -> String {
        format!("must be a whole number from {} to {}, not {found}", self.0, self.1)
    }
}

/// The values that a number of bytes may take, both ends included.
pub(super) struct Size(pub u64, pub u64);

impl Size {
    pub fn parse<T: TryFrom<u64>>(self) -> impl FnOnce(&Value) -> Result<T, String> {
        move |value| {
            let size = numeral(value).and_then(|text| text.parse().ok());
            let bytes = size.map(|ByteSize(bytes)| bytes);
            bounded(bytes, self.0, self.1).ok_or_else(|| self.refuse(describe(value)))
        }
    }

    pub fn check<T: TryInto<u64> + Display + Copy>(self, bytes: T) -> Result<u64, String> {
        bounded(bytes.try_into().ok(), self.0, self.1).ok_or_else(|| self.refuse(bytes))
    }

    fn refuse(&self, found: impl Display) -> String {
        let (min, max) = (ByteSize(self.0), ByteSize(self.1));
        format!("must be a size from \"{min:.0}\" to \"{max:.0}\", not {found}")
    }
}

/// `humantime` panics on a sum that just overflows, which so few digits cannot reach.
pub(crate) fn parse_duration(text: &str) -> Option<Duration> {
    let is_short = text.bytes().filter(u8::is_ascii_digit).count() <= 11;
    is_short.then(|| humantime::parse_duration(text).ok())?
}

/// The values that a duration may take, both ends included. A bare number is seconds.
pub(super) struct Period(pub Duration, pub Duration);

impl Period {
    pub fn parse(self) -> impl FnOnce(&Value) -> Result<Duration, String> {
        move |value| {
            let duration = numeral(value).and_then(|text| match text.parse() {
                Ok(seconds) => Some(Duration::from_secs(seconds)),
                Err(_) => parse_duration(&text),
            });
            let allowed = duration.filter(|duration| (self.0..=self.1).contains(duration));
            allowed.ok_or_else(|| self.refuse(describe(value)))
        }
    }

    pub fn check(self, duration: Duration) -> Result<(), String> {
        if (self.0..=self.1).contains(&duration) {
            return Ok(());
        }
        Err(self.refuse(humantime::format_duration(duration)))
    }

    fn refuse(&self, found: impl Display) -> String {
        let (min, max) = (humantime::format_duration(self.0), humantime::format_duration(self.1));
        format!("must be a duration from \"{min}\" to \"{max}\", not {found}")
    }
}

pub(super) fn choice<T: Copy>(options: &[(&str, T)]) -> impl FnOnce(&Value) -> Result<T, String> {
    move |value| {
        let text = value.as_str().unwrap_or_default().trim();
        if let Some((_, chosen)) = options.iter().find(|(name, _)| name.eq_ignore_ascii_case(text))
        {
            return Ok(*chosen);
        }
        let names: Vec<_> = options.iter().map(|(name, _)| *name).collect();
        let advice = nearest(text, &names).map(|name| format!("; did you mean {name:?}?"));
        let (names, found) = (names.join("\", \""), describe(value));
        Err(format!("must be one of \"{names}\", not {found}{}", advice.unwrap_or_default()))
    }
}

pub(super) fn boolean(value: &Value) -> Result<bool, String> {
    let from_text = || value.as_str()?.trim().to_lowercase().parse().ok();
    let flag = value.as_bool().or_else(from_text);
    flag.ok_or_else(|| format!("must be true or false, not {}", describe(value)))
}

pub(super) fn text(value: &Value) -> Result<String, String> {
    let text = value.as_str().map(Into::into);
    text.ok_or_else(|| format!("must be text in quotes, not {}", describe(value)))
}

pub(super) fn path(value: &Value) -> Result<PathBuf, String> {
    match PathBuf::from(text(value)?) {
        path if path.as_os_str().is_empty() => Err("must not be empty".into()),
        path if path.starts_with("~") => Err("~ is not expanded; write the whole path".into()),
        path => Ok(path),
    }
}

/// `localhost` is the only name taken: an address to listen on should not depend on DNS.
pub(super) fn address(value: &Value) -> Result<SocketAddr, String> {
    let text = value.as_str().unwrap_or_default().trim();
    let address = match text.split_once(':') {
        Some((host, port)) if host.eq_ignore_ascii_case("localhost") => {
            port.parse().ok().map(|port| (Ipv4Addr::LOCALHOST, port).into())
        }
        _ => text.parse().ok(),
    };
    address.ok_or_else(|| {
        format!(
            "must be an IP address and a port, such as \"127.0.0.1:1883\", \"0.0.0.0:1883\" or \
             \"[::]:1883\", not {}",
            describe(value)
        )
    })
}

/// The candidate most like `word`, unless all of them are far from it.
pub(super) fn nearest<'a>(word: &str, candidates: &[&'a str]) -> Option<&'a str> {
    let word = word.to_lowercase();
    // Jaro sees a word cut short or run on, and edit distance sees slips in a short one.
    let score = |candidate| {
        strsim::jaro(&word, candidate) + strsim::normalized_damerau_levenshtein(&word, candidate)
    };
    let scored = candidates.iter().map(|&candidate| (score(candidate), candidate));
    let (score, best) = scored.max_by(|a, b| a.0.total_cmp(&b.0))?;
    (score > 1.1).then_some(best)
}

fn bounded<T: TryFrom<u64>>(number: Option<u64>, min: u64, max: u64) -> Option<T> {
    number.filter(|number| (min..=max).contains(number))?.try_into().ok()
}

fn numeral(value: &Value) -> Option<String> {
    match value {
        Value::Integer(number) => Some(number.to_string()),
        Value::String(text) => Some(text.trim().into()),
        _ => None,
    }
}

fn describe(value: &Value) -> String {
    match value {
        Value::String(text) => format!("{text:?}"),
        Value::Array(_) => "a list".into(),
        Value::Table(_) => "a section".into(),
        other => other.to_string(),
    }
}
