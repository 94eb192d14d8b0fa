//! What the commit thread calls to reach the workers and the routes.
//!
//! A lone node uses `store`. A cluster uses `cluster`, which adds leases and relays to it.

mod cluster;
mod store;

pub use self::cluster::ClusterHost;
pub use self::store::StoreHost;
