//! An import is made whole or not at all.

use std::ops::Range;

use keelmq_storage::directory::{ImportId, ImportStep, Quotas, RefusalKind, Row};
use keelmq_storage::disk::Family;
use keelmq_storage::request::Request;

use super::*;
use crate::script::A_WHILE;

const IMPORT: ImportId = ImportId(7);

/// Several slices of a merge.
const ROWS: u64 = 1000;

#[test]
fn a_refused_row_is_named_and_leaves_nothing() {
    let unknown_role = User { roles: ["missing".into()].into(), ..User::default() };
    let bad_rows = [
        (row("5"), RefusalKind::Invalid),
        (row("existing"), RefusalKind::Conflict),
        (Row::User("new".into(), unknown_role), RefusalKind::Invalid),
    ];
    for (bad, kind) in bad_rows {
        let mut node = node();
        node.arrange([put_user("existing", UserEdit::default())]);
        let before = keys_on_disk(&mut node);
        let role = ImportStep::Stage(vec![(0, Row::Role("role".into(), Role::default()))]);
        node.arrange([ImportStep::Begin { replaces: false }, role, rows(0..300)].map(step));

        let last = ImportStep::Stage(vec![(301, row("sound")), (302, bad)]);
        let refusal = node.administer(OPERATOR, step(last)).unwrap_err();
        assert_eq!((refusal.kind, refusal.row), (kind, Some(302)), "{}", refusal.cause);
        for count in 301..=303 {
            assert!(node.administer(OPERATOR, step(ImportStep::Commit(count))).is_err());
        }
        assert_eq!(keys_on_disk(&mut node), before);
        assert_eq!((node.counts().users, node.routes.catalog().roles().len()), (1, 0));
    }
}

#[test]
fn a_commit_is_refused_if_a_step_was_lost() {
    let mut node = staged(0..10);
    assert!(node.administer(OPERATOR, step(ImportStep::Commit(20))).is_err());
    node.pass(A_WHILE);
    assert_eq!((node.counts().users, is_importing(&mut node)), (0, false));
}

#[test]
fn an_abandoned_import_is_never_seen_and_is_discarded_even_after_a_restart() {
    let mut node = staged(0..ROWS);
    node.pass(30_000);
    node.lose_power();
    assert_eq!((node.user("0"), is_importing(&mut node)), (None, true));
    node.pass(31_000);
    assert!(!is_importing(&mut node));
    assert!(node.administer(OPERATOR, step(ImportStep::Commit(ROWS))).is_err());
    assert_eq!(keys_on_disk(&mut node), 1, "only the header is left");
}

#[test]
fn a_change_during_the_merge_comes_after_the_import() {
    let mut node = staged(0..ROWS);
    // In one log entry, so that no slice is merged between them. These two rows are the last.
    let changes = [
        step(ImportStep::Commit(ROWS)),
        Change::DeleteUser("999".into()),
        put_user("998", with_password("later", 0)),
    ];
    for change in changes {
        drop(node.ask(|reply| Request::Administer(order(OPERATOR, change).into(), reply)));
    }
    node.pass(A_WHILE);
    assert_eq!((node.user("999"), node.counts().users), (None, ROWS - 1));
    assert_eq!(node.user("998").unwrap().password.as_deref(), Some("later"));
}

#[test]
fn a_crash_during_the_merge_does_not_keep_it_from_finishing() {
    let mut interrupted = 0;
    for has_checkpoint in [false, true] {
        let mut node = staged(0..3 * ROWS);
        node.pass(if has_checkpoint { A_WHILE } else { 0 });
        let commit = order(OPERATOR, step(ImportStep::Commit(3 * ROWS)));
        node.call(|reply| Request::Administer(commit.into(), reply));
        interrupted += u32::from(node.counts().users < 3 * ROWS);
        node.lose_power();
        node.pass(A_WHILE);
        assert_eq!((node.counts().users, is_importing(&mut node)), (3 * ROWS, false));
        assert_eq!(node.trail(OPERATOR).len(), 1);
    }
    assert_eq!(interrupted, 2, "the merge was over before the crash");
}

#[test]
fn a_row_that_replaces_a_user_keeps_the_password_and_the_tenant_that_it_lacks() {
    let mut node = node();
    node.arrange([
        put_role("role"),
        put_user("0", with_password("hash", 0)),
        put_user("0", in_tenant("acme")),
    ]);
    let user = User { roles: ["role".into()].into(), ..User::default() };
    let stage = ImportStep::Stage(vec![(1, Row::User("0".into(), user.clone()))]);
    node.arrange([ImportStep::Begin { replaces: true }, stage, ImportStep::Commit(1)].map(step));
    node.pass(A_WHILE);
    let (password, tenant) = (Some("hash".into()), Some("acme".into()));
    assert_eq!(node.user("0"), Some(User { password, tenant, ..user.clone() }));
    let change = node.routes.catalog().change_since("0", 0).cloned().unwrap();
    assert_eq!(change.standing.unwrap().roles, user.roles, "open connections are not told");
}

#[test]
fn a_tenant_cannot_go_on_with_the_import_of_another() {
    let mut node = staged(0..10);
    for attempt in [rows(10..11), ImportStep::Abort, ImportStep::Commit(10)] {
        assert!(node.administer(ACME, step(attempt)).is_err());
    }
    node.arrange([step(ImportStep::Commit(10))]);
    node.pass(A_WHILE);
    assert_eq!(node.counts().users, 10);
}

#[test]
fn a_change_to_a_staged_user_or_role_gives_the_import_up() {
    let role_of = |tenant: &str| Role { tenant: Some(tenant.into()), ..Role::default() };
    let rival = |step| Change::Import(ImportId(IMPORT.0 + 1), step);
    let changes = [
        vec![put_user("moved", in_tenant("other"))],
        vec![Change::DeleteUser("moved".into())],
        vec![Change::PutRole("moved".into(), role_of("other"))],
        [ImportStep::Begin { replaces: true }, ImportStep::Stage(vec![(1, row("moved"))])]
            .map(rival)
            .into(),
    ];
    for changes in changes {
        let mut node = node();
        node.arrange([
            put_user("moved", in_tenant("acme")),
            Change::PutRole("moved".into(), role_of("acme")),
        ]);
        let rows = [Row::Role("moved".into(), Role::default()), row("moved"), row("u@acme")];
        for it in
            [ImportStep::Begin { replaces: true }, ImportStep::Stage((1..).zip(rows).collect())]
        {
            node.administer(ACME, step(it)).unwrap();
        }
        node.arrange(changes);
        let before = (node.user("moved"), node.routes.catalog());

        let refusal = node.administer(ACME, step(ImportStep::Commit(3))).unwrap_err();
        assert!(refusal.cause.contains("changed meanwhile"), "{refusal:?}");
        node.pass(A_WHILE);
        assert_eq!((node.user("moved"), node.routes.catalog()), before);
        assert_eq!(node.user("u@acme"), None);
    }
}

#[test]
fn imports_that_each_fit_into_max_users_do_not_exceed_it_together() {
    let mut node = node();
    node.arrange([Change::PutTenant(
        "acme".into(),
        Quotas { max_users: Some(2), ..Quotas::default() },
    )]);
    for id in 0..3 {
        let rows = (0..2).map(|number| (number, row(&format!("{id}-{number}@acme"))));
        for it in [ImportStep::Begin { replaces: false }, ImportStep::Stage(rows.collect())] {
            node.administer(ACME, Change::Import(ImportId(id), it)).unwrap();
        }
    }
    // The second commit comes before the first is merged, and the third after.
    let commit = |id| Change::Import(ImportId(id), ImportStep::Commit(2));
    drop(node.ask(|reply| Request::Administer(order(ACME, commit(0)).into(), reply)));
    for id in [1, 2] {
        let refusal = node.administer(ACME, commit(id)).unwrap_err();
        assert!(refusal.cause.contains("max_users"), "{refusal:?}");
        node.pass(A_WHILE);
    }
    assert_eq!(node.counts().users, 2);
}

#[test]
fn a_row_does_not_undo_a_change_that_has_come_since_its_import_began() {
    let mut node = node();
    node.arrange([put_user("0", UserEdit::default()), step(ImportStep::Begin { replaces: true })]);
    node.arrange([put_user("0", UserEdit { is_disabled: Some(true), ..UserEdit::default() })]);
    let refusal = node.administer(OPERATOR, step(rows(0..1))).unwrap_err();
    assert_eq!(refusal.cause, "the user \"0\" has been changed meanwhile");
}

#[test]
fn a_tenant_is_not_deleted_while_an_import_may_add_to_it() {
    let mut node = staged(0..10_000);
    node.arrange([Change::SetTenantToken("acme".into(), None), step(ImportStep::Commit(10_000))]);
    let refusal = node.administer(OPERATOR, Change::DeleteTenant("acme".into())).unwrap_err();
    assert!(refusal.cause.contains("an import"), "{refusal:?}");
}

fn staged(numbers: Range<u64>) -> Node {
    let mut node = node();
    node.arrange([ImportStep::Begin { replaces: false }, rows(numbers)].map(step));
    node
}

fn step(step: ImportStep) -> Change {
    Change::Import(IMPORT, step)
}

fn rows(numbers: Range<u64>) -> ImportStep {
    ImportStep::Stage(numbers.map(|number| (number, row(&number.to_string()))).collect())
}

fn row(name: &str) -> Row {
    Row::User(name.into(), User::default())
}

fn is_importing(node: &mut Node) -> bool {
    matches!(node.consult(Question::IsImporting(IMPORT)), Answer::IsImporting(true))
}

fn keys_on_disk(node: &mut Node) -> usize {
    node.pass(2 * A_WHILE);
    node.disk.inner.keys(Family::Directory)
}
