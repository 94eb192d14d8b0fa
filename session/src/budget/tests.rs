use std::task::Waker;
use std::time::Duration;

use keelmq_protocol::QoS;
use keelmq_storage::message::{Message, Parts};

use super::*;

const MIB: usize = 1 << 20;

struct Node {
    budgets: Budgets,
    now: Duration,
}

/// A peer that sends one packet, `rate` bytes in each step.
struct Upload {
    account: Account,
    bytes: usize,
    left: usize,
    rate: usize,
}

impl Node {
    fn new(limit: usize) -> Self {
        let budgets = Budgets::default();
        budgets.set_limit(limit);
        Self { budgets, now: Duration::ZERO }
    }

    fn used(&self) -> usize {
        self.budgets.report().used_bytes as usize
    }

    fn settle(&self, account: &mut Account, usage: Usage, large: &[&Message]) -> usize {
        let list = |all: &mut LargeMessages| large.iter().for_each(|it| all.add(it));
        account.settle(&self.budgets.clients, usage, list, Waker::noop(), self.now)
    }

    fn holder(&self, bytes: usize, large: &[&Message]) -> Account {
        let mut account = Account::default();
        self.settle(&mut account, Usage::awaiting_peer(bytes), large);
        account
    }

    /// Half a second passes. Returns how many uploads have finished, and how many were evicted.
    fn step(&mut self, uploads: &mut Vec<Upload>) -> (usize, usize) {
        self.now += RETRY_PERIOD;
        let evicted = uploads.extract_if(.., |it| it.account.take_eviction()).count();
        for Upload { account, bytes, left, rate } in uploads.iter_mut() {
            if account.has_reservation()
                || account.reserve(&self.budgets.clients, *bytes, Waker::noop(), self.now)
            {
                account.on_progress(*rate.min(left));
                *left = left.saturating_sub(*rate);
            }
            self.settle(account, Usage { due_bytes: *left, ..Usage::default() }, &[]);
        }
        assert!(self.used() <= self.budgets.report().limit_bytes as usize);
        (uploads.extract_if(.., |it| it.left == 0).count(), evicted)
    }
}

fn uploads(count: usize, bytes: usize, rate: usize) -> Vec<Upload> {
    (0..count).map(|_| Upload { account: Account::default(), bytes, left: bytes, rate }).collect()
}

fn message(bytes: usize) -> Message {
    let (qos, topic, publisher, properties) = (QoS::AtMostOnce, b"t", b"", b"");
    let (retain, expires_at, payload) = (false, None, &vec![0; bytes]);
    Message::new(Parts { qos, retain, expires_at, topic, publisher, properties, payload })
}

#[test]
fn uploads_that_do_not_fit_together_all_finish_in_turn() {
    let (mut node, mut all) = (Node::new(64 * MIB), uploads(100, 16 * MIB, 4 * MIB));
    let steps = Vec::from_iter((0..1000).map(|_| node.step(&mut all)));
    assert_eq!(steps.iter().fold((0, 0), |sum, it| (sum.0 + it.0, sum.1 + it.1)), (100, 0));
    assert_eq!(node.used(), 0);
}

#[test]
fn the_heads_of_any_number_of_packets_leave_room_for_a_whole_one() {
    let node = Node::new(64 * MIB);
    let read_head = |_| {
        let (mut account, bytes) = (Account::default(), node.budgets.clients.read_bytes());
        node.settle(&mut account, Usage { head_bytes: bytes, ..Usage::awaiting_peer(bytes) }, &[]);
        account
    };
    let mut all = Vec::from_iter((0..20_000).map(read_head));
    assert!(all[0].reserve(&node.budgets.clients, 16 * MIB, Waker::noop(), node.now));
    assert!(!all.iter_mut().any(Account::take_eviction));
}

#[test]
fn stalled_uploads_go_only_when_another_needs_their_room() {
    let (mut node, mut all) = (Node::new(64 * MIB), uploads(2, 16 * MIB, 0));
    assert!((0..100).all(|_| node.step(&mut all) == (0, 0)));
    all.extend(uploads(1, 16 * MIB, 16 * MIB));
    let (first, second) = (node.step(&mut all), node.step(&mut all));
    assert_eq!((first.0 + second.0, first.1 + second.1), (1, 1));
}

#[test]
fn a_waiting_packet_pushes_out_what_is_kept_for_good_and_spares_the_light() {
    let mut node = Node::new(64 * MIB);
    let mut light = node.holder(100_000, &[]);
    let mut keepers = Vec::from_iter((0..15).map(|_| Account::default()));
    keepers.iter_mut().for_each(|it| _ = node.settle(it, Usage::keeping(3 * MIB), &[]));
    node.now += Duration::from_secs(60);
    let mut all = uploads(100, 4 * MIB, 4 * MIB);
    assert!(node.step(&mut all).0 > 0 && (0..100).all(|_| node.step(&mut all).1 == 0));
    assert!(all.is_empty() && !light.take_eviction());
}

#[test]
fn a_reader_whose_progress_shows_late_outlasts_stalled_uploads() {
    let (mut node, mut all) = (Node::new(64 * MIB), uploads(20, 8 * MIB, 0));
    let (mut reader, usage) = (Account::default(), Usage::awaiting_peer(16 * MIB));
    for step in 0..100 {
        reader.on_progress(if step % 16 == 0 { 128 << 10 } else { 0 });
        node.settle(&mut reader, Usage { is_reader: true, ..usage }, &[]);
        node.step(&mut all);
        all.truncate(if step < 18 { 20 } else { 0 });
    }
    assert!(!reader.take_eviction() && node.budgets.report().evictions > 0);
}

#[test]
fn stalled_readers_give_their_room_to_one_that_needs_it() {
    let mut node = Node::new(64 * MIB);
    let usage = |bytes| Usage { is_reader: true, ..Usage::awaiting_peer(bytes) };
    let mut stalled = Vec::from_iter((0..11).map(|_| Account::default()));
    stalled.iter_mut().for_each(|it| _ = node.settle(it, usage(4 * MIB), &[]));
    node.now += Duration::from_secs(10);
    assert!(node.settle(&mut Account::default(), usage(MIB), &[]) > 16 * MIB);
}

#[test]
fn a_packet_that_can_never_fit_closes_its_connection() {
    let (mut node, mut all) = (Node::new(MIB), uploads(1, MIB, MIB));
    assert_eq!([node.step(&mut all), node.step(&mut all)], [(0, 0), (0, 1)]);
}

#[test]
fn a_small_packet_does_not_wait_behind_large_ones() {
    let (mut node, mut all) = (Node::new(512 * MIB), uploads(150, 16 * MIB, 64 << 10));
    node.step(&mut all);
    all.extend(uploads(1, MIB, MIB));
    assert_eq!(node.step(&mut all), (1, 0));
}

#[test]
fn uploads_that_only_trickle_make_way_in_the_end() {
    let (mut node, mut all) = (Node::new(64 * MIB), uploads(2, 16 * MIB, 2 << 10));
    all.extend(uploads(1, 16 * MIB, 16 * MIB));
    let steps = (1..100).find(|_| node.step(&mut all).0 > 0);
    assert!(steps.is_some_and(|steps| (20..30).contains(&steps)), "{steps:?}");
}

#[test]
fn slow_uploads_that_always_come_back_do_not_keep_each_other_from_finishing() {
    let (mut node, mut all, mut finished) = (Node::new(128 * MIB), Vec::new(), 0);
    for _ in 0..4000 {
        all.extend(uploads(20 - finished - all.len(), 16 * MIB, 50_000));
        finished += node.step(&mut all).0;
    }
    assert_eq!(finished, 20);
}

#[test]
fn past_the_limit_the_heaviest_go_first() {
    let node = Node::new(64 * MIB);
    let mut all = [5, 20, 1, 19, 10, 8].map(|size| node.holder(size * MIB, &[]));
    assert_eq!(
        all.each_mut().map(Account::take_eviction),
        [false, true, false, false, false, false]
    );
    assert_eq!(node.used(), 43 * MIB - 5 * FREE_BYTES);
}

#[test]
fn a_message_counts_once_and_makes_each_of_its_holders_light() {
    let (node, firmware) = (Node::new(64 * MIB), message(16 * MIB));
    let bytes = firmware.as_stored().len();
    let mut devices = Vec::from_iter((0..1000).map(|_| node.holder(bytes, &[&firmware])));
    assert_eq!(node.used(), bytes);

    let mut hoarders = Vec::from_iter((0..100).map(|_| node.holder(MIB, &[])));
    assert!(hoarders.iter_mut().any(Account::take_eviction));
    assert!(!devices.iter_mut().any(Account::take_eviction));
    drop((devices, hoarders));
    assert_eq!(node.used(), 0);
}

#[test]
fn a_send_buffer_gets_the_room_that_is_left_or_else_an_equal_share() {
    let node = Node::new(64 * MIB);
    let share = |node: &Node| node.settle(&mut Account::default(), Usage::awaiting_peer(MIB), &[]);
    assert_eq!(share(&node), 44 * MIB + FREE_BYTES);
    let _others = Vec::from_iter((0..9).map(|_| node.holder(5 * MIB, &[])));
    assert_eq!(share(&node), 3 * MIB);
}
