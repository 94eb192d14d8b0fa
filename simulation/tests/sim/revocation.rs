//! Changes to the directory that meet a node which is away, or the death of a leader.

use keelmq_protocol::{Packet, Publish, Reason};
use keelmq_simulation::device::hello;
use keelmq_simulation::history::Credentials;
use keelmq_simulation::layout::Layout;
use keelmq_simulation::network::Trouble;
use keelmq_simulation::operator::{edit_user, put_role, put_user, with_roles};
use keelmq_simulation::time::{MILLISECOND, SECOND};
use keelmq_simulation::world::World;
use keelmq_storage::directory::{
    self, Answer, BanKind, Change, ImportId, ImportStep, Question, Row, User,
};
use keelmq_storage::ids::ShardId;

#[test]
fn a_node_that_was_away_refuses_from_its_first_connack_on() {
    let away: [fn(&mut World, usize); 2] =
        [World::cut_power, |world, node| world.isolate(node, Trouble::Cut)];
    for (seed, go_away) in (0..6).zip(away.into_iter().cycle()) {
        let mut world = formed(seed, Layout::of(3, 3));
        let (node, other) = (seed as usize / 2, (seed as usize / 2 + 1) % 3);
        let [deleted, banned, kept] =
            ["device-1@acme", "guest@acme", "device-2@acme"].map(|it| Credentials::new(it, it));
        [&deleted, &kept].into_iter().for_each(|it| _ = world.insist(put_user(it, &[])).unwrap());
        go_away(&mut world, node);
        world.insist(Change::DeleteUser(deleted.user.as_str().into())).unwrap();
        world.insist(ban(&banned)).unwrap();

        // The catalog then comes slowly, and the lease at once.
        world.network.heal();
        world.network.trouble(other, node, Trouble::Choked, world.now() + SECOND);
        if !world.nodes[node].is_up() {
            world.boot(node);
        }
        assert_eq!(
            first_verdicts(&mut world, node, [&deleted, &banned, &kept]),
            [Reason::BadUserNameOrPassword, Reason::Banned, Reason::Success],
            "seed {seed}"
        );
    }
}

#[test]
fn a_revocation_is_not_answered_while_a_node_that_is_cut_off_serves_the_user() {
    let device = Credentials::new("device@acme", "device");
    let revocations = [
        Change::DeleteUser(device.user.as_str().into()),
        put_user(&Credentials { password: "new".into(), ..device.clone() }, &["role"]),
        edit_user(&device.user, with_roles(&[])),
        put_role("role", &["other"], &["other"]),
        ban(&device),
    ];
    for (seed, revocation) in (0..).zip(revocations) {
        let mut world = formed(seed, Layout::of(3, 3));
        world.insist(put_role("role", &["t"], &["t"])).unwrap();
        world.insist(put_user(&device, &["role"])).unwrap();
        let leader = leader_of(&world, directory::SHARD);
        // Messages between these two need no other node.
        let (node, neighbour) = ((leader + 1) % 3, Credentials::new("guest@acme", "guest"));
        let visits = [&device, &neighbour].map(|it| world.log_in(node, it, hello(false)));
        visits.into_iter().for_each(|visit| assert!(world.watch(visit, "t")));
        // A connection reads on only when it has had its retained messages.
        world.run_for(SECOND);
        let chat = |world: &mut World, text: &str| {
            for (visit, author) in visits.into_iter().zip(["device", "guest"]) {
                let payload = format!("{author} {text}");
                let publish =
                    Publish { topic: "t", payload: payload.as_bytes(), ..Publish::default() };
                world.send(visit, Packet::Publish(publish));
            }
            world.run_for(20 * MILLISECOND);
        };

        world.isolate(node, Trouble::Cut);
        let order = world.administer(leader, revocation);
        chat(&mut world, "before");
        world.await_outcome(order, 20 * SECOND).expect("the other two answer").unwrap();
        chat(&mut world, "after");
        let [own, other] = visits.map(|it| world.visit(it).payloads());
        assert!(own.contains(&"guest before") && other.contains(&"device before"));
        assert!(!own.contains(&"guest after") && !other.contains(&"device after"), "seed {seed}");
    }
}

#[test]
fn a_node_learns_of_a_ban_from_a_peer_while_the_directory_is_down() {
    for seed in 0..3 {
        let mut world = formed(seed, Layout::of(3, 1));
        let holder = leader_of(&world, directory::SHARD);
        let (node, [banned, kept]) = ((holder + 1) % 3, guests_apart_from(&world, holder));
        world.cut_power(node);
        world.insist(ban(&banned)).unwrap();
        world.cut_power(holder);
        world.boot(node);
        let verdicts = first_verdicts(&mut world, node, [&banned, &kept]);
        assert_eq!(verdicts, [Reason::Banned, Reason::Success], "seed {seed}");
    }
}

#[test]
fn no_node_forgets_a_ban_if_all_restart_while_the_directory_is_down() {
    let mut world = formed(0, Layout::of(3, 1));
    let holder = leader_of(&world, directory::SHARD);
    let (node, [banned, _]) = ((holder + 1) % 3, guests_apart_from(&world, holder));
    world.insist(ban(&banned)).unwrap();
    (0..3).for_each(|node| world.cut_power(node));
    (0..3).filter(|it| *it != holder).for_each(|node| world.boot(node));
    for _ in 0..40 {
        let visit = world.dial(node, &banned, hello(false));
        world.run_for(SECOND / 4);
        assert!(!world.visit(visit).is_accepted());
    }
    world.boot(holder);
    assert_eq!(first_verdicts(&mut world, node, [&banned]), [Reason::Banned]);
}

#[test]
fn an_import_whose_leader_dies_is_made_whole_or_not_at_all() {
    const ROWS: u64 = 900;
    let mut counts = Vec::new();
    // The step during which the leader dies, and how long after that was ordered.
    for (seed, (fatal, millis)) in (0..).zip([(1, 0), (2, 2), (4, 0), (4, 3), (4, 10), (4, 40)]) {
        let mut world = formed(seed, Layout::of(3, 3));
        let (leader, id) = (leader_of(&world, directory::SHARD), ImportId(1));
        // An order that the leader's own node has taken is lost with it.
        let via = (leader + seed as usize % 2) % 3;
        let stages = (0..3).map(|part| stage(part * ROWS / 3..(part + 1) * ROWS / 3, &[]));
        let steps = [ImportStep::Begin { replaces: false }].into_iter().chain(stages);
        let mut outcome = None;
        for (index, step) in steps.chain([ImportStep::Commit(ROWS)]).enumerate() {
            let order = world.administer(via, Change::Import(id, step));
            if index == fatal {
                world.run_for(millis * MILLISECOND);
                world.power_cycle(leader);
            }
            outcome = world.await_outcome(order, 20 * SECOND);
        }
        world.wait("the cluster does not recover", |world| world.is_healthy());
        world.run_for(SECOND);
        let count = count_users(&mut world);
        let expected = outcome.map(|it| if it.is_ok() { ROWS } else { 0 });
        assert!(
            [0, ROWS].contains(&count) && expected.is_none_or(|it| it == count),
            "seed {seed}: {count}"
        );
        counts.push(count);
    }
    assert!(counts.contains(&0) && counts.contains(&ROWS), "{counts:?}");
}

#[test]
fn after_more_changes_than_the_catalog_keeps_a_queue_loses_nothing_and_leaks_nothing() {
    const CHANGED_USERS: u64 = 32 << 10;
    let mut world = formed(0, Layout { shards: 1, ..Layout::lone() });
    let [moved, demoted] = ["device-1", "device-2"].map(|it| Credentials::new(it, it));
    for role in ["old", "new", "kept"] {
        world.insist(put_role(role, &[], &["t"])).unwrap();
    }
    for (credentials, role) in [(&moved, "old"), (&demoted, "kept")] {
        world.insist(put_user(credentials, &[role])).unwrap();
        let visit = world.log_in(0, credentials, hello(true));
        assert!(world.watch(visit, "t"));
        world.hang_up(visit);
    }
    world.insist(edit_user(&moved.user, with_roles(&["new"]))).unwrap();
    world.insist(edit_user(&demoted.user, with_roles(&[]))).unwrap();
    world.insist(Change::DeleteRole("old".into())).unwrap();
    // To make a user is no change, so they are imported twice.
    for (id, roles) in [(ImportId(1), &[][..]), (ImportId(2), &["new"])] {
        let rows = stage(0..CHANGED_USERS, roles);
        for step in [ImportStep::Begin { replaces: true }, rows, ImportStep::Commit(CHANGED_USERS)]
        {
            world.insist(Change::Import(id, step)).unwrap();
        }
        world.wait("the import does not end", |world| {
            matches!(world.consult(Question::IsImporting(id)), Answer::IsImporting(false))
        });
    }
    world.power_cycle(0);
    let catalog = world.nodes[0].process.as_ref().unwrap().shared.catalog.clone();
    assert_eq!(catalog.read().change_since(&moved.user, 0), None);

    let publisher = world.log_in(0, &Credentials::new("guest", "guest"), hello(false));
    assert_eq!(world.tell(publisher, "t", "news"), Some(Reason::Success));
    let visits = [moved, demoted].map(|it| world.log_in(0, &it, hello(true)));
    world.run_for(SECOND);
    assert_eq!(visits.map(|it| world.visit(it).payloads()), [vec!["news"], vec![]]);
}

fn formed(seed: u64, layout: Layout) -> World {
    World::formed(seed, Layout { has_directory: true, ..layout })
}

fn ban(credentials: &Credentials) -> Change {
    Change::PutBan(BanKind::User, credentials.user.as_str().into(), None, None)
}

fn stage(numbers: std::ops::Range<u64>, roles: &[&str]) -> ImportStep {
    let user = User { roles: roles.iter().map(|it| (*it).into()).collect(), ..User::default() };
    ImportStep::Stage(
        numbers.map(|it| (it, Row::User(it.to_string().into(), user.clone()))).collect(),
    )
}

fn count_users(world: &mut World) -> u64 {
    let Answer::Counts(counts) = world.consult(Question::Counts) else { unreachable!() };
    counts.users
}

fn leader_of(world: &World, shard: ShardId) -> usize {
    world.status(0).shards[shard.index()].leader.as_ref().unwrap().parse().unwrap()
}

/// Two users that need no lookup, and whose sessions are not on `node`.
fn guests_apart_from(world: &World, node: usize) -> [Credentials; 2] {
    let shard = |id: &String| ShardId::of(id.as_bytes(), world.layout.shards.into());
    let mut ids =
        (0..).map(|it| format!("guest-{it}")).filter(|it| leader_of(world, shard(it)) != node);
    [(); 2].map(|()| ids.next().map(|it| Credentials::new(&it, &it)).unwrap())
}

/// Each connects to `node` again and again. Returns the first CONNACK that judges its login.
fn first_verdicts<const N: usize>(
    world: &mut World,
    node: usize,
    all: [&Credentials; N],
) -> [Reason; N] {
    let verdict = |world: &World, visit: usize| {
        let reason = world.visit(visit).connack?.1;
        (![Reason::ServerUnavailable, Reason::ServerBusy].contains(&reason)).then_some(reason)
    };
    let mut visits = all.map(|it| world.dial(node, it, hello(false)));
    let deadline = world.now() + 40 * SECOND;
    while visits.iter().any(|it| verdict(world, *it).is_none()) {
        assert!(world.now() < deadline, "{:?}", visits.map(|it| world.visit(it).connack));
        world.run_for(2 * MILLISECOND);
        for (visit, credentials) in visits.iter_mut().zip(all) {
            if world.visit(*visit).is_closed && verdict(world, *visit).is_none() {
                *visit = world.dial(node, credentials, hello(false));
            }
        }
    }
    visits.map(|it| verdict(world, it).unwrap())
}
