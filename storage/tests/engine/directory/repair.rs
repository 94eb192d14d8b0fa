//! Repair of a directory that has lost or garbled a key.

use keelmq_storage::disk::{Disk, Durability, Family, Scan, Write};

use super::records::{ban, banned};
use super::*;
use crate::repair::repaired;
use crate::script::retained;

#[test]
fn whichever_key_is_damaged_the_rest_works_and_a_lost_record_is_reported() {
    let mut sound = populated();
    assert!(repaired(&sound).is_clean());
    let keys = all_keys(&sound);
    sound.boot().unwrap();
    let version = sound.routes.catalog().version();

    for (key, is_garbled) in keys.into_iter().flat_map(|key| [(key.clone(), false), (key, true)]) {
        let (mut node, family) = (populated(), Family::Directory);
        let case = format!("{} {is_garbled}", key.escape_ascii());
        let damage = match is_garbled {
            true => Write::Put { family, key, value: vec![0xff; 3].into() },
            false => Write::Delete { family, key },
        };
        node.disk.inner.write(&[damage], Durability::Fsync).unwrap();
        let report = repaired(&node);
        assert!(repaired(&node).is_clean(), "{case}");
        node.boot().unwrap();

        let (users, catalog) = (["a", "b"].map(|it| node.user(it)), node.routes.catalog());
        let left = users.iter().flatten().count();
        let records = left + catalog.roles().len() + catalog.ban_count();
        assert!(report.directory_lost >= 4 - records as u64, "{case}: {report:?}");
        assert_eq!(report.is_directory_in_doubt, !report.is_clean(), "{case}");
        assert_eq!(node.counts().users, left as u64, "{case}");
        assert_eq!(node.counts().by_tenant["acme"], left as u64, "{case}");
        assert_eq!(node.tally("acme").stored_bytes, sound.tally("acme").stored_bytes, "{case}");
        // A session's stored roles are trusted only while no change to its user can be missing.
        assert!(catalog.version() >= version, "{case}");
        assert!(catalog.change_since("a", 0).is_some() || !catalog.remembers_since(0), "{case}");

        node.pass(61_000);
        assert_eq!(banned(&node), [""; 0], "{case}");
        assert!(node.user("a").is_none_or(|it| it.previous_password.is_none()), "{case}");
        node.arrange([put_role("after")]);
        assert_eq!(node.trail(OPERATOR)[0].target, "after", "{case}");
    }
}

/// It is stopped, with two users, a role and a ban.
fn populated() -> Node {
    let mut node = Node::new(1, Quota::default());
    node.arrange(["a", "b"].map(|name| put_user(name, in_tenant("acme"))));
    node.arrange([put_role("role"), ban("c", Some(60))]);
    let edits = [with_role("role"), with_password("old", 0), with_password("new", 60)];
    node.arrange(edits.map(|edit| put_user("a", edit)));
    node.publish(retained("$tenant/acme/t", "x"));
    node.stop();
    node
}

fn all_keys(node: &Node) -> Vec<Vec<u8>> {
    let mut keys = Vec::new();
    let mut note = |key: &[u8], _: &[u8]| {
        keys.push(key.to_vec());
        Scan::Next
    };
    node.disk.scan(Family::Directory, &[], &[0xff; 2], &mut note).unwrap();
    keys
}
