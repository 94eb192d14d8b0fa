//! What ends by itself, and what a tenant's token may do.

use std::sync::Arc;

use keelmq_storage::directory::RefusalKind::{Conflict, Forbidden, Invalid, NotFound};
use keelmq_storage::directory::{BanKind, ImportId, ImportStep, Quotas, Row};
use keelmq_storage::request::Request;

use super::*;
use crate::script::A_WHILE;

#[test]
fn a_ban_and_an_overlap_end_on_time_across_a_restart() {
    // With and without a checkpoint, and with some of the time spent down.
    for (up_millis, down_millis) in [(0, 0), (2 * A_WHILE, 0), (2 * A_WHILE, 15_000)] {
        let mut node = node();
        let rotation =
            [with_password("old", 0), with_password("new", 30)].map(|it| put_user("u", it));
        node.arrange(rotation.into_iter().chain([ban("timed", Some(30)), ban("lasting", None)]));
        node.pass(up_millis);
        node.date += down_millis;
        node.lose_power();

        node.pass(29_000 - up_millis - down_millis);
        assert_eq!(banned(&node), ["lasting", "timed"]);
        assert_eq!(node.user("u").unwrap().passwords(), [Some("new"), Some("old")]);
        node.pass(2_000);
        assert_eq!(banned(&node), ["lasting"]);
        assert_eq!(node.user("u").unwrap().passwords(), [Some("new"), None]);
        let change = node.routes.catalog().change_since("u", 0).cloned().unwrap();
        assert_eq!(change.standing.unwrap().passwords[1], None, "open connections are not told");
    }
}

#[test]
fn the_end_of_an_earlier_term_does_not_end_a_later_one() {
    let mut node = node();
    node.arrange([ban("longer", Some(5)), ban("longer", Some(60))]);
    node.arrange([ban("lasting", Some(5)), ban("lasting", None)]);
    node.arrange(
        [("1", 0), ("2", 5), ("3", 60)]
            .map(|(hash, secs)| put_user("u", with_password(hash, secs))),
    );
    node.pass(10_000);
    assert_eq!(banned(&node), ["lasting", "longer"]);
    assert_eq!(node.user("u").unwrap().passwords(), [Some("3"), Some("2")]);
}

#[test]
fn more_bans_than_one_tick_ends_all_end() {
    let mut node = node();
    node.arrange((0..300).map(|number| ban(&number.to_string(), Some(5))));
    node.pass(7_000);
    assert_eq!(banned(&node), [""; 0]);
}

#[test]
fn a_tenant_manages_its_own_users_and_roles_up_to_its_quota() {
    let mut node = node();
    node.arrange([Change::PutTenant(
        "acme".into(),
        Quotas { max_users: Some(2), ..Quotas::default() },
    )]);
    node.arrange([put_user("by the operator", in_tenant("acme"))]);
    let allowed = [
        put_role("role@acme"),
        put_user("pump@acme", with_role("role@acme")),
        put_user("by the operator", with_password("hash", 0)),
    ];
    allowed.into_iter().for_each(|change| _ = node.administer(ACME, change).unwrap());
    assert_eq!(node.user("pump@acme").unwrap().tenant.as_deref(), ACME);
    assert_eq!(node.routes.catalog().roles()["role@acme"].tenant.as_deref(), ACME);

    let third = put_user("third@acme", UserEdit::default());
    assert_eq!(node.administer(ACME, third.clone()).unwrap_err().kind, Conflict);
    node.administer(ACME, Change::DeleteUser("pump@acme".into())).unwrap();
    node.administer(ACME, third).unwrap();
}

#[test]
fn a_tenant_can_neither_change_nor_detect_what_is_not_its_own() {
    let (mut empty, mut node) = (node(), node());
    let foreign_role = Role { tenant: Some("other".into()), ..Role::default() };
    node.arrange([
        put_user("outside", UserEdit::default()),
        put_user("u@other", in_tenant("other")),
    ]);
    node.arrange([put_role("global"), Change::PutRole("r@other".into(), foreign_role.clone())]);
    node.arrange([ban("banned", None), Change::PutTenant("other".into(), Quotas::default())]);
    let before = (node.routes.catalog(), node.counts(), node.trail(OPERATOR));

    let attempts = [
        (put_user("outside", in_tenant("acme")), Forbidden),
        (put_user("u@other", with_password("mine", 0)), Forbidden),
        (put_user("u@acme@other", UserEdit::default()), Forbidden),
        (Change::PutUser("u@other".into(), Expect::Existing, UserEdit::default()), NotFound),
        (Change::PutUser("u@other".into(), Expect::Nothing, UserEdit::default()), Forbidden),
        (put_user("u@acme", in_tenant("other")), Forbidden),
        (put_user("u@acme", with_role("global")), Invalid),
        (put_user("u@acme", with_role("r@other")), Invalid),
        (Change::DeleteUser("outside".into()), NotFound),
        (Change::DeleteUser("u@other".into()), NotFound),
        (put_role("global"), Forbidden),
        (Change::PutRole("r@acme".into(), foreign_role), Forbidden),
        (Change::DeleteRole("global".into()), NotFound),
        (Change::DeleteRole("r@other".into()), NotFound),
        (Change::PutTenant("acme".into(), Quotas::default()), Forbidden),
        (Change::SetTenantToken("acme".into(), Some([0; 32])), Forbidden),
        (Change::DeleteTenant("other".into()), Forbidden),
        (ban("u@other", None), Forbidden),
        (Change::DeleteBan(BanKind::User, "banned".into()), Forbidden),
    ];
    for (change, kind) in attempts {
        let refusal = node.administer(ACME, change.clone()).unwrap_err();
        assert_eq!(refusal.kind, kind, "{change:?}");
        assert_eq!(empty.administer(ACME, change), Err(refusal), "it tells what exists");
    }
    let row = ImportStep::Stage(vec![(1, Row::User("u@other".into(), User::default()))]);
    node.administer(ACME, Change::Import(ImportId(1), ImportStep::Begin { replaces: true }))
        .unwrap();
    assert_eq!(
        node.administer(ACME, Change::Import(ImportId(1), row)).unwrap_err().kind,
        Forbidden
    );
    assert_eq!((node.routes.catalog(), node.counts(), node.trail(OPERATOR)), before);
}

#[test]
fn a_tenant_cannot_take_a_user_out_of_the_tenant() {
    let mut node = node();
    node.administer(ACME, put_user("u@acme", UserEdit::default())).unwrap();
    _ = node.administer(
        ACME,
        put_user("u@acme", UserEdit { tenant: Some(None), ..UserEdit::default() }),
    );
    assert_eq!(node.user("u@acme").unwrap().tenant.as_deref(), ACME);
}

#[test]
fn a_restart_finds_the_catalog_that_the_changes_have_made() {
    for up_millis in [0, 2 * A_WHILE] {
        let mut node = node();
        let range = Change::PutBan(BanKind::Address, "10.0.0.0/8".into(), None, None);
        node.arrange([
            put_role("kept"),
            put_role("gone"),
            Change::DeleteRole("gone".into()),
            range,
        ]);
        node.arrange(["a", "b"].map(|name| put_user(name, in_tenant("acme"))));
        node.arrange([put_user("a", with_role("kept")), Change::DeleteUser("b".into())]);
        node.pass(up_millis);
        let before = (node.routes.catalog(), node.counts());
        node.lose_power();
        assert_eq!((node.routes.catalog(), node.counts()), before);
        assert!(before.0.bans_address([10, 1, 2, 3].into()) && before.1.by_role["kept"] == 1);
    }
}

#[test]
fn a_forgotten_change_casts_doubt_on_few_sessions_and_only_for_its_roles() {
    let mut node = node();
    let long = Vec::from_iter((0..64).map(|it| Arc::from(format!("{it:0>4096}"))));
    node.arrange(long.iter().map(|name: &Arc<str>| put_role(name)).chain([put_role("new")]));
    node.arrange([put_user("pump", UserEdit::default()), put_user("quiet", in_tenant("acme"))]);
    let as_of = node.routes.catalog().version();
    node.arrange([Change::DeleteUser("quiet".into()), put_user("pump", with_role("new"))]);
    for name in (0..70).map(|it| format!("heavy-{it}")) {
        let heavy = UserEdit { roles: Some(long.clone()), ..UserEdit::default() };
        node.arrange([put_user(&name, UserEdit::default()), put_user(&name, heavy)]);
    }
    node.pass(2 * A_WHILE);
    node.lose_power();

    let catalog = node.routes.catalog();
    assert!(catalog.change_since("pump", 0).is_none() && !catalog.remembers_rights_since(as_of));
    assert_eq!(catalog.change_since("quiet", 0).unwrap().standing, None);
    for tenant in [None, Some("acme")] {
        assert_eq!(catalog.possible_roles((tenant, "pump"), as_of).unwrap(), [Arc::from("new")]);
        assert_eq!(catalog.possible_roles((tenant, "pump"), as_of + 2).unwrap(), []);
        assert_eq!(catalog.possible_roles((tenant, "valve"), as_of).unwrap(), []);
        assert_eq!(catalog.possible_roles((tenant, "heavy-0"), as_of), None);
    }
}

#[test]
fn a_name_without_a_password_gets_a_blank_hash_in_each_style() {
    let mut node = node();
    let hashes = [
        "$7$101$c2FsdHNhbHQx$a2V5a2V5a2V5MQ==",
        "$7$101$c2FsdHNhbHQy$a2V5a2V5a2V5Mg==",
        "SCRAM-SHA-256$4096:c2FsdHNhbHQz$a2V5a2V5a2V5:a2V5a2V5a2V6",
        "$6$c2FsdHNhbHQ0$a2V5a2V5a2V5",
    ];
    node.arrange(hashes.map(|hash| put_user(hash, with_password(hash, 0))));
    node.arrange([0, 3].map(|at| Change::DeleteUser(hashes[at].into())));
    node.arrange([put_user("certified", UserEdit::default())]);
    node.pass(2 * A_WHILE);
    node.lose_power();
    for name in ["", "certified", "zzz"] {
        let Answer::User(lookup) = node.consult(Question::User(name.into())) else {
            unreachable!()
        };
        let blanks = [
            "$7$101$AAAAAAAAAAAA$AAAAAAAAAAAAAA==",
            "SCRAM-SHA-256$4096:AAAAAAAAAAAA$AAAAAAAAAAAA:AAAAAAAAAAAA",
        ];
        assert_eq!(*lookup.samples, blanks.map(Box::from));
    }
}

#[test]
fn the_rules_of_a_tenants_roles_are_bounded_together() {
    let mut node = node();
    let role = |name: &str, rules| {
        Change::PutRole(name.into(), Role { deny: vec!["t".into(); rules], ..Role::default() })
    };
    for name in ["a@acme", "b@acme", "b@acme"] {
        node.administer(ACME, role(name, 1000)).unwrap();
    }
    let refusal = node.administer(ACME, role("c@acme", 100)).unwrap_err();
    assert_eq!(refusal.cause, "the rules of all roles in a tenant would exceed 256 KiB");
    node.administer(ACME, role("a@acme", 900)).unwrap();
    node.administer(ACME, role("c@acme", 100)).unwrap();
}

#[test]
fn an_order_counts_only_while_its_token_does() {
    let mut node = node();
    node.arrange([Change::SetTenantToken("acme".into(), Some([2; 32]))]);
    for (name, token) in [("old@acme", [1; 32]), ("new@acme", [2; 32])] {
        let mut order = order(ACME, put_user(name, UserEdit::default()));
        order.actor.token = Some(token);
        node.call(|reply| Request::Administer(Box::new(order), reply));
    }
    assert!(node.user("old@acme").is_none() && node.user("new@acme").is_some());
    assert_eq!(node.trail(OPERATOR)[0].actor.token, None);
}

pub(super) fn ban(user: &str, secs: Option<u64>) -> Change {
    Change::PutBan(BanKind::User, user.into(), secs.map(Duration::from_secs), None)
}

pub(super) fn banned(node: &Node) -> Vec<String> {
    node.routes.catalog().bans(BanKind::User).keys().map(ToString::to_string).collect()
}
