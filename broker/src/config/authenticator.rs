//! The check that an embedding program supplies.

use std::fmt;
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;

/// Decides who a client is, before any configured method does. ACLs then apply as to any user.
///
/// It runs on a thread that serves connections, so it must not block. A client for which it takes
/// longer than `limits.connect_timeout` is refused.
///
/// ```
/// use keelmq::{Authenticator, Config, Verdict};
///
/// let mut config = Config::default();
/// config.auth.authenticator = Some(Authenticator::new(|credentials| async move {
///     match credentials.peer.ip().is_loopback() {
///         true => Verdict::Accept { user: "local".into() },
///         false => Verdict::Pass,
///     }
/// }));
/// ```
#[derive(Clone)]
pub struct Authenticator(Arc<dyn Fn(Credentials) -> Pending + Send + Sync>);

type Pending = Pin<Box<dyn Future<Output = Verdict>>>;

/// What a client has presented. None of it is verified.
#[derive(Clone)]
#[non_exhaustive]
pub struct Credentials {
    pub client_id: String,
    pub username: Option<String>,
    pub password: Option<Vec<u8>>,
    /// 127.0.0.1:0 on a Unix socket.
    pub peer: SocketAddr,
    /// The `bind` of the listener that it came through. The IP address is 127.0.0.1 for `localhost`,
    /// and 0.0.0.0 for `*` and any other host name. A Unix socket is 127.0.0.1:0.
    pub listener: SocketAddr,
}

#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Verdict {
    Accept {
        user: String,
    },
    Refuse,
    /// Leaves it to the configured methods.
    Pass,
}

impl Authenticator {
    pub fn new<F>(check: impl Fn(Credentials) -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Verdict> + 'static,
    {
        Self(Arc::new(move |credentials| Box::pin(check(credentials))))
    }

    pub(crate) fn ask(&self, credentials: Credentials) -> Pending {
        self.0(credentials)
    }
}

impl PartialEq for Authenticator {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl fmt::Debug for Authenticator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Authenticator").finish_non_exhaustive()
    }
}
