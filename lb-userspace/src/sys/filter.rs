//! Classic tc filters, for kernels without tcx. A filter needs no pin: it stays until it is deleted.

use std::{
    io,
    os::fd::{AsRawFd, BorrowedFd},
};

use netlink_packet_core::{NLM_F_CREATE, NLM_F_DUMP, NLM_F_EXCL};
use netlink_packet_route::{
    RouteNetlinkMessage as Message,
    tc::{TcAttribute, TcBpfFlags, TcFilterBpfOption, TcHandle, TcMessage, TcOption},
};

use super::{
    netlink::{execute, query},
    tolerate,
};

const NAME: &str = "apiserver-lb";
/// Ours comes first, because the CNI's own filters commonly end the chain.
const PRIORITY: u32 = 1;
const ETH_P_ALL: u16 = 3;
const HANDLE: u32 = 0x6443;
/// The handle doubles as our record that the qdisc is ours to remove as well.
const HANDLE_WITH_QDISC: u32 = 0x6444;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Filter {
    pub ifindex: u32,
    pub ingress: bool,
}

pub struct ListedFilter {
    handle: u32,
    /// The program's name, or the classifier's kind.
    pub name: String,
    pub program_id: Option<u32>,
}

impl ListedFilter {
    pub fn is_ours(&self) -> bool {
        self.name == NAME
    }
}

impl Filter {
    fn message(self) -> TcMessage {
        let mut message = TcMessage::default();
        message.header.index = self.ifindex as i32;
        message.header.parent = TcHandle { major: 0xffff, minor: if self.ingress { 0xfff2 } else { 0xfff3 } };
        message
    }

    fn addressed(self, handle: u32) -> TcMessage {
        let mut message = self.message();
        message.header.handle = handle.into();
        message.header.info = PRIORITY << 16 | u32::from(ETH_P_ALL.to_be());
        message.attributes.push(TcAttribute::Kind("bpf".into()));
        message
    }

    fn qdisc(self) -> TcMessage {
        let mut message = self.message();
        message.header.parent = TcHandle { major: 0xffff, minor: 0xfff1 };
        message.header.handle = TcHandle { major: 0xffff, minor: 0 };
        message.attributes.push(TcAttribute::Kind("clsact".into()));
        message
    }

    fn opposite(self) -> Self {
        Self { ingress: !self.ingress, ..self }
    }

    /// Every filter on this hook, ours and others'.
    pub fn list(self) -> io::Result<Vec<ListedFilter>> {
        let parse = |reply| {
            let Message::NewTrafficFilter(filter) = reply else { return None };
            let mut listed =
                ListedFilter { handle: filter.header.handle.into(), name: String::new(), program_id: None };
            for attribute in filter.attributes {
                match attribute {
                    TcAttribute::Kind(kind) => listed.name = kind,
                    TcAttribute::Options(options) => {
                        for option in options {
                            match option {
                                TcOption::Bpf(TcFilterBpfOption::ProgName(name)) => listed.name = name,
                                TcOption::Bpf(TcFilterBpfOption::ProgId(id)) => listed.program_id = Some(id),
                                _ => {}
                            }
                        }
                    }
                    _ => {}
                }
            }
            (listed.handle != 0).then_some(listed)
        };
        Ok(query(Message::GetTrafficFilter(self.message()), NLM_F_DUMP)?.into_iter().filter_map(parse).collect())
    }

    fn our_handle(self) -> io::Result<Option<u32>> {
        Ok(self.list()?.into_iter().find(ListedFilter::is_ours).map(|filter| filter.handle))
    }

    pub fn exists(self) -> bool {
        matches!(self.our_handle(), Ok(Some(_)))
    }

    /// Adds our filter, or swaps its program in one step.
    pub fn add(self, program: BorrowedFd<'_>) -> io::Result<()> {
        let created = match execute(Message::NewQueueDiscipline(self.qdisc()), NLM_F_CREATE | NLM_F_EXCL) {
            Ok(()) => true,
            Err(error) if error.raw_os_error() == Some(libc::EEXIST) => false,
            Err(error) => return Err(error),
        };
        let known = self.our_handle()?.or(self.opposite().our_handle()?);
        let mut message = self.addressed(known.unwrap_or(if created { HANDLE_WITH_QDISC } else { HANDLE }));
        let options = [
            TcFilterBpfOption::ProgFd(program.as_raw_fd() as u32),
            TcFilterBpfOption::ProgName(NAME.into()),
            TcFilterBpfOption::Flags(TcBpfFlags::DirectAction),
        ];
        message.attributes.push(TcAttribute::Options(options.map(TcOption::Bpf).into()));
        let result = execute(Message::NewTrafficFilter(message), NLM_F_CREATE);
        if result.is_err() && created {
            execute(Message::DelQueueDiscipline(self.qdisc()), 0)?;
        }
        result
    }

    /// Removes our filter, and returns whether there was one.
    pub fn remove(self) -> io::Result<bool> {
        let Some(handle) = self.our_handle()? else { return Ok(false) };
        tolerate(execute(Message::DelTrafficFilter(self.addressed(handle)), 0), &[libc::ENOENT, libc::ENODEV])?;
        if handle == HANDLE_WITH_QDISC && self.list()?.is_empty() && self.opposite().list()?.is_empty() {
            execute(Message::DelQueueDiscipline(self.qdisc()), 0)?;
        }
        Ok(true)
    }
}
