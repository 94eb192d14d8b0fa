//! Moves what Mosquitto has kept under a mount point into the tenant that stands for it.

use std::borrow::Cow;

use foldhash::HashMap;
use keelmq::Config;
use keelmq_protocol::{Filter, Namespace, TENANT_PREFIX};
use keelmq_session::access::is_reserved;

use super::bridges::BridgeIds;
use super::error::Cause;
use super::record::Record;
use super::report::Report;
use super::store::Store;
use crate::import::Mount;

/// The tenants of the config's listeners.
pub struct Tenants {
    all: Vec<Tenant>,
    /// For each client of a mount point, its index in `all`.
    clients: HashMap<Box<str>, usize>,
}

pub struct Tenant {
    mount: Mount,
    pub namespace: Namespace,
}

impl Tenants {
    pub fn new(config: &Config, given: &[Mount]) -> Result<Self, Cause> {
        let mut all = Vec::<Tenant>::new();
        for name in config.listeners.iter().filter_map(|listener| listener.tenant.as_deref()) {
            let mount = given.iter().rfind(|it| it.tenant == name).cloned();
            let mount = mount.unwrap_or_else(|| Mount::usual(name));
            match all.iter().find(|other| other.mount.overlaps(&mount)) {
                Some(other) if other.mount == mount => continue,
                Some(other) => {
                    return Err(Cause::MountsOverlap(other.mount.tenant.clone(), name.into()));
                }
                None => {}
            }
            let namespace = Namespace::new(name).map_err(|_| Cause::NoSuchTenant(name.into()))?;
            all.push(Tenant { mount, namespace });
        }
        match given.iter().find(|it| all.iter().all(|known| known.mount.tenant != it.tenant)) {
            Some(unknown) => Err(Cause::NoSuchTenant(unknown.tenant.clone())),
            None => Ok(Self { all, clients: HashMap::default() }),
        }
    }

    /// Finds each client's tenant by its listener. If Mosquitto has forgotten that, the subscriptions
    /// tell, as those of a mounted client all start with its prefix.
    pub fn place_clients(
        &mut self,
        (store, config): (&dyn Store, &Config),
        bridges: &BridgeIds<'_>,
        report: &mut Report,
    ) -> Result<(), Cause> {
        if self.all.is_empty() {
            return Ok(());
        }
        let mut by_filters: HashMap<Box<str>, Vec<Option<usize>>> = HashMap::default();
        store.for_each(&mut |_, record| {
            match record {
                Record::Client(client) if bridges.find(client.id).is_none() => {
                    match self.of_port(config, client.login.map_or(0, |login| login.port)) {
                        Some(index) => self.clients.extend(index.map(|it| (client.id.into(), it))),
                        None => _ = by_filters.insert(client.id.into(), Vec::new()),
                    }
                }
                Record::Subscription(id, filter, _) => {
                    let index = self.all.iter().position(|it| it.local(filter).is_some());
                    let seen = by_filters.get_mut(id).filter(|seen| !seen.contains(&index));
                    seen.into_iter().for_each(|seen| seen.push(index));
                }
                _ => {}
            }
            Ok(())
        })?;
        let has_others = config.listeners.iter().any(|listener| listener.tenant.is_none());
        for (id, seen) in by_filters {
            let [Some(index)] = seen[..] else { continue };
            if has_others {
                let kind = "the listener of a session is unknown, so it is in the tenant whose mount \
                    point all its subscriptions are under";
                report.warn(kind, format_args!("{id:?}"));
            }
            self.clients.insert(id, index);
        }
        Ok(())
    }

    pub fn of_client(&self, id: &str) -> Option<&Tenant> {
        self.clients.get(id).map(|&index| &self.all[index])
    }

    /// The one whose mount point a topic or a filter is under.
    pub fn of_topic(&self, topic: &str) -> Option<&Tenant> {
        self.all.iter().find(|tenant| tenant.local(topic).is_some())
    }

    /// The client id that Mosquitto's session `id` has here.
    pub fn client_id<'a>(&self, id: &'a str) -> Cow<'a, str> {
        self.of_client(id).map_or(id.into(), |tenant| tenant.namespace.qualify(id).into())
    }

    /// The index of the tenant, if the listeners that may have been on this port agree on it.
    fn of_port(&self, config: &Config, port: u16) -> Option<Option<usize>> {
        let is_its = |it: &&keelmq::config::Listener| port != 0 && it.bind.port() == Some(port);
        let is_known = config.listeners.iter().any(|it| is_its(&it));
        let listeners = config.listeners.iter().filter(|it| !is_known || is_its(it));
        let mut names = listeners.map(|listener| listener.tenant.as_deref());
        let first = names.next()?;
        let index = self.all.iter().position(|it| Some(&*it.mount.tenant) == first);
        names.all(|other| other == first).then_some(index)
    }
}

impl Tenant {
    /// `None` unless the topic is under its mount point.
    pub fn topic(&self, topic: &str) -> Option<String> {
        self.local(topic).map(|local| self.namespace.qualify(local))
    }

    /// The same for a filter, which must also be one that a client could subscribe to.
    pub fn filter(&self, filter: &str) -> Option<String> {
        let local = self.local(filter).filter(|local| Filter::parse(local).is_ok())?;
        Some(self.namespace.qualify_filter(local))
    }

    fn local<'a>(&self, topic: &'a str) -> Option<&'a str> {
        topic.strip_prefix(&self.mount.prefix).filter(|local| !local.is_empty())
    }
}

/// Whether one of Mosquitto's topics would get into a tenant from outside, or pass for the broker's
/// own in one. To Mosquitto, `$tenant/…` was a topic like any other.
pub fn is_intruder(tenants: &Tenants, topic: &str) -> bool {
    let moved = tenants.of_topic(topic).and_then(|tenant| tenant.topic(topic));
    topic.starts_with(TENANT_PREFIX) || moved.is_some_and(|topic| is_reserved(&topic))
}
