//! Calls the admin API of the broker that the config describes.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use http_body_util::{BodyExt, Empty};
use hyper::body::Bytes;
use hyper::{Method, Request, header};
use hyper_util::rt::TokioIo;
use keelmq::Config;
use serde_json::Value;
use tokio::net::TcpStream;

const TIMEOUT: Duration = Duration::from_secs(15);

pub struct Api {
    address: SocketAddr,
    token: String,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("this command needs the admin API, and `admin.enabled` is false")]
    Disabled,
    #[error("cannot read the admin token {}: {cause}. Is this the broker's config (-c)?", path.display())]
    Token { path: PathBuf, cause: io::Error },
    #[error("no answer from the admin API at {address}: {cause}")]
    Unreachable { address: SocketAddr, cause: io::Error },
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
        Ok(Self { address, token: token.trim_start_matches('\u{feff}').trim().into() })
    }

    /// `path` follows `/api/v1/`.
    pub async fn call(&self, method: Method, path: &str) -> Result<Value, Error> {
        let answer = tokio::time::timeout(TIMEOUT, self.exchange(method, path)).await;
        let answer = answer.unwrap_or_else(|elapsed| Err(elapsed.into()));
        let body = answer.map_err(|cause| Error::Unreachable { address: self.address, cause })?;
        match body["error"].as_str() {
            Some(why) => Err(Error::Refused(why.into())),
            None => Ok(body),
        }
    }

    async fn exchange(&self, method: Method, path: &str) -> io::Result<Value> {
        let request = Request::builder()
            .method(method)
            .uri(format!("/api/v1/{path}"))
            .header(header::HOST, self.address.to_string())
            .header(header::AUTHORIZATION, format!("Bearer {}", self.token))
            .body(Empty::<Bytes>::new())
            .map_err(io::Error::other)?;
        let stream = TokioIo::new(TcpStream::connect(self.address).await?);
        let (mut sender, connection) =
            hyper::client::conn::http1::handshake(stream).await.map_err(io::Error::other)?;
        tokio::spawn(connection);
        let response = sender.send_request(request).await.map_err(io::Error::other)?;
        let body = response.into_body().collect().await.map_err(io::Error::other)?;
        Ok(serde_json::from_slice(&body.to_bytes())?)
    }
}
