//! Decides whom an imported session belongs to.
//!
//! Only its owner may resume a session. So the owner must be who the client will be when it comes
//! back, and that depends on the listener: without a login there, it is anonymous whatever it says.

use std::sync::Arc;

use keelmq::Config;
use keelmq::config::Listener;
use keelmq_storage::identity::{Identity, Scope};

use super::record::Login;

pub struct Owners {
    listeners: Vec<ListenerLogin>,
    unclaimed: Identity,
}

struct ListenerLogin {
    port: Option<u16>,
    checks_names: bool,
    allows_anonymous: bool,
    scope: Option<Arc<Scope>>,
}

impl Owners {
    pub fn new(config: &Config) -> Self {
        let login = |listener: &Listener| ListenerLogin {
            port: listener.bind.port(),
            checks_names: config.checks_user_names(listener),
            allows_anonymous: config.allows_anonymous(listener),
            scope: listener.auth.acl_file.as_deref().map(Scope::acl_file).map(Arc::new),
        };
        let unclaimed = Identity { user: None, scope: Some(Arc::new(Scope::Unclaimed)) };
        Self { listeners: config.listeners.iter().map(login).collect(), unclaimed }
    }

    /// The session is unclaimed unless all listeners that its client may use agree on who that is.
    pub fn identify(&self, login: Option<Login<'_>>) -> Identity {
        let port = login.map(|login| login.port).filter(|port| *port != 0);
        let is_its = |it: &ListenerLogin| port.is_some() && port == it.port;
        let is_known = self.listeners.iter().any(is_its);
        let mut identities = self.listeners.iter().filter(|it| !is_known || is_its(it)).map(|it| {
            let user = if it.checks_names { login?.user.map(Arc::from) } else { None };
            // When it restarts, Mosquitto up to 2.0.15 gives an anonymous session the name of another.
            let is_doubtful = user.is_some() && port.is_none() && it.allows_anonymous;
            (!is_doubtful).then(|| Identity { user, scope: it.scope.clone() })
        });
        let first = identities.next().flatten();
        let agreed = first.filter(|first| identities.all(|other| other.as_ref() == Some(first)));
        agreed.unwrap_or_else(|| self.unclaimed.clone())
    }
}
