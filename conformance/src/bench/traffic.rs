//! The course of a scenario with traffic: connect, warm up, measure, drain, clean up.

use std::time::{Duration, Instant};

use hdrhistogram::Histogram;

use super::clients::Clients;
use super::footprint::Counters;
use super::load::Generator;
use super::scenario::{Load, Shape};
use super::{Error, Footprint, Latency, Period, Progress, Settings, Subject, Traffic, process};

/// How often the generator is looked in on.
const TICK: Duration = Duration::from_millis(100);
/// A smaller message counts as this much of a backlog, which bounds the broker's overhead too.
const MIN_QUEUED_BYTES: usize = 4096;

pub async fn measure(
    clients: &Clients<'_>,
    load: Load,
    subject: &Subject,
) -> Result<Traffic, Error> {
    let (settings, shape) = (clients.settings, load.shape);
    process::allow_connections(shape.publishers() + shape.receivers())?;
    let mut bystanders = clients.bystanders().await?;
    let mut subscribers = clients.subscribers(load).await?;
    let publishers = clients.publishers(shape.publishers()).await?;
    let keep_alive = publishers.iter().chain(&subscribers).map(|each| each.keep_alive).min();
    if let Shape::Backlog(_) = shape {
        clients.disconnect(subscribers.drain(..).map(|connection| connection.stream)).await;
    }
    let mut run = Run {
        generator: Generator::new(load, clients, publishers, subscribers),
        payload_bytes: load.payload_bytes,
        subject,
        settings,
        progress: clients.progress,
        ping_interval: keep_alive.unwrap_or_default() / 2,
        pinged: Instant::now(),
        advanced: Instant::now(),
    };
    let traffic = match shape {
        Shape::Replay(_) => run.replay(|age| clients.replay(age, load.qos)).await?,
        Shape::Backlog(_) => run.backlog(clients, load).await?,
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
    payload_bytes: usize,
    subject: &'a Subject,
    settings: &'a Settings,
    progress: &'a Progress,
    ping_interval: Duration,
    pinged: Instant,
    /// When the count of deliveries or of acknowledgements last rose.
    advanced: Instant,
}

impl Run<'_> {
    async fn measure(&mut self) -> Result<Traffic, Error> {
        let duration = self.settings.duration;
        self.sustain(self.settings.warm_up(), || 0.0).await?;
        let mut latency_ns = Histogram::new_from(&self.generator.take_latency_ns());
        let (start, mut periods) = (self.sample()?, Vec::new());
        let mut end = start.clone();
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
        Ok(Traffic {
            periods,
            ..self.sum_up(&start, &end, end.deliveries - start.deliveries, &latency_ns)?
        })
    }

    /// Publishes for the duration, and then measures the reading of all that.
    async fn replay(
        &mut self,
        subscribe: impl FnOnce(Duration) -> Vec<u8>,
    ) -> Result<Traffic, Error> {
        let begun = Instant::now();
        self.fill().await?;
        let start = self.sample()?;
        self.generator.send_from_subscribers(&subscribe(begun.elapsed()));
        self.drain().await?;
        let (end, latency_ns) = (self.sample()?, self.generator.take_latency_ns());
        self.sum_up(&start, &end, end.deliveries - start.deliveries, &latency_ns)
    }

    /// Measures publishing to offline sessions, and then checks that they get all of it.
    async fn backlog(&mut self, clients: &Clients<'_>, load: Load) -> Result<Traffic, Error> {
        let bytes = match self.settings.backlog {
            Some(mib) => u64::from(mib.get()) << 20,
            None => process::room_for_backlog(self.subject.folder.as_deref())?,
        };
        self.generator.stop_after(bytes / load.payload_bytes.max(MIN_QUEUED_BYTES) as u64);
        let start = self.sample()?;
        self.fill().await?;
        let end = self.sample()?;

        self.generator.attach(clients.resume(load).await?);
        self.advanced = Instant::now();
        self.drain().await?;
        let latency_ns = self.generator.take_latency_ns();
        self.sum_up(&start, &end, end.acknowledged, &latency_ns)
    }

    /// Publishes while nobody reads, for the duration at most, and waits for the acknowledgements.
    async fn fill(&mut self) -> Result<(), Error> {
        let (duration, begun) = (self.settings.duration, Instant::now());
        self.sustain(duration, || begun.elapsed().div_duration_f64(duration)).await?;
        self.generator.stop_after(0);
        while self.generator.unacknowledged() > 0 {
            if self.is_stalled() {
                return Err(self.stall());
            }
            self.tick(TICK).await?;
        }
        Ok(())
    }

    /// The rate is that of `deliveries` from `start` to `end`. Call this once the run has drained.
    fn sum_up(
        &self,
        start: &Sample,
        end: &Sample,
        deliveries: u64,
        latency_ns: &Histogram<u64>,
    ) -> Result<Traffic, Error> {
        let (elapsed, drained) = (end.at - start.at, self.sample()?);
        let published_bytes =
            (drained.acknowledged - start.acknowledged) * self.payload_bytes as u64;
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
            footprint: Footprint::new(
                [start, end, &drained].map(|it| &it.counters),
                published_bytes,
            ),
            periods: Vec::new(),
        })
    }

    async fn sustain(&mut self, period: Duration, fraction: impl Fn() -> f64) -> Result<(), Error> {
        let start = Instant::now();
        while let Some(left) = period.checked_sub(start.elapsed())
            && self.generator.is_publishing()
        {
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
        self.generator.stop_after(0);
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
        let count = |generator: &Generator| generator.deliveries() + generator.acknowledged();
        let before = count(&self.generator);
        self.generator.run_for(at_most.min(TICK)).await?;
        if count(&self.generator) > before {
            self.advanced = Instant::now();
        }
        Ok(())
    }

    fn is_stalled(&self) -> bool {
        self.advanced.elapsed() >= self.settings.timeout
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
            acknowledged: self.generator.acknowledged(),
            load_cpu: process::usage(&[std::process::id()])?.cpu,
            broker: if pids.is_empty() { None } else { Some(process::usage(pids)?) },
            counters: Counters::read(pids),
        })
    }
}

#[derive(Clone)]
struct Sample {
    at: Instant,
    deliveries: u64,
    acknowledged: u64,
    load_cpu: Duration,
    broker: Option<process::Usage>,
    counters: Counters,
}
