//! The course of a scenario with traffic: connect, warm up, measure, drain, clean up.

use std::time::{Duration, Instant};

use hdrhistogram::Histogram;

use super::clients::Clients;
use super::load::Generator;
use super::scenario::{Load, Shape};
use super::{Error, Latency, Period, Progress, Settings, Subject, Traffic, process};

/// How often the generator is looked in on.
const TICK: Duration = Duration::from_millis(100);
const MAX_WARM_UP: Duration = Duration::from_secs(1);

pub async fn measure(
    clients: &Clients<'_>,
    load: Load,
    subject: &Subject,
) -> Result<Traffic, Error> {
    let (settings, shape) = (clients.settings, load.shape);
    process::allow_connections(shape.publishers() + shape.receivers())?;
    let mut bystanders = clients.bystanders().await?;
    let subscribers = clients.subscribers(load).await?;
    let publishers = clients.publishers(shape.publishers()).await?;
    let keep_alive = publishers.iter().chain(&subscribers).map(|each| each.keep_alive).min();
    let mut run = Run {
        generator: Generator::new(load, clients, publishers, subscribers),
        subject,
        settings,
        progress: clients.progress,
        ping_interval: keep_alive.unwrap_or_default() / 2,
        pinged: Instant::now(),
        delivered: Instant::now(),
    };
    let traffic = match shape {
        Shape::Replay(_) => run.replay(|age| clients.replay(age, load.qos)).await?,
        _ => run.measure().await?,
    };
    // A broker that had dropped them would have had less to search.
    clients.ping(&mut bystanders).await?;
    let bystanders = bystanders.into_iter().map(|connection| connection.stream);
    clients.disconnect(run.generator.into_streams().chain(bystanders)).await;
    Ok(traffic)
}

struct Run<'a> {
    generator: Generator,
    subject: &'a Subject,
    settings: &'a Settings,
    progress: &'a Progress,
    ping_interval: Duration,
    pinged: Instant,
    /// When the count of deliveries last rose.
    delivered: Instant,
}

impl Run<'_> {
    async fn measure(&mut self) -> Result<Traffic, Error> {
        let duration = self.settings.duration;
        self.sustain(MAX_WARM_UP.min(duration / 5), || 0.0).await?;
        let mut latency_ns = Histogram::new_from(&self.generator.take_latency_ns());
        let (start, mut periods) = (self.sample()?, Vec::new());
        let mut end = start;
        while let Some(left) = duration.checked_sub(end.at - start.at) {
            let period = self.settings.every.map_or(left, |every| every.min(left));
            self.sustain(period, || start.at.elapsed().div_duration_f64(duration)).await?;
            // A short run may fall within one pause of the broker.
            while self.generator.deliveries() == start.deliveries && !self.is_stalled() {
                self.tick(TICK).await?;
            }
            let (before, latest_ns) = (end, self.generator.take_latency_ns());
            end = self.sample()?;
            periods.extend(self.settings.every.map(|_| Period {
                rate: (end.deliveries - before.deliveries) as f64
                    / (end.at - before.at).as_secs_f64(),
                p99_us: Latency::of(&latest_ns).p99,
                resident_bytes: end.broker.map(|usage| usage.resident_bytes),
                disk_bytes: self.subject.folder.as_deref().map(process::folder_bytes),
            }));
            latency_ns += latest_ns;
        }
        self.drain().await?;
        Ok(Traffic { periods, ..self.sum_up(start, end, &latency_ns)? })
    }

    /// Publishes for the duration, and then measures the reading of all that.
    async fn replay(
        &mut self,
        subscribe: impl FnOnce(Duration) -> Vec<u8>,
    ) -> Result<Traffic, Error> {
        let (duration, begun) = (self.settings.duration, Instant::now());
        while let Some(left) = duration.checked_sub(begun.elapsed()) {
            self.tick(left).await?;
            self.progress.show(begun.elapsed().div_duration_f64(duration))?;
        }
        self.generator.stop_publishing();
        self.delivered = Instant::now();
        while self.generator.unacknowledged() > 0 {
            if self.is_stalled() {
                return Err(self.stall());
            }
            self.tick(TICK).await?;
        }

        let start = self.sample()?;
        self.generator.send_from_subscribers(&subscribe(begun.elapsed()));
        self.drain().await?;
        let (end, latency_ns) = (self.sample()?, self.generator.take_latency_ns());
        self.sum_up(start, end, &latency_ns)
    }

    fn sum_up(
        &self,
        start: Sample,
        end: Sample,
        latency_ns: &Histogram<u64>,
    ) -> Result<Traffic, Error> {
        let (elapsed, deliveries) = (end.at - start.at, end.deliveries - start.deliveries);
        let loss = self.generator.loss();
        if deliveries == 0 && loss.is_none() {
            return Err(Error::NothingMeasured(self.settings.duration));
        }
        let share = |from, to: Duration| to.saturating_sub(from).div_duration_f64(elapsed);
        Ok(Traffic {
            seconds: elapsed.as_secs_f64(),
            deliveries,
            rate: deliveries as f64 / elapsed.as_secs_f64(),
            latency_us: Latency::of(latency_ns),
            loss,
            load_cpu: share(start.load_cpu, end.load_cpu),
            broker_cpu: start.broker.zip(end.broker).map(|(from, to)| share(from.cpu, to.cpu)),
            periods: Vec::new(),
        })
    }

    async fn sustain(&mut self, period: Duration, fraction: impl Fn() -> f64) -> Result<(), Error> {
        let start = Instant::now();
        while let Some(left) = period.checked_sub(start.elapsed()) {
            self.tick(left).await?;
            self.progress.show(fraction())?;
            if self.is_stalled() {
                return Err(self.stall());
            }
        }
        Ok(())
    }

    /// Waits for what is on its way. Deliveries that never come are loss, and not an error.
    async fn drain(&mut self) -> Result<(), Error> {
        self.generator.stop_publishing();
        while !self.generator.is_drained() && !self.is_stalled() {
            self.tick(TICK).await?;
            self.progress.show(1.0)?;
        }
        if self.generator.unacknowledged() > 0 { Err(self.stall()) } else { Ok(()) }
    }

    async fn tick(&mut self, at_most: Duration) -> Result<(), Error> {
        if self.pinged.elapsed() >= self.ping_interval {
            self.generator.ping();
            self.pinged = Instant::now();
        }
        let before = self.generator.deliveries();
        self.generator.run_for(at_most.min(TICK)).await?;
        if self.generator.deliveries() > before {
            self.delivered = Instant::now();
        }
        Ok(())
    }

    fn is_stalled(&self) -> bool {
        self.delivered.elapsed() >= self.settings.timeout
    }

    fn stall(&self) -> Error {
        Error::Stalled {
            waited: self.settings.timeout,
            undelivered: self.generator.undelivered(),
            unacknowledged: self.generator.unacknowledged(),
        }
    }

    fn sample(&self) -> Result<Sample, Error> {
        let pids = &self.subject.pids;
        Ok(Sample {
            at: Instant::now(),
            deliveries: self.generator.deliveries(),
            load_cpu: process::usage(&[std::process::id()])?.cpu,
            broker: if pids.is_empty() { None } else { Some(process::usage(pids)?) },
        })
    }
}

#[derive(Clone, Copy)]
struct Sample {
    at: Instant,
    deliveries: u64,
    load_cpu: Duration,
    broker: Option<process::Usage>,
}
