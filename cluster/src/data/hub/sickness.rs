//! Takes a node out of service while its disk hangs or fails, so that its clients go elsewhere.

use keelmq_storage::ids::Incarnation;

use crate::ids::Uptime;
use crate::settings::Settings;
use crate::view::View;

#[derive(Default)]
pub(super) struct Sickness(Option<Bout>);

struct Bout {
    /// The lease that the node had, which it must not take up again.
    given_up: Option<Incarnation>,
    last_hung: Uptime,
}

impl Sickness {
    /// `coped_at` is when the slowest lane last saw its disk keep up. Returns whether the node has
    /// fallen sick or recovered.
    pub(super) fn review(
        &mut self,
        coped_at: Uptime,
        view: &View,
        settings: &Settings,
        now: Uptime,
    ) -> bool {
        let is_hung = view.can_be_spared && now > coped_at + settings.hang_limit();
        let lease = view.lease.map(|(incarnation, _)| incarnation);
        match &mut self.0 {
            None if is_hung => {
                tracing::error!(
                    "this node's disk hangs or fails. It stops serving until that is over"
                );
                self.0 = Some(Bout { given_up: lease, last_hung: now });
                return true;
            }
            Some(bout) if is_hung => bout.last_hung = now,
            // A disk that hangs again and again should not draw clients in between.
            Some(bout)
                if now > bout.last_hung + settings.failure_timeout
                    && (lease.is_none() || lease != bout.given_up) =>
            {
                tracing::info!("this node asks for a lease again");
                self.0 = None;
                return true;
            }
            None | Some(_) => {}
        }
        false
    }

    pub(super) fn is_sick(&self) -> bool {
        self.0.is_some()
    }
}
