//! What the control plane does with each message.

use super::message::{Card, Message, Past, Report};
use super::{Chair, Control, Membership, Moment};
use crate::frame::{self, Envelope};
use crate::{Address, ClusterError, ClusterId, Network, NodeId};

impl<N: Network> Control<N> {
    /// Call [`Self::step`] after a run of these.
    pub fn receive(&mut self, frame: &[u8], now: Moment) -> Result<(), ClusterError> {
        let Some((Envelope { cluster, from, to }, items)) = Envelope::open(frame) else {
            return Ok(());
        };
        if to.is_some_and(|to| to != self.id) || self.membership.is_some_and(|it| it.has_left) {
            return Ok(());
        }
        let is_fellow = cluster.is_some() && cluster == self.membership.map(|it| it.cluster);
        let is_chosen = self.membership.is_none() && cluster == self.search.chosen;
        for message in frame::items(items) {
            match (message, cluster) {
                (Message::Hello(via, card), _) => {
                    self.send(&card.address, Some(card.id), &Message::Welcome(via, self.card()));
                }
                (Message::Welcome(via, card), _) => self.on_welcome(via, card),
                (Message::Join(card, namesake), _) if self.membership.is_some() => {
                    self.on_join(card, namesake, is_fellow, now)
                }
                (Message::Namesake(id), Some(_)) if is_chosen => self.search.namesake = Some(id),
                (Message::Accepted, Some(cluster)) if is_chosen => self.on_accepted(cluster)?,
                (Message::Refused(why), Some(_)) if is_chosen => {
                    return Err(ClusterError::Refused(why));
                }
                (message, _) if is_fellow => self.handle(from, message, now)?,
                _ => {}
            }
        }
        Ok(())
    }

    /// Takes a message from a node of this cluster.
    pub(super) fn handle(
        &mut self,
        from: NodeId,
        message: Message,
        now: Moment,
    ) -> Result<(), ClusterError> {
        match message {
            Message::Gossip(packet) => self.gossip.receive(&packet),
            Message::Raft(message) => self.council.receive(from, message, now.uptime),
            Message::Copy { term, point, seats, roster } if term >= self.council.group.term() => {
                if !self.council.group.reaches(point) {
                    self.council.install(point, seats, roster, Vec::new())?;
                }
                self.out.push((from, Message::Copied(point.index)));
            }
            Message::Copied(index) => self.council.group.go_on_from(from, index),
            Message::Report(report) => self.on_report(from, report, now),
            Message::Grant { origin, asked_at, time } => self.on_grant(origin, asked_at, time, now),
            Message::Farewell => self.leave()?,
            Message::Order(token, order) => {
                let no_chair = || Err("the cluster is electing a leader. Try again".into());
                let obey = |chair: &mut Chair| chair.obey(&order, &self.reports, now.uptime);
                let decision = self.chair.as_mut().map_or_else(no_chair, obey);
                self.out.push((from, Message::Decision(token, decision)));
            }
            Message::Decision(token, decision) => self.decisions.push((token, decision)),
            _ => {}
        }
        Ok(())
    }

    fn on_welcome(&mut self, via: Address, card: Card) {
        match (self.membership, card.past) {
            (None, _) => self.search.hear(via, card),
            (Some(ours), Past::Member(theirs)) if ours.cluster != theirs => {
                if self.strangers.insert(theirs) {
                    tracing::error!(
                        seed = &*via,
                        node = card.name,
                        "the seed belongs to another cluster ({theirs}, and this is {}). Two \
                         clusters never merge: correct `cluster.seeds`, or empty a data folder",
                        ours.cluster
                    );
                }
            }
            (Some(_), Past::Member(_)) if card.id != self.id => {
                self.gossip.meet(card.id, &card.address)
            }
            (Some(_), _) => {}
        }
    }

    fn on_join(&mut self, card: Card, namesake: Option<NodeId>, is_passed_on: bool, now: Moment) {
        let Some(chair) = &mut self.chair else {
            let chair = self.council.group.leader().filter(|it| *it != self.id && !is_passed_on);
            return self.out.extend(chair.map(|chair| (chair, Message::Join(card, namesake))));
        };
        let is_member =
            self.council.roster.as_ref().is_some_and(|it| it.members.contains_key(&card.id));
        let answer = match chair.join(&card, namesake, &self.reports, now.uptime) {
            Ok(Some(namesake)) => Message::Namesake(namesake),
            Ok(None) if is_member => Message::Accepted,
            // It asks again.
            Ok(None) => return,
            Err(why) => Message::Refused(why),
        };
        self.send(&card.address, Some(card.id), &answer);
    }

    fn on_accepted(&mut self, cluster: ClusterId) -> Result<(), ClusterError> {
        self.set_membership(Membership { cluster, has_left: false })?;
        tracing::info!(%cluster, "joined a cluster");
        self.greet();
        Ok(())
    }

    fn on_report(&mut self, from: NodeId, report: Report, now: Moment) {
        let roster = self.council.roster.as_ref().filter(|it| it.version > report.roster_version);
        if roster.is_some_and(|roster| !roster.members.contains_key(&from)) {
            return self.send(&report.address, Some(from), &Message::Farewell);
        }
        report.time.into_iter().for_each(|time| self.time.learn(time, now));
        if self.council.group.lead() == Some(report.term.0)
            && let Some(elected_at) = self.council.chaired_since()
        {
            self.time.check(&report, elected_at, now);
        }
        self.notice_pause(now.uptime);
        if self.reports.insert(from, report, now.uptime)
            && let Some(chair) = &mut self.chair
            && let Some(token) = chair.consider(from, &self.reports, now.uptime)
        {
            self.council.group.confirm_lead(token);
        }
    }
}
