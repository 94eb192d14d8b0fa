//! What MQTT is wrapped in: a PROXY header, TLS and WebSocket.

mod certificate;

pub use self::certificate::Certificate;
