//! KeelMQ's ratios to something other than a peer's figure in the same scenario.

use std::fmt;

use serde::Serialize;

use super::Run;
use super::broker::Kind;
use super::table::{counted, cpu_per_delivery, headlines, median_of};
use crate::bench::outcome::median;
use crate::bench::{Finding, Scenario};

/// One median divided by another. Lower is better.
#[derive(Serialize)]
pub struct Ratio {
    broker: Kind,
    scenario: Scenario,
    of: String,
    ratio: f64,
}

impl Ratio {
    /// Those for which the runs have both figures.
    pub fn all(kinds: &[Kind], scenarios: &[Scenario], runs: &[Run], sync_us: f64) -> Vec<Self> {
        let headline = |scenario, kind| median(headlines(runs, scenario, kind));
        let cpu = |scenario, kind| median_of(runs, scenario, kind, cpu_per_delivery);
        let mut ratios = Vec::new();
        for &broker in kinds.iter().filter(|kind| kind.is_keelmq()) {
            let mut add = |scenario, of: &str, above: Option<f64>, below: Option<f64>| {
                if let (Some(above), Some(below)) = (above, below.filter(|&below| below > 0.0)) {
                    ratios.push(Self { broker, scenario, of: of.into(), ratio: above / below });
                }
            };
            if let Some(&peer) = kinds.iter().find(|kind| !kind.is_keelmq()) {
                let ping = Scenario::DurablePing;
                let floor = headline(ping, peer).map(|latency| sync_us + latency);
                add(
                    ping,
                    &format!("latency ÷ (one sync + {peer}'s)"),
                    headline(ping, broker),
                    floor,
                );
            }
            let both = [Scenario::SubackWildcard, Scenario::Suback];
            let [wildcard, plain] = both.map(|scenario| headline(scenario, broker));
            add(both[0], "time ÷ a plain filter's", wildcard, plain);
            let [wildcard, plain] = both.map(|scenario| turn_us(runs, scenario, broker));
            add(both[0], "time to the UNSUBACK ÷ a plain filter's", wildcard, plain);
            if broker.replicas().is_some() || broker == Kind::Tenant {
                let of = match broker {
                    Kind::Tenant => "CPU per delivery ÷ that outside a tenant",
                    _ => "CPU per delivery ÷ a lone node's",
                };
                for &scenario in scenarios {
                    let lone = cpu(scenario, Kind::KeelMQ);
                    add(scenario, of, cpu(scenario, broker), lone);
                }
            }
        }
        ratios
    }
}

fn turn_us(runs: &[Run], scenario: Scenario, kind: Kind) -> Option<f64> {
    let turns = counted(runs, scenario, kind).filter_map(|run| match &run.outcome.finding {
        Finding::Subacks(subacks) => Some(subacks.turn_us),
        _ => None,
    });
    median(turns.collect())
}

impl fmt::Display for Ratio {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { broker, scenario, of, ratio } = self;
        write!(f, "{broker}, {scenario}: {of} = {ratio:.2}×")
    }
}
