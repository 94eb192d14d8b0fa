//! What the commit thread calls to reach the workers and the routes.

mod cluster;
mod store;

pub use self::cluster::ClusterHost;
pub use self::store::StoreHost;
