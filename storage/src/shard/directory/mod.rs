//! The state machine of the [directory](crate::directory). It is empty in all shards but one.
//!
//! `records` writes users and the catalog, and keeps what follows from them in step. `rules` says
//! what may be written, and by whom. `orders` and `imports` join the two, and `trail` records it.

mod imports;
pub(crate) mod keys;
mod orders;
mod questions;
mod records;
mod rules;
mod styles;
mod trail;

use std::collections::{BTreeMap, VecDeque};

use serde::{Deserialize, Serialize};

use self::imports::Imports;
use self::records::Records;
pub(crate) use self::styles::Styles;
use self::trail::Trail;
use super::context::ShardContext;
use super::effects::Effects;
use super::tables::Tables;
use crate::directory::{Catalog, CatalogChange, ImportId, Marks, Order, OrderId, Outcome, Row};
use crate::disk::Family;
use crate::error::StoreError;
use crate::format::encode;
use crate::time::Timestamp;

/// A proposer asks for its outcome at once, so far fewer than this many orders come between.
const OUTCOMES: usize = 4096;

#[derive(Default)]
pub(crate) struct Directory {
    records: Records,
    imports: Imports,
    trail: Trail,
    /// These are not stored. A replica that has loaded a checkpoint since does not know them.
    outcomes: VecDeque<(OrderId, Outcome)>,
}

/// The value of the key `h`. The order of its fields is part of the stored format.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct DirectoryHeader {
    pub(crate) marks: Marks,
    pub(crate) users: u64,
    /// How many roles, tenants and bans there are. Only a repair reads it, to tell what is lost.
    pub(crate) others: u64,
    /// The same for the latest changes to users.
    pub(crate) changed_users: u64,
    /// A lower bound on the first timer.
    pub(crate) first_timer: Option<Timestamp>,
    pub(crate) last_audit: u64,
    pub(crate) styles: Styles,
    pub(crate) imports: BTreeMap<ImportId, imports::Import>,
}

/// What a change to the directory may use of its shard.
struct DirectoryContext<'a> {
    now: Timestamp,
    tables: &'a mut Tables,
    effects: &'a mut dyn Effects,
}

impl Directory {
    pub(super) fn load(stored: &Tables) -> Result<Self, StoreError> {
        let header = stored.load(Family::Directory, &stored.key(&[], &[keys::HEADER]))?;
        let Some(header) = header else { return Ok(Self::default()) };
        Ok(Self {
            records: Records::load(&header, stored)?,
            trail: Trail { last: header.last_audit },
            imports: Imports(header.imports),
            outcomes: VecDeque::new(),
        })
    }

    pub(crate) fn catalog(&self) -> &Catalog {
        &self.records.catalog
    }

    /// The audit trail does not count.
    pub(super) fn is_empty(&self) -> bool {
        self.records.counts.users + self.catalog().records() == 0 && self.imports.0.is_empty()
    }

    /// When it next needs a `Tick`.
    #[inline]
    pub(super) fn deadline(&self) -> Option<Timestamp> {
        self.records.first_timer.into_iter().chain(self.imports.deadline()).min()
    }

    pub(super) fn apply(
        &mut self,
        context: &mut ShardContext,
        order: Order,
        effects: &mut impl Effects,
    ) -> Result<(), StoreError> {
        let cx = &mut DirectoryContext { now: context.now, tables: &mut context.tables, effects };
        let id = order.id;
        let outcome = orders::carry_out(self, order, cx)?;
        if self.outcomes.len() == OUTCOMES {
            self.outcomes.pop_front();
        }
        self.outcomes.push_back((id, outcome));
        self.save(cx.tables);
        Ok(())
    }

    /// For a data folder that is being made. The next order saves the header.
    pub(super) fn add_new(
        &mut self,
        context: &mut ShardContext,
        row: Row,
        effects: &mut impl Effects,
    ) {
        let cx = &mut DirectoryContext { now: context.now, tables: &mut context.tables, effects };
        match row {
            Row::Role(name, role) => {
                self.records.change(CatalogChange::Role(name, Some(role.into())), cx)
            }
            Row::User(name, user) => self.records.set_user(&name, (None, Some(&user)), cx),
        }
    }

    /// Ends the bans and the overlaps that are due, and does the next slice of an import.
    pub(super) fn tick(
        &mut self,
        context: &mut ShardContext,
        effects: &mut impl Effects,
    ) -> Result<(), StoreError> {
        if self.deadline().is_none_or(|at| at > context.now) {
            return Ok(());
        }
        let cx = &mut DirectoryContext { now: context.now, tables: &mut context.tables, effects };
        self.records.run_timers(cx)?;
        self.imports.advance(&mut self.records, cx)?;
        self.save(cx.tables);
        Ok(())
    }

    /// After a repair, which may have lost any of the latest changes. Returns whether there was any.
    pub(crate) fn doubt_changes(&mut self, tables: &mut Tables) -> bool {
        let was_in_use = !self.is_empty() || self.catalog().version() > 0;
        if was_in_use {
            self.records.catalog.forget_all();
            self.save(tables);
        }
        was_in_use
    }

    fn save(&self, tables: &mut Tables) {
        let header = DirectoryHeader {
            marks: self.catalog().marks,
            users: self.records.counts.users,
            others: self.catalog().records(),
            changed_users: self.catalog().changed_users(),
            first_timer: self.records.first_timer,
            last_audit: self.trail.last,
            styles: self.records.styles.clone(),
            imports: self.imports.0.clone(),
        };
        tables.put(Family::Directory, keys::header(), encode(&header));
    }
}
