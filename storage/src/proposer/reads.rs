//! Requests that read. They become queries, which no log holds. Each function returns the wait that
//! it has begun, and the caller finishes it.

use std::collections::BTreeMap;

use keelmq_protocol::Position;

use super::admission::Admission;
use super::pipeline::Pipeline;
use super::publishes::Publishes;
use super::waiter::{Read, RetainedScan, WaitId, Waiter, is_literal};
use crate::admin::{Finding, Inspection, SessionReport, Totals};
use crate::ids::{ShardId, ShardSet};
use crate::query::{PageUsage, Query, RetainedMatches};
use crate::request::{Reply, RetainedPage, RetainedQuery};
use crate::session::RetainedCursor;
use crate::snapshot::SnapshotPage;

pub(super) fn read_session(
    pipeline: &mut Pipeline,
    client_id: String,
    reply: Reply<Option<SessionReport>>,
) -> WaitId {
    let shard = pipeline.batcher.shard_of(client_id.as_bytes());
    let read = Read::Session(None, reply);
    read_in_order(pipeline, [shard].into_iter().collect(), Query::Session(client_id), read)
}

pub(super) fn read_totals(pipeline: &mut Pipeline, reply: Reply<Totals>) -> WaitId {
    let read = Read::Totals(Totals::default(), reply);
    let shards = pipeline.batcher.shard_ids().collect();
    read_in_order(pipeline, shards, Query::Totals, read)
}

/// A snapshot does not change, so this waits for no earlier request.
pub(super) fn read_snapshot(
    pipeline: &mut Pipeline,
    shard: ShardId,
    query: Query,
    reply: Reply<Result<SnapshotPage, String>>,
) -> WaitId {
    let wait =
        pipeline.waits.begin(Waiter::Read(Box::new(Read::Snapshot(Err(String::new()), reply))));
    pipeline.ask(shard, query, wait);
    wait
}

pub(super) fn read_finding(
    pipeline: &mut Pipeline,
    shard: ShardId,
    inspection: Box<Inspection>,
    reply: Reply<Finding>,
) -> WaitId {
    let read = Read::Finding(None, reply);
    read_in_order(pipeline, [shard].into_iter().collect(), Query::Inspect(inspection), read)
}

/// Asks `shards` once the requests that were submitted earlier have taken effect in them.
fn read_in_order(pipeline: &mut Pipeline, shards: ShardSet, query: Query, read: Read) -> WaitId {
    let answered = pipeline.waits.begin(Waiter::Read(Box::new(read)));
    let asked = pipeline.waits.begin(Waiter::Read(Box::new(Read::Ask(shards, query, answered))));
    for shard in pipeline.batcher.shard_ids() {
        // In a cluster, a shard that is down must not hold up questions to the others.
        if pipeline.batcher.is_alone() || shards.contains(shard) {
            pipeline.flush_batch(shard, pipeline.batcher.latest_batch(shard), shards, asked);
        }
    }
    asked
}

/// An update that reached the subscriber before this began must be in the page, or the page
/// would undo it. So the end of the queue is read first, and then all updates are awaited.
pub(super) fn read_retained_page(
    pipeline: &mut Pipeline,
    RetainedQuery { pattern, mut cursor, reader, skip }: RetainedQuery,
    reply: Reply<RetainedPage>,
) -> WaitId {
    if is_literal(&pattern) {
        cursor.shard = pipeline.batcher.shard_of(pattern.as_bytes());
    }
    let (cursor, read_at, page) = (Some(cursor), Position::default(), RetainedMatches::default());
    let scan = RetainedScan {
        pattern,
        cursor,
        is_flushed: false,
        skip,
        skipped: ShardSet::default(),
        read_at,
        page,
        asked: ShardId::default(),
        ahead: None,
        reply,
    };
    let wait = pipeline.waits.begin(Waiter::Read(Box::new(Read::Retained(scan))));
    if let Some(handle) = reader {
        pipeline.ask(handle.session.shard, Query::QueueEnd(handle), wait);
    }
    wait
}

/// Answers a read whose wait has ended, or begins its next step.
pub(super) fn continue_read(
    pipeline: &mut Pipeline,
    publishes: &mut Publishes,
    admission: &mut Admission,
    read: Read,
) -> Option<WaitId> {
    match read {
        Read::Ask(shards, query, wait) => {
            shards.iter().for_each(|shard| pipeline.ask(shard, query.clone(), wait));
            return Some(wait);
        }
        Read::Retained(scan) => return continue_scan(pipeline, publishes, scan),
        Read::OutboxTargets(connection, leftover, connect) => {
            // A target may be down, and most of what the client does will not need it.
            if pipeline.batcher.is_alone() {
                pipeline.await_outbox(leftover.source, leftover.batch, leftover.targets, connect);
            } else {
                admission.set_leftover(connection, leftover);
            }
            return Some(connect);
        }
        Read::Session(report, reply) => _ = reply.send(report),
        Read::Totals(totals, reply) => _ = reply.send(totals),
        Read::Finding(finding, reply) => _ = finding.map(|it| reply.send(it)),
        Read::Snapshot(page, reply) => _ = reply.send(page),
    }
    None
}

fn continue_scan(
    pipeline: &mut Pipeline,
    publishes: &mut Publishes,
    mut scan: RetainedScan,
) -> Option<WaitId> {
    scan.move_on(pipeline.batcher.shards());
    let Some(RetainedCursor { shard, from }) =
        scan.cursor.clone().filter(|_| !scan.page.spent.is_full())
    else {
        let RetainedScan { cursor: next, skipped, read_at, page, reply, .. } = scan;
        _ = reply.send(RetainedPage { messages: page.messages, next, skipped, read_at });
        return None;
    };
    if !std::mem::replace(&mut scan.is_flushed, true) {
        let wait = pipeline.waits.begin(Waiter::Read(Box::new(Read::Retained(scan))));
        publishes.await_retained_everywhere(pipeline, ShardSet::default(), wait);
        return Some(wait);
    }
    // Most filters match few topics. So once for each page, the later shards are asked at the same
    // time, for a little each, and only those that have more are asked again in their turn. If the
    // last shard had more than a little, the others will too.
    let asks_ahead = scan.ahead.is_none()
        && from.is_empty()
        && scan.page.spent.is_slight()
        && !is_literal(&scan.pattern);
    if asks_ahead {
        scan.ahead = Some(BTreeMap::new());
    }
    scan.asked = shard;
    let (pattern, spent, skip) = (scan.pattern.clone(), scan.page.spent, scan.skip);
    let wait = pipeline.waits.begin(Waiter::Read(Box::new(Read::Retained(scan))));
    pipeline.ask(shard, Query::Retained(pattern.clone(), from, spent), wait);
    let others = pipeline.batcher.shard_ids().filter(|it| !skip.contains(*it));
    for later in others.filter(|it| asks_ahead && *it > shard) {
        pipeline.ask(
            later,
            Query::Retained(pattern.clone(), Box::default(), PageUsage::AHEAD),
            wait,
        );
    }
    Some(wait)
}
