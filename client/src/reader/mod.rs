//! Reading a topic: each record once, in order within its range, through whichever node answers.

mod page;

use std::{fmt, time::Duration};

use rangelog_protocol::{
    ErrorKind, Result,
    api::{self, read_request::From},
};
use tokio_util::task::AbortOnDropHandle;

use self::page::Page;
pub(crate) use self::page::Unread;
use crate::{Client, StoredRecord, connection::attempt};

/// How long a node holds a following reader's request, if no record comes.
const LONG_POLL: Duration = Duration::from_secs(2);

/// Where a reader begins.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Start {
    /// At the oldest record of each range.
    #[default]
    Beginning,
    /// After the newest record of each range, as of opening the reader.
    End,
    /// In each range, at the first record with this timestamp (milliseconds since the Unix epoch) or a later one.
    Time(i64),
    /// Where [`Reader::cursor`] said.
    Cursor(String),
    /// At this offset of the range given to [`ReaderBuilder::range`].
    Offset(u64),
}

/// Sets up a [`Reader`].
#[derive(Debug)]
#[must_use]
pub struct ReaderBuilder {
    client: Client,
    request: api::ReadRequest,
    follow: bool,
}

impl Client {
    /// Sets up a reader of `topic`.
    pub fn reader(&self, topic: impl Into<String>) -> ReaderBuilder {
        let request = api::ReadRequest { topic: topic.into(), ..Default::default() };
        ReaderBuilder { client: self.clone(), request, follow: false }
    }
}

impl ReaderBuilder {
    /// Where to begin. The default is the beginning.
    pub fn start(mut self, start: Start) -> Self {
        self.request.from = Some(match start {
            Start::Beginning => From::Edge(api::Edge::Start.into()),
            Start::End => From::Edge(api::Edge::End.into()),
            Start::Time(timestamp) => From::Timestamp(timestamp),
            Start::Cursor(cursor) => From::Cursor(cursor),
            Start::Offset(offset) => From::Offset(offset),
        });
        self
    }

    /// Reads only this range.
    pub fn range(mut self, range: u32) -> Self {
        self.request.range = Some(range);
        self
    }

    /// Whether to read the records of open and aborted transactions too. By default a range ends at its stable offset.
    pub fn uncommitted(mut self, uncommitted: bool) -> Self {
        self.request.uncommitted = uncommitted;
        self
    }

    /// Whether to wait at the end for more records. The default is to stop there.
    pub fn follow(self, follow: bool) -> Self {
        Self { follow, ..self }
    }

    /// Roughly how much to fetch at a time: 1 MiB by default. A reader holds two such fetches.
    pub fn fetch_bytes(mut self, bytes: u32) -> Self {
        self.request.max_bytes = bytes;
        self
    }

    /// Fixes the starting place, and fetches the first records.
    pub async fn open(self) -> Result<Reader> {
        let Self { client, mut request, follow } = self;
        let page = fetch(client.clone(), request.clone()).await?;
        request.wait_ms = if follow { LONG_POLL.as_millis() as u32 } else { 0 };
        let mut reader = Reader { client, request, follow, page, fetching: None };
        reader.fetch_ahead();
        Ok(reader)
    }
}

/// Reads a topic's records. Ranges take turns; order holds within each.
pub struct Reader {
    client: Client,
    request: api::ReadRequest,
    follow: bool,
    page: Page,
    /// The page that follows `page`.
    fetching: Option<AbortOnDropHandle<Result<Page>>>,
}

impl Reader {
    /// The next record. A following reader waits for one. Any other returns `None` once it has returned every record
    /// that was acknowledged before it was opened, and may then be called again for what has come since.
    ///
    /// No record is ever skipped: after an error, or if the future is dropped, the next call tries the same place.
    pub async fn next(&mut self) -> Result<Option<StoredRecord>> {
        loop {
            if let Some(record) = self.next_buffered()? {
                return Ok(Some(record));
            }
            if std::mem::take(&mut self.page.at_end) && !self.follow {
                return Ok(None);
            }
            let fetched = self.fetching().await;
            self.fetching = None;
            self.page = fetched.map_err(|error| ErrorKind::Internal.error(format!("a read failed: {error}")))??;
            self.fetch_ahead();
        }
    }

    /// As [`Reader::next`], but `None` if it would have to wait: the moment to flush whatever you buffer.
    pub fn next_buffered(&mut self) -> Result<Option<StoredRecord>> {
        self.page.next().map_err(|error| error.context(format_args!("topic {:?}", self.request.topic)))
    }

    /// Text from which [`Start::Cursor`] resumes just after the last record returned, in every range.
    pub fn cursor(&self) -> String {
        self.page.cursor().to_string()
    }

    /// Overlaps the next fetch with the caller's work, if there is known to be more.
    fn fetch_ahead(&mut self) {
        if !self.page.at_end {
            self.fetching();
        }
    }

    fn fetching(&mut self) -> &mut AbortOnDropHandle<Result<Page>> {
        self.fetching.get_or_insert_with(|| {
            self.request.from = Some(From::Cursor(self.page.end.to_string()));
            AbortOnDropHandle::new(tokio::spawn(fetch(self.client.clone(), self.request.clone())))
        })
    }
}

async fn fetch(client: Client, request: api::ReadRequest) -> Result<Page> {
    let wait = Duration::from_millis(request.wait_ms.into());
    Page::new(client.call(wait, attempt!(log.read_batches(request))).await.result?)
}

impl fmt::Debug for Reader {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Reader").field("topic", &self.request.topic).finish_non_exhaustive()
    }
}
