//! The body of a tenant's request. Withholding it neither outlasts the token nor keeps a seat.

use std::io::{Error, ErrorKind};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use axum::body::{Body, Bytes, HttpBody};
use hyper::body::{Frame, SizeHint};
use tokio::time::{Instant, Sleep, sleep};

use super::caller::Caller;
use crate::node::Node;

const IDLE_TIMEOUT: Duration = Duration::from_secs(120);

struct TenantBody {
    body: Body,
    caller: Caller,
    node: Arc<Node>,
    idle: Pin<Box<Sleep>>,
}

pub fn guard(body: Body, caller: Caller, node: Arc<Node>) -> Body {
    Body::new(TenantBody { body, caller, node, idle: Box::pin(sleep(IDLE_TIMEOUT)) })
}

impl HttpBody for TenantBody {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, axum::Error>>> {
        let fail = |kind, why| Poll::Ready(Some(Err(axum::Error::new(Error::new(kind, why)))));
        let Poll::Ready(frame) = Pin::new(&mut self.body).poll_frame(cx) else {
            ready!(self.idle.as_mut().poll(cx));
            return fail(ErrorKind::TimedOut, "none of it has arrived for two minutes");
        };
        if self.caller.bearer.is_revoked(&self.node) {
            return fail(ErrorKind::PermissionDenied, "the token has been revoked");
        }
        self.idle.as_mut().reset(Instant::now() + IDLE_TIMEOUT);
        Poll::Ready(frame)
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
