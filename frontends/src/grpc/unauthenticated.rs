//! What a connection may do before it has logged in.
//!
//! HTTP/2's windows are set before the first call, and are sized for users. So until its login a connection is limited
//! beneath them: past its allowance it is simply not read, and a large first request waits there for its login.

use std::{
    io,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, Waker, ready},
    time::Duration,
};

use rangelog_runtime::network::Stream;
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    sync::watch,
    time::timeout,
};

const LOGIN_TIMEOUT: Duration = Duration::from_secs(10);
/// What a connection may send, and be sent, in all. It is closed at half of either, so that its last calls finish.
const REQUEST_BYTES: usize = 32 << 10;
const ANSWER_BYTES: usize = 512 << 10;
const CALLS_AT_ONCE: usize = 16;
/// The most that is read at a time, so that the calls in one piece are counted before the next is read.
const PIECE_BYTES: usize = 1 << 10;

/// What one connection has used of its allowance. Clones share the account.
#[derive(Clone, Default)]
pub(super) struct Unauthenticated(Arc<watch::Sender<Account>>);

#[derive(Default)]
struct Account {
    is_logged_in: bool,
    request_bytes: usize,
    answer_bytes: usize,
    calls: usize,
    /// Those of the calls that need a login.
    logins: usize,
    /// The connection's task, while it may not read.
    reader: Option<Waker>,
}

impl Account {
    fn may_read(&self) -> bool {
        self.is_logged_in || (self.request_bytes < REQUEST_BYTES && self.calls < CALLS_AT_ONCE)
    }

    fn has_used_allowance(&self) -> bool {
        self.logins == 0 && (self.request_bytes >= REQUEST_BYTES / 2 || self.answer_bytes >= ANSWER_BYTES / 2)
    }
}

impl Unauthenticated {
    /// The connection's bytes, which come only within the allowance.
    pub fn meter(&self, stream: Stream) -> Stream {
        Box::new(Metered { stream, unauthenticated: Some(self.clone()), has_just_read: false })
    }

    /// Waits until the connection has logged in, or has run out of time or allowance. Says whether it logged in.
    pub async fn logs_in(&self) -> bool {
        let mut account = self.0.subscribe();
        _ = Box::pin(timeout(LOGIN_TIMEOUT, account.wait_for(|it| it.is_logged_in || it.has_used_allowance()))).await;
        self.0.borrow().is_logged_in
    }

    /// Counts a call, unless the connection has logged in.
    pub fn begin_call(&self, is_login: bool) -> Option<UnauthenticatedCall> {
        if self.0.borrow().is_logged_in {
            return None;
        }
        self.edit(|account| {
            account.calls += 1;
            account.logins += usize::from(is_login);
        });
        Some(UnauthenticatedCall { unauthenticated: self.clone(), is_login })
    }

    fn edit(&self, edit: impl FnOnce(&mut Account)) {
        self.0.send_modify(|account| {
            edit(account);
            if account.may_read()
                && let Some(reader) = account.reader.take()
            {
                reader.wake();
            }
        });
    }
}

/// A call that began before its connection had logged in.
pub(super) struct UnauthenticatedCall {
    unauthenticated: Unauthenticated,
    is_login: bool,
}

impl UnauthenticatedCall {
    /// The call's login has succeeded, which lifts every limit from its connection.
    pub fn on_login(&self) {
        self.unauthenticated.edit(|account| account.is_logged_in = true);
    }

    /// Counts an answer, and says whether it is within the allowance.
    pub fn may_be_sent(&self, bytes: usize) -> bool {
        self.unauthenticated.edit(|account| account.answer_bytes += bytes);
        let account = self.unauthenticated.0.borrow();
        account.is_logged_in || account.answer_bytes <= ANSWER_BYTES
    }
}

impl Drop for UnauthenticatedCall {
    fn drop(&mut self) {
        self.unauthenticated.edit(|account| {
            account.calls -= 1;
            account.logins -= usize::from(self.is_login);
        });
    }
}

struct Metered {
    stream: Stream,
    /// `None` once the connection has logged in.
    unauthenticated: Option<Unauthenticated>,
    has_just_read: bool,
}

impl AsyncRead for Metered {
    fn poll_read(self: Pin<&mut Self>, context: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let Self { stream, unauthenticated, has_just_read } = self.get_mut();
        unauthenticated.take_if(|unauthenticated| unauthenticated.0.borrow().is_logged_in);
        let Some(unauthenticated) = unauthenticated else { return Pin::new(stream).poll_read(context, buffer) };
        // HTTP/2 starts the calls that it has read only once there is no more to read.
        if std::mem::take(has_just_read) {
            context.waker().wake_by_ref();
            return Poll::Pending;
        }
        let mut may_read = false;
        unauthenticated.0.send_if_modified(|account| {
            may_read = account.may_read();
            account.reader = (!may_read).then(|| context.waker().clone());
            false
        });
        if !may_read {
            return Poll::Pending;
        }
        let mut piece = ReadBuf::new(buffer.initialize_unfilled_to(PIECE_BYTES.min(buffer.remaining())));
        ready!(Pin::new(stream).poll_read(context, &mut piece))?;
        let bytes = piece.filled().len();
        buffer.advance(bytes);
        unauthenticated.edit(|account| account.request_bytes += bytes);
        *has_just_read = true;
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Metered {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(context, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[io::IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write_vectored(context, slices)
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}
