//! Calls the admin API of the broker that the config describes.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::num::NonZero;
use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::client::conn::http1::{SendRequest, handshake};
use hyper::{Method, Request, Response, header};
use hyper_util::rt::TokioIo;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::Value;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::time::timeout;

use super::client;
use super::output::list;
use crate::Config;
use crate::transport::Connector;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);
const READ_TIMEOUT: Duration = Duration::from_secs(60);

const MAX_PAGE: usize = 1000;

pub struct Api {
    address: SocketAddr,
    token: String,
    tls: Option<Connector>,
}

#[derive(Args, PartialEq)]
pub struct Paging {
    /// The most to list
    #[arg(long, value_name = "COUNT", default_value = "100")]
    limit: NonZero<usize>,

    /// List them all
    #[arg(long, conflicts_with = "limit")]
    all: bool,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("this command needs the admin API, and `admin.enabled` is false")]
    Disabled,
    #[error("cannot read the admin token {}: {cause}. Is this the broker's config (-c)?", path.display())]
    Token { path: PathBuf, cause: io::Error },
    #[error("no answer from the admin API at {address}: {cause}")]
    Unreachable { address: SocketAddr, cause: io::Error },
    #[error(transparent)]
    Tls(#[from] client::Error),
    #[error("{0}")]
    Refused(String),
}

impl Api {
    pub fn new(config: &Config) -> Result<Self, Error> {
        if !config.admin.enabled {
            return Err(Error::Disabled);
        }
        let default = || config.node.data_dir.join("admin.token");
        let path = config.admin.token_file.clone().unwrap_or_else(default);
        let token = std::fs::read_to_string(&path).map_err(|cause| Error::Token { path, cause })?;
        let mut address = config.admin.bind;
        if address.ip().is_unspecified() {
            address.set_ip(if address.is_ipv4() {
                Ipv4Addr::LOCALHOST.into()
            } else {
                Ipv6Addr::LOCALHOST.into()
            });
        }
        let tls = config.admin.tls.as_ref().map(|it| Connector::pinned(&it.cert)).transpose();
        let tls = tls.map_err(client::Error::from)?;
        Ok(Self { address, tls, token: token.trim_start_matches('\u{feff}').trim().into() })
    }

    /// `path` follows `/api/v1/`. Its parameters must be [escaped](escape).
    pub async fn call(&self, method: Method, path: &str) -> Result<Value, Error> {
        self.send(method, path, None).await
    }

    /// Like [`Self::call`], with a JSON body. A change may take as long as it needs.
    pub async fn send(
        &self,
        method: Method,
        path: &str,
        body: Option<&Value>,
    ) -> Result<Value, Error> {
        let patience = if method == Method::GET { READ_TIMEOUT } else { Duration::MAX };
        let exchange = async { self.json(self.open(method, path, body).await?).await };
        timeout(patience, exchange).await.map_err(|elapsed| self.unreachable(elapsed.into()))?
    }

    /// Joins the pages of a list into one. `path` ends in `?` or `&`, and `items` names the list.
    pub async fn pages(&self, path: &str, items: &str, paging: &Paging) -> Result<Value, Error> {
        let wanted = if paging.all { usize::MAX } else { paging.limit.get() };
        let (mut all, mut unanswered, mut cursor) = (Vec::new(), Vec::new(), String::new());
        loop {
            let limit = MAX_PAGE.min(wanted - all.len());
            let mut page = self.call(Method::GET, &format!("{path}limit={limit}{cursor}")).await?;
            all.append(page[items].as_array_mut().unwrap_or(&mut Vec::new()));
            let silent = list(&page["unanswered"]).iter().filter(|it| !unanswered.contains(*it));
            unanswered.extend(Vec::from_iter(silent.cloned()));
            if let Some(next) = page["next"].as_str().filter(|_| all.len() < wanted) {
                cursor = format!("&cursor={next}");
                continue;
            }
            page[items] = all.into();
            page.get_mut("unanswered").into_iter().for_each(|it| *it = unanswered.clone().into());
            return Ok(page);
        }
    }

    /// Like [`Self::call`], for an answer that is too long to hold.
    pub async fn stream(&self, method: Method, path: &str) -> Result<Incoming, Error> {
        let opened = timeout(READ_TIMEOUT, self.open(method, path, None)).await;
        opened.map_err(|elapsed| self.unreachable(elapsed.into()))?
    }

    /// The body of a successful answer.
    async fn open(
        &self,
        method: Method,
        path: &str,
        body: Option<&Value>,
    ) -> Result<Incoming, Error> {
        let response = self.request(method, path, body).await.map_err(|it| self.unreachable(it))?;
        let (status, body) = (response.status(), response.into_body());
        if status.is_success() {
            return Ok(body);
        }
        let body = self.json(body).await?;
        Err(Error::Refused(body["error"].as_str().unwrap_or(status.as_str()).into()))
    }

    async fn json(&self, body: Incoming) -> Result<Value, Error> {
        let read = async {
            let body = body.collect().await.map_err(io::Error::other)?.to_bytes();
            Ok(if body.is_empty() { Value::Null } else { serde_json::from_slice(&body)? })
        };
        read.await.map_err(|cause| self.unreachable(cause))
    }

    fn unreachable(&self, cause: io::Error) -> Error {
        Error::Unreachable { address: self.address, cause }
    }

    async fn request(
        &self,
        method: Method,
        path: &str,
        body: Option<&Value>,
    ) -> io::Result<Response<Incoming>> {
        let request = Request::builder()
            .method(method)
            .uri(format!("/api/v1/{path}"))
            .header(header::HOST, self.address.to_string())
            .header(header::AUTHORIZATION, format!("Bearer {}", self.token))
            .header(header::CONTENT_TYPE, "application/json")
            .body(body.map(Value::to_string).unwrap_or_default())
            .map_err(io::Error::other)?;
        let mut sender = timeout(CONNECT_TIMEOUT, self.connect()).await??;
        sender.send_request(request).await.map_err(io::Error::other)
    }

    async fn connect(&self) -> io::Result<SendRequest<String>> {
        let tcp = TcpStream::connect(self.address).await?;
        match &self.tls {
            Some(tls) => greet(tls.connect(&self.address.ip().to_string(), tcp).await?).await,
            None => greet(tcp).await,
        }
    }
}

async fn greet(
    stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
) -> io::Result<SendRequest<String>> {
    let (sender, connection) = handshake(TokioIo::new(stream)).await.map_err(io::Error::other)?;
    tokio::spawn(connection);
    Ok(sender)
}

/// Makes any text a part of a path or of a query.
pub fn escape(text: &str) -> String {
    utf8_percent_encode(text, NON_ALPHANUMERIC).to_string()
}
