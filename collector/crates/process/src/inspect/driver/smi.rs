//! The driver's stream of events. Unlike the kernel log it tells of every eviction and restore, but only from now on.

use std::{
    collections::VecDeque,
    fs::File,
    io::{self, Read, Write},
    os::fd::{AsRawFd, FromRawFd},
    sync::mpsc::{self, Receiver},
    thread,
    time::Instant,
};

use anyhow::{Result, ensure};
use gpu_trace_common::timeline::SmiEventKind;
use gpu_trace_model::evidence::{DriverEvent, DriverEventKind};
use nix::fcntl::{FcntlArg, FdFlag, OFlag, fcntl};

use super::smi_line;
use crate::inspect::thread_states::milliseconds;

/// `AMDKFD_IOC_SMI_EVENTS`, whose argument is a `gpu_id` and room for a descriptor.
const SMI_EVENTS: libc::Ioctl = 0xc008_4b1f_u32 as _;
const VM_FAULT: u8 = 1;
const PRE_RESET: u8 = 3;
const EVICTION: u8 = SmiEventKind::Eviction as u8;
const RESTORE: u8 = SmiEventKind::Restore as u8;
/// Asking for the events of all processes needs root.
const ALL_PROCESSES: u8 = 64;
const TRIGGERS: [&str; 6] = [
    "SVM",
    "user memory",
    "TTM",
    "suspend",
    "CRIU checkpoint",
    "CRIU restore",
];
const MAX_EVENTS: usize = 32;
const MAX_BYTES_AT_ONCE: u64 = 64 << 10;

/// A listener keeps the last events that concern one process.
pub struct Listener {
    pid: u32,
    opened: Receiver<Stream>,
    streams: Vec<Stream>,
    events: VecDeque<(Instant, u32, DriverEvent)>,
}

/// A stream gives the events of one GPU, as lines of text.
pub struct Stream {
    pub file: File,
    gpu_id: u32,
    /// The start of a line whose end has not come yet.
    text: Vec<u8>,
}

impl Listener {
    /// Opens the driver on a thread of its own, as a sick one may never answer.
    pub fn start(pid: u32, gpu_ids: Vec<u32>) -> Self {
        let (found, opened) = mpsc::channel();
        let open = move || {
            let Ok(driver) = open_driver(pid) else { return };
            for gpu_id in gpu_ids {
                let _ = Stream::open(&driver, gpu_id, &[VM_FAULT, PRE_RESET, EVICTION, RESTORE])
                    .map(|it| found.send(it));
            }
        };
        let _ = thread::Builder::new().name("smi".into()).spawn(open);
        Self {
            pid,
            opened,
            streams: Vec::new(),
            events: VecDeque::new(),
        }
    }

    /// Must be called often, as events are timed by it and the driver has room for few.
    pub fn drain(&mut self) {
        self.streams.extend(self.opened.try_iter());
        for stream in &mut self.streams {
            let lines = stream.read_lines();
            let event = |line| Some((Instant::now(), stream.gpu_id, parse(line, self.pid)?));
            self.events.extend(lines.lines().filter_map(event));
        }
        self.events
            .drain(..self.events.len().saturating_sub(MAX_EVENTS));
    }

    /// The events that have happened on these GPUs.
    pub fn events(&self, gpu_ids: &[u32]) -> impl Iterator<Item = DriverEvent> {
        let events = self
            .events
            .iter()
            .filter(|(_, gpu_id, _)| gpu_ids.contains(gpu_id));
        events.map(|(when, _, event)| DriverEvent {
            ago_ms: milliseconds(when.elapsed()),
            ..event.clone()
        })
    }
}

/// Opens the driver's device node: ours, or else that of the process.
pub fn open_driver(pid: u32) -> io::Result<File> {
    let open = |path: &str| File::options().read(true).write(true).open(path);
    open("/dev/kfd").or_else(|_| open(&format!("/proc/{pid}/root/dev/kfd")))
}

impl Stream {
    pub fn open(driver: &File, gpu_id: u32, events: &[u8]) -> Result<Self> {
        Ok(Self {
            file: subscribe(driver, gpu_id, events)?,
            gpu_id,
            text: Vec::new(),
        })
    }

    /// The whole lines that have come.
    pub fn read_lines(&mut self) -> String {
        // It ends with EAGAIN, and keeps what was read.
        let _ = (&self.file)
            .take(MAX_BYTES_AT_ONCE)
            .read_to_end(&mut self.text);
        let whole = self
            .text
            .iter()
            .rposition(|&byte| byte == b'\n')
            .map_or(0, |end| end + 1);
        let lines = String::from_utf8_lossy(self.text.drain(..whole).as_slice()).into_owned();
        self.text.truncate(MAX_BYTES_AT_ONCE as usize);
        lines
    }
}

fn subscribe(driver: &File, gpu_id: u32, events: &[u8]) -> Result<File> {
    let mut argument = [gpu_id.cast_signed(), -1];
    // SAFETY: the request reads and writes the 8 bytes that its number states.
    let status = unsafe { libc::ioctl(driver.as_raw_fd(), SMI_EVENTS, argument.as_mut_ptr()) };
    let descriptor = argument[1];
    // Every file of our own is closed on exec, so this cannot be one of them.
    // SAFETY: this request takes no pointer, and fails on a number that is no descriptor.
    let is_new =
        status == 0 && descriptor > 2 && unsafe { libc::fcntl(descriptor, libc::F_GETFD) } == 0;
    ensure!(is_new, "the driver gave no stream");
    // SAFETY: the driver has just made it, for us alone.
    let mut stream = unsafe { File::from_raw_fd(descriptor) };
    fcntl(&stream, FcntlArg::F_SETFD(FdFlag::FD_CLOEXEC))?;
    fcntl(&stream, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
    let mask: u64 = events
        .iter()
        .chain(&[ALL_PROCESSES])
        .map(|event| 1 << (event - 1))
        .sum();
    stream.write_all(&mask.to_ne_bytes())?;
    Ok(stream)
}

fn parse(line: &str, pid: u32) -> Option<DriverEvent> {
    let words: Vec<_> = line.split_whitespace().collect();
    let detail = || {
        smi_line::parse(line)
            .filter(|&(process, _)| process == pid)
            .map(|(_, event)| event.detail)
    };
    let (kind, text) = match (u8::from_str_radix(words.first()?, 16).ok()?, &words[1..]) {
        (VM_FAULT, [task, ..]) if u32::from_str_radix(task.split(':').next()?, 16) == Ok(pid) => {
            (DriverEventKind::MemoryFault, "a VM fault".to_owned())
        }
        (PRE_RESET, [_, cause @ ..]) => (
            DriverEventKind::Reset,
            format!("a GPU reset {}", cause.join(" ")),
        ),
        (EVICTION, _) => {
            let number = detail()?;
            let trigger = TRIGGERS
                .get(usize::from(number))
                .map_or_else(|| number.to_string(), ToString::to_string);
            (
                DriverEventKind::Eviction,
                format!("a queue eviction, triggered by {trigger}"),
            )
        }
        // R says that the restore has been put off.
        (RESTORE, _) if detail()? != u16::from(b'R') => {
            (DriverEventKind::Restore, "a queue restore".into())
        }
        _ => return None,
    };
    Some(DriverEvent {
        kind,
        ago_ms: 0,
        names_process: kind != DriverEventKind::Reset,
        text: text.trim_end().into(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_events_of_one_process_are_kept() {
        let text = |line| parse(line, 42).map(|event| event.text);
        assert_eq!(
            text("9 1000 -42 1092 1").unwrap(),
            "a queue eviction, triggered by user memory"
        );
        assert_eq!(text("a 2000 -42 1092 0").unwrap(), "a queue restore");
        assert_eq!(text("1 2a:python").unwrap(), "a VM fault");
        assert_eq!(text("3 1 HWS hang").unwrap(), "a GPU reset HWS hang");
        assert_eq!(
            [
                "9 1000 -43 1092 1",
                "a 2000 -42 1092 R",
                "1 42:python",
                "9",
                ""
            ]
            .map(text),
            [const { None }; 5]
        );
    }
}
