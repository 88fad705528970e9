//! Moving bytes one way between two sockets. An idle connection holds no buffer and no pipe.
//!
//! A small message is read and written, which takes the fewest system calls. A read that fills the buffer means bulk,
//! and the rest of that burst is spliced through a pipe without being copied.

use std::{
    cell::RefCell,
    io::{self, Read},
    net::Shutdown,
    os::fd::OwnedFd,
};

use nix::{
    fcntl::{FcntlArg, OFlag, SpliceFFlags, fcntl, splice},
    unistd::pipe2,
};
use socket2::Socket;
use tokio::{
    io::{Interest, unix::AsyncFd},
    task::yield_now,
};

const BUFFER: usize = 16 << 10;
const PIPE_SIZE: usize = 1 << 20;
const SPARE_PIPES: usize = 8;

thread_local! {
    static SCRATCH: RefCell<Vec<u8>> = RefCell::new(vec![0; BUFFER]);
    static PIPES: RefCell<Vec<(OwnedFd, OwnedFd)>> = const { RefCell::new(Vec::new()) };
}

fn send(socket: &Socket, bytes: &[u8]) -> io::Result<usize> {
    socket.send_with_flags(bytes, libc::MSG_NOSIGNAL)
}

fn would_block(error: &io::Error) -> bool {
    error.kind() == io::ErrorKind::WouldBlock
}

/// Relays until `from` ends its stream, and passes that half-close on. Calls `sent` with the length of each write.
pub async fn relay(from: &AsyncFd<Socket>, to: &AsyncFd<Socket>, sent: impl Fn(usize)) -> io::Result<()> {
    loop {
        let mut readable = from.readable().await?;
        let step = SCRATCH.with_borrow_mut(|buffer| -> io::Result<(usize, Vec<u8>)> {
            let read = from.get_ref().read(buffer)?;
            let written = match read {
                0 => 0,
                _ => send(to.get_ref(), &buffer[..read]).or_else(|e| if would_block(&e) { Ok(0) } else { Err(e) })?,
            };
            Ok((read, buffer[written..read].to_vec()))
        });
        let (read, unsent) = match step {
            Ok((0, _)) => return pass_on_end(to).await,
            Ok(step) => step,
            Err(error) if would_block(&error) => {
                readable.clear_ready();
                continue;
            }
            Err(error) => return Err(error),
        };
        if read < BUFFER {
            // A short read has emptied the socket, which saves asking again.
            readable.clear_ready();
        }
        sent(read);
        let mut unsent = unsent.as_slice();
        while !unsent.is_empty() {
            unsent = &unsent[to.async_io(Interest::WRITABLE, |socket| send(socket, unsent)).await?..];
        }
        if read == BUFFER {
            splice_burst(from, to, &sent).await?;
        }
    }
}

/// Ending a connection costs as much as opening one, and is less urgent. So a connection that has just arrived goes first. It
/// needs one turn of the event loop to dial, and one to send its first bytes.
async fn pass_on_end(to: &AsyncFd<Socket>) -> io::Result<()> {
    yield_now().await;
    yield_now().await;
    to.get_ref().shutdown(Shutdown::Write)
}

pub fn release_pipes() {
    // While the thread ends they may be gone already.
    let _ = PIPES.try_with(RefCell::take);
}

fn new_pipe() -> Option<(OwnedFd, OwnedFd)> {
    let pipe = pipe2(OFlag::O_NONBLOCK | OFlag::O_CLOEXEC).ok()?;
    // Past the user's quota the pipe keeps its small size, and still works.
    let _ = fcntl(&pipe.1, FcntlArg::F_SETPIPE_SZ(PIPE_SIZE as i32));
    Some(pipe)
}

/// Splices until `from` has nothing more just now. Without a pipe to be had, the caller goes on copying.
async fn splice_burst(from: &AsyncFd<Socket>, to: &AsyncFd<Socket>, sent: &impl Fn(usize)) -> io::Result<()> {
    const FLAGS: SpliceFFlags = SpliceFFlags::SPLICE_F_MOVE.union(SpliceFFlags::SPLICE_F_NONBLOCK);
    let Some((out_of, into)) = PIPES.with_borrow_mut(Vec::pop).or_else(new_pipe) else { return Ok(()) };
    loop {
        let mut held = match splice(from, None, &into, None, PIPE_SIZE, FLAGS) {
            Ok(0) | Err(nix::errno::Errno::EAGAIN) => break,
            Ok(held) => held,
            Err(errno) => return Err(errno.into()),
        };
        while held > 0 {
            let written =
                to.async_io(Interest::WRITABLE, |socket| Ok(splice(&out_of, None, socket, None, held, FLAGS)?)).await?;
            held -= written;
            sent(written);
        }
        // One large LIST must not hold up everyone's small requests.
        yield_now().await;
    }
    // Only an empty pipe gets here. One that an error left with bytes in it is closed.
    PIPES.with_borrow_mut(|pipes| {
        if pipes.len() < SPARE_PIPES {
            pipes.push((out_of, into));
        }
    });
    Ok(())
}
