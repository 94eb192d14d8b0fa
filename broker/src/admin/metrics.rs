//! Collects the metrics of one scrape, and encodes them in Prometheus's text format.
//!
//! A label must have few values, whatever clients do.

use std::fmt;

use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, MetricEncoder, NoLabelSet, prometheus_text};
use prometheus_client::metrics::MetricType;
use prometheus_client::registry::Registry;

/// Names get `keelmq_` before them, and those of counters `_total` after them.
#[derive(Debug, Default)]
pub struct Metrics(Vec<Family>);

#[derive(Debug)]
struct Family {
    name: &'static str,
    help: &'static str,
    kind: MetricType,
    samples: Vec<(Labels, Sample)>,
}

type Labels = Vec<(&'static str, String)>;

#[derive(Debug)]
pub enum Sample {
    Integer(u64),
    Float(f64),
    /// The sum, and each bucket's upper bound with the count in that bucket alone.
    Histogram(f64, Vec<(f64, u64)>),
}

/// The last metric that was added, to be given a label.
pub struct Added<'a>(&'a mut Labels);

impl Metrics {
    /// Call it once for each set of labels: `metrics.gauge(name, help, value).label("bridge", it)`.
    pub fn gauge(
        &mut self,
        name: &'static str,
        help: &'static str,
        value: impl Into<Sample>,
    ) -> Added<'_> {
        self.add(name, help, MetricType::Gauge, value.into())
    }

    pub fn counter(&mut self, name: &'static str, help: &'static str, value: u64) -> Added<'_> {
        self.add(name, help, MetricType::Counter, value.into())
    }

    pub fn histogram(&mut self, name: &'static str, help: &'static str, value: Sample) {
        self.add(name, help, MetricType::Histogram, value);
    }

    pub fn into_text(self) -> Result<String, fmt::Error> {
        let (mut registry, mut text) = (Registry::with_prefix("keelmq"), String::new());
        registry.register_collector(Box::new(self));
        prometheus_text::encode(&mut text, &registry).map(|()| text)
    }

    fn add(
        &mut self,
        name: &'static str,
        help: &'static str,
        kind: MetricType,
        sample: Sample,
    ) -> Added<'_> {
        let index = self.0.iter().position(|family| family.name == name).unwrap_or_else(|| {
            self.0.push(Family { name, help, kind, samples: Vec::new() });
            self.0.len() - 1
        });
        Added(&mut self.0[index].samples.push_mut((Labels::new(), sample)).0)
    }
}

impl Added<'_> {
    pub fn label(self, name: &'static str, value: impl ToString) -> Self {
        self.0.push((name, value.to_string()));
        self
    }
}

impl Collector for Metrics {
    fn encode(&self, mut encoder: DescriptorEncoder<'_>) -> fmt::Result {
        for Family { name, help, kind, samples } in &self.0 {
            let mut family = encoder.encode_descriptor(name, help, None, *kind)?;
            for (labels, sample) in samples {
                if labels.is_empty() {
                    sample.encode(*kind, &mut family)?;
                } else {
                    sample.encode(*kind, &mut family.encode_family(labels)?)?;
                }
            }
        }
        Ok(())
    }
}

impl Sample {
    fn encode(&self, kind: MetricType, encoder: &mut MetricEncoder<'_>) -> fmt::Result {
        match (self, kind) {
            (Self::Integer(value), MetricType::Counter) => {
                encoder.encode_counter::<NoLabelSet, _, u64>(value, None)
            }
            (Self::Integer(value), _) => encoder.encode_gauge(&(*value as i64)),
            (Self::Float(value), _) => encoder.encode_gauge(value),
            (Self::Histogram(sum, buckets), _) => {
                let count = buckets.iter().map(|(_, count)| count).sum();
                encoder.encode_histogram::<NoLabelSet>(*sum, count, buckets, None)
            }
        }
    }
}

impl From<u64> for Sample {
    fn from(value: u64) -> Self {
        Self::Integer(value)
    }
}

impl From<bool> for Sample {
    fn from(value: bool) -> Self {
        Self::Integer(value.into())
    }
}

impl From<f64> for Sample {
    fn from(value: f64) -> Self {
        Self::Float(value)
    }
}
