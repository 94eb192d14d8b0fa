//! Bounds the memory and the time that the bodies of requests may take.

use std::sync::Arc;
use std::time::Duration;

use axum::body::HttpBody;
use axum::extract::{Request, State};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use tokio::sync::Semaphore;
use tokio::time::timeout;

use super::caller::Caller;
use super::error::ApiError;
use super::tenant_shares::TenantShares;

/// Enough for the largest packet that the default config allows, encoded in base64.
pub const MAX_BODY_BYTES: usize = 32 << 20;

/// Larger bodies wait until they fit into the budget. Smaller ones never wait behind them.
const SMALL_BODY_BYTES: usize = 64 << 10;
const BUDGET_BYTES: usize = 2 * MAX_BODY_BYTES;

/// Without it, an upload that has stalled would keep its part of the budget for ever.
const TIMEOUT: Duration = Duration::from_secs(120);

/// The tenants have a budget of their own, in which each has one large body at a time.
pub struct Budget {
    of_operator: Semaphore,
    of_tenants: Semaphore,
    turns: TenantShares<1>,
}

impl Budget {
    pub fn new() -> Arc<Self> {
        let [of_operator, of_tenants] = [BUDGET_BYTES; 2].map(Semaphore::new);
        Arc::new(Self { of_operator, of_tenants, turns: TenantShares::default() })
    }
}

pub async fn admit(
    State(budget): State<Arc<Budget>>,
    caller: Caller,
    request: Request,
    next: Next,
) -> Response {
    let declared = request.body().size_hint().upper().unwrap_or(u64::MAX);
    let bytes = declared.min(MAX_BODY_BYTES as u64) as u32;
    let respond = async {
        let (_turn, _part) = match caller.tenant() {
            _ if bytes as usize <= SMALL_BODY_BYTES => (None, None),
            None => (None, budget.of_operator.acquire_many(bytes).await.ok()),
            Some(tenant) => (
                budget.turns.of(tenant).acquire_owned().await.ok(),
                budget.of_tenants.acquire_many(bytes).await.ok(),
            ),
        };
        next.run(request).await
    };
    timeout(TIMEOUT, respond).await.unwrap_or_else(|_| {
        ApiError::unavailable("the request has not ended within two minutes").into_response()
    })
}
