//! What each tenant's clients do, on this node and on the others: how many are connected, and how
//! fast they publish.
//!
//! Each node has a bucket for a tenant's `max_message_rate`. It charges that with its own clients'
//! publishes as they come, and with those on other nodes when it hears of them.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use crossbeam_utils::CachePadded;
use keelmq_protocol::Namespace;
use keelmq_storage::cluster::TenantLoad;
use keelmq_storage::directory::Name;
use keelmq_storage::ids::Incarnation;

use crate::rate::SharedBucket;
use crate::time::Uptime;

/// A tenant that any node has had a client of stays here until the process ends.
pub struct Tenants {
    by_name: Mutex<BTreeMap<Name, Arc<Tenant>>>,
    /// Those whose load the other nodes have to be told.
    changed: Arc<Mutex<Vec<Name>>>,
    workers: usize,
}

struct Tenant {
    namespace: Namespace,
    connections: AtomicU64,
    /// By worker, so that counting needs no lock.
    messages: Box<[CachePadded<AtomicU64>]>,
    /// 0 is no limit.
    max_message_rate: AtomicU64,
    bucket: CachePadded<SharedBucket>,
    elsewhere: Mutex<BTreeMap<Incarnation, TenantLoad>>,
    is_changed: AtomicBool,
    changed: Arc<Mutex<Vec<Name>>>,
}

/// A connection's place in its tenant. Once it is taken, it counts until it is dropped.
pub(crate) struct Seat {
    tenant: Arc<Tenant>,
    worker: u8,
    is_taken: bool,
    /// The qualified topic that its connection has last published to.
    pub(crate) last_topic: RefCell<String>,
}

impl Tenants {
    pub(super) fn new(workers: usize) -> Self {
        Self { by_name: Mutex::default(), changed: Arc::default(), workers }
    }

    /// What each tenant's clients do on this node, in the order of their names.
    pub fn here(&self) -> Vec<(Name, TenantLoad)> {
        lock(&self.by_name).iter().map(|(name, tenant)| (name.clone(), tenant.load())).collect()
    }

    pub(crate) fn seat(&self, namespace: Namespace, worker: usize) -> Seat {
        Seat {
            tenant: self.get(namespace),
            worker: worker as u8,
            is_taken: false,
            last_topic: RefCell::default(),
        }
    }

    pub(crate) fn set_max_message_rate(&self, tenant: &str, max: Option<u64>) {
        let max = max.unwrap_or(0);
        let is_needed = max > 0 || lock(&self.by_name).contains_key(tenant);
        if let Some(tenant) =
            Namespace::new(tenant).ok().filter(|_| is_needed).map(|it| self.get(it))
            && tenant.max_message_rate.swap(max, Relaxed) != max
        {
            tenant.bucket.reset();
        }
    }

    /// Only that worker may call it.
    pub(crate) fn reset_messages(&self, tenant: &str, worker: usize) {
        if let Some(tenant) = lock(&self.by_name).get(tenant) {
            tenant.messages[worker].store(0, Relaxed);
        }
    }

    /// The same for those that have changed since the last call.
    pub(crate) fn take_changed(&self) -> Vec<(Name, TenantLoad)> {
        let by_name = lock(&self.by_name);
        let changed = std::mem::take(&mut *lock(&self.changed));
        let take = |name: Name| {
            let tenant = by_name.get(&name)?;
            // Before the load is read, so that a change in between marks it again.
            tenant.is_changed.store(false, SeqCst);
            Some((name, tenant.load()))
        };
        changed.into_iter().filter_map(take).collect()
    }

    pub(crate) fn set_loads(&self, node: Incarnation, loads: Vec<(Name, TenantLoad)>, now: Uptime) {
        for (name, load) in loads {
            let Ok(tenant) = Namespace::new(&name).map(|it| self.get(it)) else { continue };
            // A node's first word tells of publishes from any time.
            let before = lock(&tenant.elsewhere).insert(node, load).unwrap_or(load);
            tenant.charge(load.messages.saturating_sub(before.messages), now);
        }
    }

    pub(crate) fn forget(&self, node: Incarnation) {
        lock(&self.by_name).values().for_each(|tenant| _ = lock(&tenant.elsewhere).remove(&node));
    }

    fn get(&self, namespace: Namespace) -> Arc<Tenant> {
        let mut by_name = lock(&self.by_name);
        if let Some(known) = by_name.get(namespace.tenant()) {
            return known.clone();
        }
        let name = Name::from(namespace.tenant());
        let tenant = Tenant {
            namespace,
            connections: 0.into(),
            messages: (0..self.workers).map(|_| CachePadded::default()).collect(),
            max_message_rate: 0.into(),
            bucket: CachePadded::default(),
            elsewhere: Mutex::default(),
            is_changed: false.into(),
            changed: self.changed.clone(),
        };
        by_name.entry(name).or_insert(Arc::new(tenant)).clone()
    }
}

impl Tenant {
    fn load(&self) -> TenantLoad {
        let messages = self.messages.iter().map(|count| count.load(Relaxed)).sum();
        TenantLoad { connections: self.connections.load(SeqCst), messages }
    }

    fn connections_elsewhere(&self) -> u64 {
        lock(&self.elsewhere).values().map(|load| load.connections).sum()
    }

    #[inline]
    fn charge(&self, messages: u64, now: Uptime) -> Option<Uptime> {
        let rate = Some(self.max_message_rate.load(Relaxed)).filter(|rate| *rate > 0)?;
        self.bucket.charge(messages, rate, now)
    }

    /// A lone node never takes the mark off, so it adds each tenant once.
    #[cold]
    fn mark_changed(&self) {
        let mut changed = lock(&self.changed);
        changed
            .extend((!self.is_changed.swap(true, SeqCst)).then(|| self.namespace.tenant().into()));
    }
}

impl Seat {
    #[inline]
    pub(crate) fn namespace(&self) -> &Namespace {
        &self.tenant.namespace
    }

    /// Takes it, unless the tenant is known to have `max` connections.
    pub(crate) fn try_take(&mut self, max: u64) -> bool {
        let room = max.saturating_sub(self.tenant.connections_elsewhere());
        let grow = |count: u64| (count < room).then_some(count + 1);
        self.is_taken = self.tenant.connections.try_update(SeqCst, SeqCst, grow).is_ok();
        self.tenant.mark_changed();
        self.is_taken
    }

    pub(crate) fn take(&mut self) {
        if !std::mem::replace(&mut self.is_taken, true) {
            self.tenant.connections.fetch_add(1, SeqCst);
            self.tenant.mark_changed();
        }
    }

    /// Those of the tenant, on all nodes.
    pub(crate) fn connections(&self) -> u64 {
        self.tenant.connections.load(SeqCst) + self.tenant.connections_elsewhere()
    }

    /// Counts a publish, unless the tenant is past its rate.
    pub(crate) fn try_charge(&self, now: Uptime) -> bool {
        let is_within = self.tenant.charge(0, now).is_none();
        if is_within {
            self.charge(now);
        }
        is_within
    }

    /// Counts a publish. If the tenant is past its rate, returns when this connection may go on.
    #[inline]
    pub(crate) fn charge(&self, now: Uptime) -> Option<Uptime> {
        let (tenant, count) = (&*self.tenant, &self.tenant.messages[usize::from(self.worker)]);
        count.store(count.load(Relaxed) + 1, Relaxed);
        if !tenant.is_changed.load(Relaxed) {
            tenant.mark_changed();
        }
        tenant.charge(1, now)
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        if self.is_taken {
            self.tenant.connections.fetch_sub(1, SeqCst);
            self.tenant.mark_changed();
        }
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
