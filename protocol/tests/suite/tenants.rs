//! The names of a tenant from outside, and which filters match them.

use keelmq_protocol::{Filter, Namespace, TopicTree, intersection, matches, split_tenant};

#[test]
fn a_tenants_name_cannot_hold_a_separator_or_a_wildcard() {
    for name in ["a", "0", "Acme-2_b.c", &"a".repeat(64)] {
        assert_eq!(Namespace::new(name).unwrap().tenant(), name);
    }
    for name in ["", "a/b", "a:b", "a@b", "+", "a#", "$a", ".a", "-a", "a b", "é", &"a".repeat(65)]
    {
        assert!(Namespace::new(name).is_err(), "{name:?}");
    }
}

#[test]
fn a_name_comes_back_as_it_was_and_only_in_its_own_tenant() {
    let [own, other] = namespaces();
    for local in
        ["a", "", "/", "a/b", "$SYS/a", "$tenant/acme-2/a", "$tenant:acme-2:g", "-2/a", "-2:g"]
    {
        let (name, group) = (own.qualify(local), own.qualify_group(local));
        assert_eq!((own.localize(&name), other.localize(&name)), (Some(local), None));
        assert_eq!((own.localize_group(&group), other.localize_group(&group)), (Some(local), None));
        assert_eq!(split_tenant(&name), (Some("acme"), local));
        assert_eq!(Namespace::of(&name).as_ref(), Some(&own));
        assert_eq!(own.localize(&other.qualify(local)), None);
    }
}

#[test]
fn a_filter_keeps_its_group_and_its_replay_in_front() {
    let [own, other] = namespaces();
    let rows = [
        ("#", "$tenant/acme/#"),
        ("$share", "$tenant/acme/$share"),
        ("$tenant/acme-2/#", "$tenant/acme/$tenant/acme-2/#"),
        ("$share/g/a/+", "$share/$tenant:acme:g/$tenant/acme/a/+"),
        ("$share/a:b/$share/h/a", "$share/$tenant:acme:a:b/$tenant/acme/$share/h/a"),
        ("$replay/1h/a/#", "$replay/1h/$tenant/acme/a/#"),
        ("$share/g/$replay/1h/a", "$share/$tenant:acme:g/$replay/1h/$tenant/acme/a"),
    ];
    for (local, qualified) in rows {
        assert_eq!(own.qualify_filter(local), qualified);
        assert!(Filter::parse(qualified).is_ok(), "{qualified}");
        assert_eq!(own.localize_filter(qualified).as_deref(), Some(local));
        assert_eq!(other.localize_filter(qualified), None);
    }
    assert_eq!(own.localize_filter("$share/g/$tenant/acme/a"), None, "the group is outside");
}

#[test]
fn a_filter_matches_in_a_tenant_what_it_matches_outside_and_nothing_of_another() {
    let [own, other] = namespaces();
    let topics = names(&["x", "$y"], &["x", "$y", ""], 3);
    for pattern in patterns(&["x", "$y", "+"], 3) {
        for topic in &topics {
            let qualified = own.qualify(&pattern);
            assert_eq!(
                matches(&qualified, &own.qualify(topic)),
                matches(&pattern, topic),
                "{pattern} {topic}"
            );
            assert!(!matches(&qualified, &other.qualify(topic)) && !matches(&qualified, topic));
            assert!(!matches(&pattern, &own.qualify(topic)), "{pattern} {topic}");
        }
    }
}

#[test]
fn the_tree_and_intersections_agree_with_matching_on_the_dollar_topics_of_a_tenant() {
    let patterns = patterns(&["$tenant", "x", "+"], 4);
    let mut tree = TopicTree::<&str>::default();
    patterns.iter().for_each(|pattern| *tree.get_or_default(pattern) = pattern);
    for topic in names(&["$tenant", "x"], &["x", "$y"], 4) {
        let mut found = Vec::new();
        tree.for_each_match(&topic, |pattern| found.push(*pattern));
        found.sort_unstable();
        let matching = Vec::from_iter(patterns.iter().filter(|it| matches(it, &topic)));
        assert_eq!(found, matching, "{topic}");

        for (a, b) in matching.iter().flat_map(|a| patterns.iter().map(move |b| (a, b))) {
            for both in [intersection(a, b), intersection(b, a)] {
                let is_in_both = both.is_some_and(|it| matches(&it, &topic));
                assert_eq!(is_in_both, matches(b, &topic), "{a} and {b} on {topic}");
            }
        }
    }
}

/// One name begins with the other.
fn namespaces() -> [Namespace; 2] {
    ["acme", "acme-2"].map(|name| Namespace::new(name).unwrap())
}

/// All of up to `depth` levels.
fn names(firsts: &[&str], levels: &[&str], depth: usize) -> Vec<String> {
    let longer = |names: &Vec<String>| {
        Some(
            names
                .iter()
                .flat_map(|it| levels.iter().map(move |level| format!("{it}/{level}")))
                .collect(),
        )
    };
    let firsts = firsts.iter().map(ToString::to_string).collect();
    std::iter::successors(Some(firsts), longer).take(depth).flatten().collect()
}

/// The same with wildcards, in order.
fn patterns(firsts: &[&str], depth: usize) -> Vec<String> {
    let open =
        names(firsts, &["x", "$y", "+"], depth).into_iter().flat_map(|it| [format!("{it}/#"), it]);
    let mut all = Vec::from_iter(open.chain(["#".into()]));
    all.sort();
    all
}
