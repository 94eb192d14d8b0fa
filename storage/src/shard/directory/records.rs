//! Writes users and the entries of the catalog, with their counts and their timers.

use std::collections::BTreeMap;

use super::keys::{self, Counted, Ending, HEAD_LEN};
use super::{DirectoryContext, DirectoryHeader, Styles};
use crate::directory::{
    Ban, BanKind, Catalog, CatalogChange, Counts, Name, SHARD, Standing, User, UserChange,
};
use crate::disk::{Family, Scan};
use crate::error::StoreError;
use crate::format::{decode, encode};
use crate::shard::tables::Tables;
use crate::time::Timestamp;

/// How many bans and overlaps one `Tick` ends.
const TIMERS_PER_TICK: usize = 256;

#[derive(Default)]
pub(super) struct Records {
    pub(super) catalog: Catalog,
    pub(super) counts: Counts,
    pub(super) styles: Styles,
    /// The weight of all roles.
    pub(super) role_bytes: usize,
    /// A lower bound.
    pub(super) first_timer: Option<Timestamp>,
}

impl Records {
    pub(super) fn load(header: &DirectoryHeader, stored: &Tables) -> Result<Self, StoreError> {
        let (mut catalog, mut counts) = (Catalog::default(), Counts::default());
        (catalog.marks, counts.users) = (header.marks, header.users);
        stored.scan_range(Family::Directory, keys::range(SHARD, keys::CATALOG), |_, value| {
            decode(Family::Directory, value).map(|entry| catalog.insert(entry))
        })?;
        stored.scan_range(Family::Directory, keys::range(SHARD, keys::COUNT), |key, value| {
            let count = decode(Family::Directory, value)?;
            match decode(Family::Directory, &key[HEAD_LEN..])? {
                Counted::UsersOfTenant(name) => _ = counts.by_tenant.insert(name, count),
                Counted::UsersWithRole(name) => _ = counts.by_role.insert(name, count),
                Counted::Trail(_) | Counted::Deletion(_) => {}
            }
            Ok(())
        })?;
        stored.scan_range(
            Family::Directory,
            keys::range(SHARD, keys::FORGOTTEN),
            |key, value| {
                let class = decode(Family::Directory, &key[HEAD_LEN..])?;
                decode(Family::Directory, value).map(|it| _ = catalog.forgotten.insert(class, it))
            },
        )?;
        let role_bytes = catalog.roles().values().map(|role| role.weight()).sum();
        let (styles, first_timer) = (header.styles.clone(), header.first_timer);
        Ok(Self { catalog, counts, styles, role_bytes, first_timer })
    }

    pub(super) fn user(name: &str, tables: &Tables) -> Result<Option<User>, StoreError> {
        tables.load(Family::Directory, &keys::user(name))
    }

    /// Replaces `old`, which is what is stored. `None` deletes the user.
    pub(super) fn set_user(
        &mut self,
        name: &Name,
        (old, new): (Option<&User>, Option<&User>),
        cx: &mut DirectoryContext<'_>,
    ) {
        if old == new {
            return;
        }
        match new {
            Some(user) => cx.tables.put(Family::Directory, keys::user(name), encode(user)),
            None => cx.tables.delete(Family::Directory, keys::user(name)),
        }
        old.into_iter().for_each(|user| self.count(user, -1, cx.tables));
        new.into_iter().for_each(|user| self.count(user, 1, cx.tables));
        let ends = [old, new].map(|user| Some(user?.previous_password.as_ref()?.1));
        self.move_timer(ends, &Ending::Overlap(name.clone()), cx.tables);
        self.announce_user(name, old.map(User::standing), new.map(User::standing), cx);
    }

    pub(super) fn set_ban(
        &mut self,
        (kind, value): (BanKind, Name),
        ban: Option<Ban>,
        cx: &mut DirectoryContext<'_>,
    ) {
        let ends = [self.catalog.bans(kind).get(&value), ban.as_ref()].map(|ban| ban?.until);
        self.move_timer(ends, &Ending::Ban(kind, value.clone()), cx.tables);
        self.change(CatalogChange::Ban(kind, value, ban), cx);
    }

    /// Makes the catalog's next version, here and on all nodes.
    pub(super) fn change(&mut self, change: CatalogChange, cx: &mut DirectoryContext<'_>) {
        use CatalogChange::{Ban, Role, Tenant};
        if let Role(name, new) = &change {
            let old = self.catalog.roles().get(name);
            if old == new.as_ref() {
                return;
            }
            self.role_bytes += new.as_ref().map_or(0, |role| role.weight());
            self.role_bytes -= old.map_or(0, |role| role.weight());
        }
        match &change {
            Role(_, None) | Tenant(_, None) | Ban(.., None) => {
                cx.tables.delete(Family::Directory, keys::catalog(&change))
            }
            _ => cx.tables.put(Family::Directory, keys::catalog(&change), encode(&change)),
        }
        cx.effects.catalog(&change);
        for (user, class) in self.catalog.apply(change) {
            cx.tables.delete(Family::Directory, keys::changed_user(&user));
            if let Some((class, it)) =
                class.and_then(|it| self.catalog.forgotten.get_key_value(&it))
            {
                cx.tables.put(Family::Directory, keys::forgotten(class), encode(it));
            }
        }
    }

    pub(super) fn run_timers(&mut self, cx: &mut DirectoryContext<'_>) -> Result<(), StoreError> {
        let Some(first) = self.first_timer.filter(|at| *at <= cx.now) else { return Ok(()) };
        let (mut from, until) = keys::range(SHARD, keys::TIMER);
        from.extend(first.0.to_be_bytes());
        let (mut due, mut next) = (Vec::new(), None);
        cx.tables.scan(Family::Directory, &from, &until, |key, _| {
            let damage = || StoreError::inconsistent(Family::Directory, "a timer is too short");
            let (at, ending) = key[HEAD_LEN..].split_first_chunk().ok_or_else(damage)?;
            let at = Timestamp(u64::from_be_bytes(*at));
            if at > cx.now || due.len() == TIMERS_PER_TICK {
                next = Some(at);
                return Ok(Scan::Stop);
            }
            due.push(decode(Family::Directory, ending)?);
            Ok(Scan::Next)
        })?;
        self.first_timer = next;
        for ending in due {
            match ending {
                Ending::Ban(kind, value) => self.set_ban((kind, value), None, cx),
                Ending::Overlap(name) => {
                    let old = Self::user(&name, cx.tables)?;
                    let new = old.clone().map(|user| User { previous_password: None, ..user });
                    self.set_user(&name, (old.as_ref(), new.as_ref()), cx);
                }
            }
        }
        Ok(())
    }

    /// A new user is announced only if the catalog still says that it is deleted.
    fn announce_user(
        &mut self,
        name: &Name,
        old: Option<Standing>,
        new: Option<Standing>,
        cx: &mut DirectoryContext<'_>,
    ) {
        let earlier = self.catalog.change_since(name, 0).map(|it| it.rights_version);
        if old == new || (old.is_none() && earlier.is_none()) {
            return;
        }
        let [was, is] = [&old, &new].map(|it| it.as_ref().map(|it| (&it.tenant, &it.roles)));
        let version = self.catalog.version() + 1;
        let rights_version = if was == is { earlier.unwrap_or(0) } else { version };
        let tenant = is.or(was).and_then(|(tenant, _)| tenant.clone());
        let change = UserChange { version, rights_version, standing: new, tenant };
        self.change(CatalogChange::User(name.clone(), change), cx);
    }

    fn count(&mut self, user: &User, sign: i64, tables: &mut Tables) {
        let mut add = |counts: &mut BTreeMap<Name, u64>, name: &Name, counted: fn(_) -> _| {
            let key = keys::count(&counted(name.clone()));
            match counts.remove(name).unwrap_or(0).saturating_add_signed(sign) {
                0 => tables.delete(Family::Directory, key),
                count => {
                    counts.insert(name.clone(), count);
                    tables.put(Family::Directory, key, encode(&count));
                }
            }
        };
        user.password.iter().for_each(|hash| self.styles.count(hash, sign));
        let Counts { users, by_tenant, by_role } = &mut self.counts;
        *users = users.saturating_add_signed(sign);
        user.tenant.iter().for_each(|tenant| add(by_tenant, tenant, Counted::UsersOfTenant));
        user.roles.iter().for_each(|role| add(by_role, role, Counted::UsersWithRole));
    }

    fn move_timer(
        &mut self,
        [old, new]: [Option<Timestamp>; 2],
        ending: &Ending,
        tables: &mut Tables,
    ) {
        old.into_iter().for_each(|at| tables.delete(Family::Directory, keys::timer(at, ending)));
        if let Some(at) = new {
            tables.put(Family::Directory, keys::timer(at, ending), Vec::new());
            self.first_timer = Some(self.first_timer.map_or(at, |first| first.min(at)));
        }
    }
}
