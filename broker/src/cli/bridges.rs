//! `keelmq bridges`.

use hyper::Method;

use super::Error;
use super::api::Api;
use super::output::{Column, Output, Table, plain, seconds};

const COLUMNS: [Column; 11] = [
    ("BRIDGE", "name", plain),
    ("UPSTREAM", "url", plain),
    ("STATE", "state", plain),
    ("FOR", "state_seconds", seconds),
    ("NODE", "node", plain),
    ("QUEUED", "queued", plain),
    ("OLDEST", "oldest_age_seconds", seconds),
    ("SENT", "sent", plain),
    ("RECEIVED", "received", plain),
    ("DROPPED", "dropped_by_cause", plain),
    ("PROBLEM", "problem", plain),
];

pub async fn bridges(api: Api, output: Output) -> Result<(), Error> {
    output.print(&api.call(Method::GET, "bridges").await?, |it| Table::of(&it["bridges"], COLUMNS))
}
