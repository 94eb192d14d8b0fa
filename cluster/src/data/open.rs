//! Puts the data plane together from what a node has stored.

use std::sync::Arc;
use std::time::Instant;

use keelmq_storage::StoreError;
use keelmq_storage::cluster::NodeHost;
use keelmq_storage::lane::{Lane, LaneContext};
use keelmq_storage::store::{Storage, Store};
use keelmq_storage::time::{Clock, ClockReading, Timestamp};

use super::exchange::Exchange;
use super::hub::Hub;
use super::lane::Replicated;
use crate::frame::Network;
use crate::settings::Settings;
use crate::witness::Witness;

/// The parts of the data plane. Each is to be run by a thread.
pub struct Data<N> {
    pub store: Store,
    pub exchange: Arc<Exchange>,
    pub hub: Hub<N>,
    pub lanes: Vec<Lane<Replicated>>,
    /// Where the broker's clock resumes.
    pub time: ClockReading,
    /// Whether the store holds any session or message.
    pub has_data: bool,
}

impl<N: Network> Data<N> {
    /// `wall` is the date in milliseconds, and `seed` differs at each start.
    pub fn open(
        witness: &Arc<Witness>,
        settings: &Settings,
        storage: Storage,
        (host, network): (Arc<dyn NodeHost>, N),
        wall: Timestamp,
        seed: u64,
    ) -> Result<Self, StoreError> {
        let time = storage.journal.resume_clock(wall)?;
        let (clock, mut random) =
            (Clock::starting_at(Instant::now(), time), fastrand::Rng::with_seed(seed));
        let exchange =
            Arc::new(Exchange::new(settings.store.lanes.min(settings.store.shards.into())));
        let store = Store::new(
            settings.store.clone(),
            storage,
            clock,
            host.clone(),
            Some(exchange.clone()),
        );
        let (mut lanes, mut has_data) = (Vec::new(), false);
        for index in 0..store.lanes() {
            let context = LaneContext::new(&store, index, time, random.u64(..));
            let replicated = Replicated::open(
                witness.clone(),
                settings,
                exchange.clone(),
                &context,
                &mut random,
            )?;
            has_data |= replicated.has_data();
            lanes.push(Lane::new(context, replicated));
        }
        let hub = Hub::new(
            witness.clone(),
            settings.clone(),
            (store.clone(), exchange.clone()),
            (host, network),
            random,
        );
        Ok(Self { store, exchange, hub, lanes, time, has_data })
    }
}
