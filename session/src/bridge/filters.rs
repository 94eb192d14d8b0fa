//! Makes a bridge's stored subscriptions those of its plan, and queues the retained messages for
//! the new ones.
//!
//! This is done before the first link. If that link read the retained messages, a value that is
//! published in between would be sent twice.

use std::task::{Context, Poll, ready};

use keelmq_storage::session::{Change, RetainedCursor, Subscription};

use super::claim::Held;
use crate::connection::{Commit, PageRead};
use crate::end::End;
use crate::link::Plan;
use crate::worker::{Announcement, Worker};

pub(super) struct FilterUpdate {
    /// They are removed only once the new ones hold on every node, so no message falls in between.
    obsolete: Vec<Box<str>>,
    state: State,
}

enum State {
    AwaitSubscribe(Commit),
    AwaitRoutes(Announcement),
    Unsubscribe,
    AwaitUnsubscribe(Commit),
    AwaitPage(PageRead),
}

impl FilterUpdate {
    pub(super) fn begin(held: &mut Held, worker: &mut Worker, plan: &Plan) -> Self {
        let (mut stored, mut changed) = (std::mem::take(&mut held.subscriptions), Vec::new());
        for (filter, terms) in plan.subscriptions() {
            let known = stored.iter().position(|known| *known.filter == *filter);
            let known = known.map(|index| stored.swap_remove(index));
            let scans = &mut held.session.retained;
            if known.is_none() && !filter.starts_with("$SYS") {
                worker.clients.own(held.session.id).subscriptions.insert(filter.into(), terms);
                scans.set(filter, RetainedCursor::default());
            }
            let is_changed = known.as_ref().is_none_or(|known| known.terms != terms);
            let retained =
                known.map_or_else(|| scans.cursor(filter).map(Box::new), |known| known.retained);
            let subscription = Subscription { filter: filter.into(), terms, retained };
            changed.extend(is_changed.then(|| subscription.clone()));
            held.subscriptions.push(subscription);
        }
        let state = match changed.is_empty() {
            true => State::Unsubscribe,
            false => State::AwaitSubscribe(Commit::new([Change::Subscribe(changed)])),
        };
        Self { obsolete: stored.into_iter().map(|it| it.filter).collect(), state }
    }

    pub(super) fn poll(
        &mut self,
        Held { session, .. }: &mut Held,
        worker: &mut Worker,
        cx: &mut Context<'_>,
    ) -> Poll<Result<(), End>> {
        loop {
            self.state = match &mut self.state {
                State::AwaitSubscribe(commit) => {
                    ready!(commit.poll(session, worker, cx))?;
                    State::AwaitRoutes(worker.announce_routes())
                }
                State::AwaitRoutes(announcement) => {
                    ready!(announcement.poll(cx))?;
                    State::Unsubscribe
                }
                State::Unsubscribe => {
                    let obsolete =
                        Some(std::mem::take(&mut self.obsolete)).filter(|it| !it.is_empty());
                    State::AwaitUnsubscribe(Commit::new(obsolete.map(Change::Unsubscribe)))
                }
                State::AwaitUnsubscribe(commit) => {
                    ready!(commit.poll(session, worker, cx))?;
                    State::AwaitPage(PageRead::default())
                }
                State::AwaitPage(page) => {
                    ready!(page.poll(session, worker, cx))?;
                    session.retained.on_input();
                    if session.retained.is_empty() {
                        return Poll::Ready(Ok(()));
                    }
                    State::AwaitPage(PageRead::default())
                }
            };
        }
    }
}
