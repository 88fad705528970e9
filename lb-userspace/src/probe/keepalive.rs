//! The probe connection's TCP keepalives. The backend's kernel answers them, and its apiserver never sees them.

use std::{convert::Infallible, io, sync::Arc, time::Duration};

use lb_core::backends::pool::Event;
use socket2::{SockRef, Socket, TcpKeepalive};
use tokio::{net::TcpStream, sync::Notify, time::sleep};

use super::{ProbeReport, Reporter};
use crate::sys::raw::tcp_info;

const IDLE_TIME: Duration = Duration::from_secs(2);
/// Linux allows no less.
const SHORTEST_IDLE_TIME: Duration = Duration::from_secs(1);
const TIMEOUT: Duration = Duration::from_millis(300);
/// The answer to a keepalive that was sent early is looked for after each of these pauses, in milliseconds.
const ANSWER_PAUSES: [u64; 5] = [5, 10, 20, 40, 45];

pub struct Keepalives(Socket);

impl Keepalives {
    pub fn start(stream: &TcpStream) -> io::Result<Self> {
        let keepalives = Self(SockRef::from(stream).try_clone()?);
        keepalives.set_idle_time(IDLE_TIME)?;
        Ok(keepalives)
    }

    /// If the connection has been idle for that long already, the kernel sends a keepalive at once.
    fn set_idle_time(&self, time: Duration) -> io::Result<()> {
        // The count is high because a miss only starts a silence check; it must never end the connection.
        self.0.set_tcp_keepalive(
            &TcpKeepalive::new().with_time(time).with_interval(Duration::from_secs(1)).with_retries(120),
        )
    }

    /// How long ago the backend was last heard, and whether it owes us an acknowledgement.
    fn state(&self) -> io::Result<(Duration, bool)> {
        let info = tcp_info(&self.0)?;
        let quiet = Duration::from_millis(info.tcpi_last_ack_recv.min(info.tcpi_last_data_recv).into());
        Ok((quiet, info.tcpi_probes > 0 || info.tcpi_unacked > 0))
    }

    /// Reports missed keepalives, and an acknowledgement each time that `asked` is notified. It never returns.
    pub async fn watch(self, asked: Arc<Notify>, report: Reporter) {
        let report = |event| report(ProbeReport::Evidence(event));
        let _ = tokio::join!(self.report_misses(&report), self.report_acknowledgements(&asked, &report));
        std::future::pending().await
    }

    /// This wakes once for each keepalive.
    async fn report_misses(&self, report: &impl Fn(Event)) -> io::Result<Infallible> {
        let overdue = IDLE_TIME + TIMEOUT;
        loop {
            let (quiet, is_owed) = self.state()?;
            if quiet < overdue {
                sleep(overdue - quiet).await;
            } else if is_owed {
                report(Event::ConnectionTrouble);
                sleep(Duration::from_secs(1)).await;
            } else {
                sleep(TIMEOUT).await;
            }
        }
    }

    async fn report_acknowledgements(&self, asked: &Notify, report: &impl Fn(Event)) -> io::Result<Infallible> {
        loop {
            asked.notified().await;
            let (quiet, _) = self.state()?;
            report(Event::Acknowledged { ago: quiet });
            if quiet < SHORTEST_IDLE_TIME {
                continue;
            }
            self.set_idle_time(SHORTEST_IDLE_TIME)?;
            for pause in ANSWER_PAUSES {
                sleep(Duration::from_millis(pause)).await;
                let (ago, _) = self.state()?;
                if ago < quiet {
                    report(Event::Acknowledged { ago });
                    break;
                }
            }
            self.set_idle_time(IDLE_TIME)?;
        }
    }
}
