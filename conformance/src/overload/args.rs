//! The command line of `keelmq-conformance overload`.

use std::num::NonZeroU8;
use std::path::PathBuf;
use std::time::Duration;

use humantime::parse_duration;

use super::load::{self, Choice, Kind};

#[derive(Debug, clap::Args)]
#[group(id = "overload")]
// So that a script can give defaults, and its caller other values.
#[command(args_override_self = true, after_help = load::help())]
pub struct Args {
    /// The broker's program
    #[arg(long, value_name = "FILE", default_value = "keelmq")]
    pub keelmq: PathBuf,
    /// Run only these loads. A count replaces the load's own, and is not scaled
    #[arg(long, value_name = "LOAD[=COUNT]", value_delimiter = ',', value_parser = named)]
    only: Vec<Named>,
    /// Leave these loads out
    #[arg(long, value_name = "LOAD", value_delimiter = ',', value_parser = Kind::named)]
    skip: Vec<&'static Kind>,
    /// Multiplies the count of every load
    #[arg(long, value_name = "FACTOR", default_value = "1", value_parser = scale)]
    scale: f64,
    /// How long the loads misbehave, once all are set up
    #[arg(long, default_value = "2m", value_parser = parse_duration)]
    pub duration: Duration,
    /// How long to go on measuring after that
    #[arg(long, value_name = "DURATION", default_value = "30s", value_parser = parse_duration)]
    pub recovery: Duration,
    /// How long a client waits for an answer
    #[arg(long, value_name = "DURATION", default_value = "60s", value_parser = parse_duration)]
    pub patience: Duration,
    /// Run each node in a Docker container with this much memory and no swap, such as 1g
    #[arg(long, value_name = "SIZE")]
    pub memory: Option<String>,
    /// With more than one, they form a cluster and the clients are spread over them
    #[arg(long, value_name = "N", default_value = "1")]
    pub nodes: NonZeroU8,
    /// A line for each node's config, such as 'limits.max_inflight = 20'. May be repeated
    #[arg(long = "set", value_name = "KEY = VALUE")]
    pub settings: Vec<String>,
    /// Where the nodes keep their data during the run
    #[arg(long, value_name = "FOLDER", default_value = ".")]
    pub dir: PathBuf,
    /// Copy each node's log into this folder at the end
    #[arg(long, value_name = "FOLDER")]
    pub keep_logs: Option<PathBuf>,
    /// Print the report as JSON
    #[arg(long)]
    pub json: bool,
}

type Named = (&'static Kind, Option<usize>);

impl Args {
    pub(super) fn choices(&self) -> Vec<Choice> {
        let mut named = self.only.clone();
        if named.is_empty() {
            named.extend(load::MISBEHAVIOURS.iter().map(|kind| (kind, None)));
        }
        named.retain(|(kind, _)| self.skip.iter().all(|skipped| skipped.name != kind.name));
        let scaled = |kind: &Kind| (kind.count as f64 * self.scale).ceil() as usize;
        let choice = |(kind, count): Named| Choice { kind, count: count.unwrap_or(scaled(kind)) };
        named.into_iter().map(choice).collect()
    }
}

fn named(text: &str) -> Result<Named, String> {
    let Some((name, count)) = text.split_once('=') else { return Ok((Kind::named(text)?, None)) };
    match count.parse() {
        Ok(count @ 1..) => Ok((Kind::named(name)?, Some(count))),
        _ => Err("the count must be a whole number above 0".into()),
    }
}

fn scale(text: &str) -> Result<f64, &'static str> {
    let factor = text.parse().ok().filter(|&factor| factor > 0.0 && factor <= 1000.0);
    factor.ok_or("it must be above 0 and at most 1000")
}
