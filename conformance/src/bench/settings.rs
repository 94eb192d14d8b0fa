//! The options of a benchmark. Their defaults are its method.

use std::fmt;
use std::num::{NonZeroU16, NonZeroU32, NonZeroUsize};
use std::time::Duration;

use clap::ValueEnum;
use clap::builder::RangedU64ValueParser;
use serde::{Serialize, Serializer};

use super::Scenario;
use super::scenario::Load;
use super::stamp::Stamp;
use crate::wire::Version;

const MIN_PAYLOAD_BYTES: u64 = Stamp::BYTES as u64;
const MAX_PAYLOAD_BYTES: u64 = 1 << 20;
const MAX_WARM_UP: Duration = Duration::from_secs(1);

#[derive(Clone, Debug, Serialize, clap::Args)]
pub struct Settings {
    /// Scenarios to run, separated by commas [default: all]
    #[arg(short, long = "scenario", value_name = "NAME", value_delimiter = ',')]
    #[serde(skip)]
    scenarios: Vec<Scenario>,
    /// How long to measure each scenario, after a warm-up
    #[arg(short, long, default_value = "3s", value_parser = period)]
    #[serde(rename = "seconds", serialize_with = "seconds")]
    pub duration: Duration,
    /// MQTT version
    #[arg(long, value_name = "VERSION", default_value = "3.1.1")]
    pub mqtt: Version,
    /// Payload size, from 20 bytes to 1 MiB [default: 64, unless the scenario names a size]
    #[arg(long, value_name = "BYTES", value_parser = payload_bytes())]
    payload: Option<usize>,
    /// Messages that a publisher may have unacknowledged or undelivered [default: the scenario's]
    #[arg(short, long, value_name = "MESSAGES")]
    window: Option<NonZeroU16>,
    /// Other subscriptions that the broker holds meanwhile, a tenth of them with a wildcard
    #[arg(long, value_name = "COUNT", default_value = "0")]
    pub subscriptions: usize,
    /// Also give rate, latency, memory and disk for each such period of a run
    #[arg(long, value_name = "PERIOD", value_parser = period)]
    #[serde(skip)]
    pub every: Option<Duration>,
    /// Connections of the idle scenario
    #[arg(long, value_name = "COUNT", default_value = "10000")]
    pub connections: NonZeroUsize,
    /// The most that the backlog scenario queues [default: 256; in a comparison, up to 1024 as memory and disk allow]
    #[arg(long, value_name = "MIB")]
    #[serde(rename = "backlog_mib")]
    pub backlog: Option<NonZeroU32>,
    /// How long the broker may answer or deliver nothing before a run is given up
    #[arg(long, default_value = "10s", value_parser = period)]
    #[serde(skip)]
    pub timeout: Duration,
    /// Print the results as JSON
    #[arg(long)]
    #[serde(skip)]
    pub json: bool,
}

impl Settings {
    /// Those that were chosen, each once, in their usual order.
    pub(super) fn scenarios(&self) -> Vec<Scenario> {
        let chosen = |each: &Scenario| self.scenarios.is_empty() || self.names(*each);
        Scenario::value_variants().iter().copied().filter(chosen).collect()
    }

    /// The scenario's traffic, as the options change it.
    pub(super) fn load(&self, scenario: Scenario) -> Option<Load> {
        scenario.load().map(|load| Load {
            window: self.window.map_or(load.window, u16::from),
            payload_bytes: self.payload.unwrap_or(load.payload_bytes),
            ..load
        })
    }

    pub(super) fn warm_up(&self) -> Duration {
        MAX_WARM_UP.min(self.duration / 5)
    }

    pub(super) fn names(&self, scenario: Scenario) -> bool {
        self.scenarios.contains(&scenario)
    }

    pub(super) fn version_name(&self) -> String {
        self.mqtt.to_possible_value().expect("no version is hidden").get_name().to_owned()
    }

    pub(super) fn has_properties(&self) -> bool {
        self.mqtt == Version::V5
    }
}

impl fmt::Display for Settings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (duration, version) = (humantime::format_duration(self.duration), self.version_name());
        write!(f, "{duration}, MQTT {version}, ")?;
        match self.payload {
            Some(bytes) => write!(f, "{bytes}-byte payloads"),
            None => write!(f, "64-byte payloads unless the scenario has its own size"),
        }?;
        if self.subscriptions > 0 {
            write!(f, ", {} other subscriptions", self.subscriptions)?;
        }
        self.window.map_or(Ok(()), |window| write!(f, ", window {window}"))
    }
}

fn period(text: &str) -> Result<Duration, String> {
    match humantime::parse_duration(text) {
        Ok(Duration::ZERO) => Err("it must be longer than zero".to_owned()),
        parsed => parsed.map_err(|error| error.to_string()),
    }
}

fn payload_bytes() -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(MIN_PAYLOAD_BYTES..=MAX_PAYLOAD_BYTES)
}

fn seconds<S: Serializer>(duration: &Duration, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_f64(duration.as_secs_f64())
}
