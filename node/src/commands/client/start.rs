//! Reads the flags that name a place in a topic.

use std::time::SystemTime;

use rangelog_client::{ResetTo, Result, Start};
use rangelog_protocol::{
    api::{Edge, read_request::From, reset_group_request::To},
    start,
};

pub(super) fn from(text: &str) -> Result<Start> {
    Ok(match start::parse_from(text, now_ms())? {
        From::Edge(edge) if edge == Edge::End as i32 => Start::End,
        From::Edge(_) => Start::Beginning,
        From::Timestamp(time) => Start::Time(time),
        From::Cursor(cursor) => Start::Cursor(cursor),
        From::Offset(offset) => Start::Offset(offset),
    })
}

pub(super) fn to(text: &str) -> Result<ResetTo> {
    Ok(match start::parse_to(text, now_ms())? {
        To::Edge(edge) if edge == Edge::End as i32 => ResetTo::End,
        To::Edge(_) => ResetTo::Beginning,
        To::Timestamp(time) => ResetTo::Time(time),
        To::Offset(offset) => ResetTo::Offset(offset),
    })
}

pub(super) fn time(text: &str) -> Result<i64> {
    start::parse_time(text, now_ms())
}

fn now_ms() -> i64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |elapsed| elapsed.as_millis() as i64)
}
