//! The audit trail.

use keelmq_storage::request::Request;

use super::*;

const TENANT_ENTRIES: usize = 10_000;

#[test]
fn a_tenant_pushes_out_only_its_own_oldest_entries() {
    let mut node = node();
    node.arrange([put_user("by the operator", in_tenant("acme"))]);
    node.administer(Some("other"), put_role("role@other")).unwrap();
    for number in 0..TENANT_ENTRIES + 5 {
        let (action, target, detail) = (String::new(), number.to_string(), String::new());
        let record =
            order(ACME, Change::Record { tenant: Some("acme".into()), action, target, detail });
        drop(node.ask(|reply| Request::Administer(record.into(), reply)));
        // The bound has to hold for entries from before a restart too.
        if number == 100 {
            node.settle();
            node.lose_power();
        }
    }
    node.settle();

    let targets =
        |trail: Vec<AuditEntry>| Vec::from_iter(trail.into_iter().rev().map(|it| it.target));
    let all = targets(node.trail(OPERATOR));
    assert_eq!(all[..3], ["by the operator", "role@other", "5"]);
    assert_eq!(all.len(), TENANT_ENTRIES + 2);
    assert_eq!(targets(node.trail(Some("other"))), ["role@other"]);
}

#[test]
fn an_entry_is_bounded_and_has_no_hash() {
    let mut node = node();
    let wide = Role { publish: vec!["é".repeat(5000)], ..Role::default() };
    node.arrange(
        [with_password("secret-1", 0), with_password("secret-2", 60)].map(|it| put_user("u", it)),
    );
    node.arrange([Change::PutRole("wide".into(), wide)]);

    let trail = node.trail(OPERATOR);
    let actions = Vec::from_iter(trail.iter().map(|it| (it.number, &*it.action)));
    assert_eq!(actions, [(3, "role.create"), (2, "user.update"), (1, "user.create")]);
    assert!(trail[0].detail.len() < 1100 && trail[0].detail.ends_with('…'));
    assert!(!format!("{trail:?}").contains("secret"));
}
