//! What MQTT is wrapped in: a PROXY header, TLS and WebSocket, from the outside in.
//!
//! Start at `acceptor` for clients, and at `dial` for bridges.

mod acceptor;
mod connection_rate;
mod dial;
mod handshake_pool;
mod incoming;
mod metered;
mod proxy;
mod stream;
mod tls;
mod websocket;

pub use self::acceptor::{Acceptor, ClientStream};
pub use self::connection_rate::ConnectionRate;
pub use self::dial::{dial, load_connector};
pub use self::handshake_pool::HandshakePool;
pub use self::incoming::{Arrival, Incoming};
pub use self::stream::Stream;
pub use self::tls::{
    Certificate, ClientVerifier, Connector, FileError, Server as TlsServer, check_client_ca,
    client_config, explain_distrust,
};
