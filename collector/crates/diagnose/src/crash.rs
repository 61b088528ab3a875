//! Words the crashes that an agent witnessed.

use std::collections::HashSet;

use gpu_trace_common::PAGE_BYTES;
use gpu_trace_model::crash::{
    Crash, CrashCause, NULL_REACH, NearBlock, OutOfMemory, PagePlace, Suspect,
};
use gpu_trace_text::{bytes, count, counted, short_kernel};

use crate::{Certainty, Finding, Kind, Link, phrases::seconds};

/// HIP has this many queues on a GPU by default, and each may have a suspect.
const SUSPECTS_IN_SUMMARY: usize = 4;

/// The flags of `hsa_amd_memory_fault_reason_t`.
const REASONS: [(u32, &str); 8] = [
    (1, "nothing is mapped there for this GPU"),
    (1 << 1, "it is read-only"),
    (1 << 2, "it is not executable"),
    (1 << 3, "only the host may use it"),
    (1 << 4, "the memory has an uncorrectable ECC error"),
    (1 << 5, "the address may not be exact"),
    (1 << 6, "the GPU's SRAM has an uncorrectable ECC error"),
    (1 << 31, "the GPU was recovered from a hang"),
];

/// The values of `hsa_status_t` that a queue can report.
const QUEUE_ERRORS: [(u32, &str); 12] = [
    (41, "an access far outside the GPU's address space"),
    (42, "an illegal instruction"),
    (43, "a memory fault"),
    (45, "a launch that needs more registers than there are"),
    (0x1001, "a launch with too large a workgroup"),
    (0x1003, "a launch with too much LDS"),
    (0x1008, "a lack of scratch memory"),
    (0x1009, "an invalid packet"),
    (0x100d, "a launch with invalid dimensions"),
    (0x100f, "a launch that needs more registers than there are"),
    (0x1010, "a launch of invalid code"),
    (0x1016, "a trap"),
];
const OUT_OF_RESOURCES: u32 = 0x1008;

pub fn finding(crash: &Crash) -> Finding {
    let on_gpu = crash
        .gpu
        .map_or("on a GPU".to_owned(), |gpu| format!("on GPU {gpu}"));
    let culprit = culprit(&crash.suspects);
    let mut lines = Vec::new();
    let mut next_steps = Vec::new();
    let (kind, summary) = match crash.cause {
        CrashCause::MemoryFault {
            page,
            reasons,
            nearest,
            knows_all_blocks,
        } => {
            let place = place(page, nearest, knows_all_blocks);
            let reasons = REASONS.iter().filter(|(flag, _)| reasons & flag != 0);
            let mut details: Vec<_> = reasons.map(|&(_, reason)| reason.to_owned()).collect();
            if let Some(block) = nearest.filter(|_| page >= NULL_REACH) {
                details.push(block_line(block));
                next_steps.extend(peer_access_step(crash.gpu, page, block));
            }
            lines.push((format!("the page at {page:#x} faulted"), details));
            (
                Kind::MemoryFault,
                format!("a memory fault {on_gpu} {culprit}, at {page:#x}, {place}"),
            )
        }
        CrashCause::QueueError { status } => {
            let known = QUEUE_ERRORS.iter().find(|&&(known, _)| known == status);
            let error = known.map_or("an error of a queue", |&(_, error)| error);
            lines.push((
                format!("the runtime reported status {status:#x}"),
                Vec::new(),
            ));
            let kind = if crash.cause.is_about_memory() {
                Kind::MemoryFault
            } else if status == OUT_OF_RESOURCES {
                Kind::OutOfMemory
            } else {
                Kind::KernelTrap
            };
            (kind, format!("{error} {on_gpu} {culprit}"))
        }
        CrashCause::Reset { is_ecc } => {
            let why = if is_ecc { "an ECC error" } else { "a hang" };
            (
                Kind::GpuReset,
                format!("a reset {on_gpu} after {why}, which may be another process's"),
            )
        }
        CrashCause::OutOfMemory(ref lack) => {
            lines.push(aftermath(lack));
            (Kind::OutOfMemory, out_of_memory(lack, &on_gpu))
        }
    };
    for suspect in &crash.suspects {
        lines.push((
            format!("{} had not ended", launch(suspect)),
            vec![site(suspect)],
        ));
    }
    let link = |(text, details)| Link {
        step: None,
        pid: crash.pid,
        depth: 1,
        text,
        details,
    };
    let mut kernels = Vec::new();
    for suspect in &crash.suspects {
        if !kernels.contains(&suspect.kernel) {
            kernels.push(suspect.kernel.clone());
        }
    }
    let is_inferred = matches!(crash.cause, CrashCause::OutOfMemory(_));
    Finding {
        kind,
        certainty: if is_inferred {
            Certainty::Suspected
        } else {
            Certainty::Proven
        },
        alternatives: Vec::new(),
        pids: vec![crash.pid],
        suspect_pids: vec![crash.pid],
        kernels,
        summary: format!("pid {}: {summary}.", crash.pid),
        chain: lines.into_iter().map(link).collect(),
        next_steps,
        subjects: Vec::new(),
        is_consequence: false,
        is_reported: false,
        may_be_slow: false,
        has_own_steps: false,
        wave_offer: None,
    }
}

fn culprit(suspects: &[Suspect]) -> String {
    match suspects {
        [] => "while no kernel was known to run".into(),
        [only] => format!("in {}", launch(only)),
        _ => {
            // Further launches of one kernel must not crowd out another kernel.
            let mut kernels = HashSet::new();
            let (firsts, repeats): (Vec<&Suspect>, Vec<&Suspect>) = suspects
                .iter()
                .partition(|suspect| kernels.insert(suspect.kernel.clone()));
            let named: Vec<_> = firsts
                .into_iter()
                .chain(repeats)
                .take(SUSPECTS_IN_SUMMARY)
                .map(launch)
                .collect();
            let others = match suspects.len() - named.len() {
                0 => String::new(),
                others => format!(" or {others} more"),
            };
            format!("in {}{others}", named.join(" or "))
        }
    }
}

/// `launch 3 of scatter`
fn launch(suspect: &Suspect) -> String {
    let kernel = short_kernel(&suspect.kernel);
    match suspect.launch {
        Some(launch) => format!("launch {} of {kernel}", count(launch.number)),
        None => kernel.to_string(),
    }
}

fn site(
    Suspect {
        queue,
        packet,
        launch,
        ..
    }: &Suspect,
) -> String {
    let mut site = format!("packet {packet} of queue {queue}");
    if let Some(launch) = launch {
        let [x, y, z] = launch.grid;
        site += &format!(", grid {x}x{y}x{z}, launched by thread {}", launch.tid);
    }
    site
}

/// Says what lay at a page.
fn place(page: u64, nearest: Option<NearBlock>, knows_all_blocks: bool) -> String {
    if page < NULL_REACH {
        return "as from a null pointer".into();
    }
    let Some(block) = nearest else {
        return "in no block that the recording saw".into();
    };
    let size = bytes(block.bytes);
    let outside = match (block.place_of(page), block.freed_ms) {
        (PagePlace::Past(gap), _) => distance(gap, "past the end of"),
        (PagePlace::Before(gap), _) => distance(gap, "before the start of"),
        (PagePlace::Inside, Some(ms)) => {
            return format!("in a block of {size} that was freed {} earlier", ago(ms));
        }
        (PagePlace::Inside, None) => return format!("in a live block of {size}"),
    };
    let limit = if knows_all_blocks {
        ""
    } else {
        " that the recording saw"
    };
    format!("{outside} the nearest block{limit}, of {size}")
}

/// A kernel that is given another GPU's memory faults with the right indices too.
fn peer_access_step(gpu: Option<u32>, page: u64, block: NearBlock) -> Option<String> {
    let owner = block.gpu?;
    let is_in_live_block = block.freed_ms.is_none() && block.place_of(page) == PagePlace::Inside;
    (is_in_live_block && owner != gpu?).then(|| {
        format!(
            "The block is on GPU {owner}. Launch the kernel there, or call `hipDeviceEnablePeerAccess` first."
        )
    })
}

fn distance(gap: u64, side: &str) -> String {
    if gap < PAGE_BYTES {
        format!("just {side}")
    } else {
        format!("{} {side}", bytes(gap))
    }
}

fn ago(ms: u64) -> String {
    match ms {
        0 => "under 1ms".into(),
        1..1000 => format!("{ms}ms"),
        _ => seconds(ms),
    }
}

fn block_line(
    NearBlock {
        address,
        bytes,
        gpu,
        ..
    }: NearBlock,
) -> String {
    let owner = gpu.map(|gpu| format!(", on GPU {gpu}")).unwrap_or_default();
    format!(
        "that block has {} from {address:#x}{owner}",
        counted(bytes, "byte")
    )
}

fn out_of_memory(lack: &OutOfMemory, on_gpu: &str) -> String {
    let mut text = format!(
        "an allocation of {} {on_gpu} failed, and the process then failed",
        bytes(lack.bytes)
    );
    if let Some(held) = lack.held {
        text += &format!("; it held {}", bytes(held.bytes));
        if let Some(capacity) = lack.capacity {
            text += &format!(" of {}", bytes(capacity));
        }
        text += &format!(", in {}", counted(held.blocks, "block"));
    }
    text
}

fn aftermath(lack: &OutOfMemory) -> (String, Vec<String>) {
    let mut details = vec![format!(
        "{} in all",
        counted(lack.failures, "failed allocation")
    )];
    if lack.later_launches > 0 {
        let kernels = counted(lack.later_launches, "kernel");
        details.push(format!(
            "it launched {kernels} in between, so it may have failed for another reason"
        ));
    }
    (
        format!("the process ended {} later", ago(lack.before_end_ms)),
        details,
    )
}

#[cfg(test)]
mod tests {
    use gpu_trace_model::crash::SuspectLaunch;

    use super::*;

    const BLOCK: u64 = 0x7f00_0000_0000;

    fn block(freed_ms: Option<u64>) -> NearBlock {
        NearBlock {
            address: BLOCK,
            bytes: 2 << 20,
            gpu: Some(0),
            freed_ms,
            call_stack: None,
        }
    }

    #[test]
    fn a_page_is_placed_against_its_block() {
        let place =
            |page, freed_ms, knows_all_blocks| place(page, Some(block(freed_ms)), knows_all_blocks);
        assert_eq!(
            place(BLOCK, Some(12), true),
            "in a block of 2.0 MiB that was freed 12ms earlier"
        );
        assert_eq!(
            place(BLOCK + (2 << 20) - 4096, None, true),
            "in a live block of 2.0 MiB"
        );
        assert_eq!(
            place(BLOCK + (2 << 20), None, true),
            "just past the end of the nearest block, of 2.0 MiB"
        );
        assert_eq!(
            place(BLOCK - 4096, None, true),
            "just before the start of the nearest block, of 2.0 MiB"
        );
        assert_eq!(
            place(BLOCK + (5 << 20), None, false),
            "3.0 MiB past the end of the nearest block that the recording saw, of 2.0 MiB"
        );
        assert_eq!(place(0x1000, None, true), "as from a null pointer");
    }

    #[test]
    fn only_a_live_block_of_another_gpu_calls_for_peer_access() {
        let has_step =
            |gpu, page, freed_ms| peer_access_step(Some(gpu), page, block(freed_ms)).is_some();
        assert!(has_step(1, BLOCK, None));
        assert!(!has_step(0, BLOCK, None));
        assert!(!has_step(1, BLOCK, Some(12)));
        assert!(!has_step(1, BLOCK + (2 << 20), None));
    }

    #[test]
    fn several_suspects_are_all_candidates() {
        let suspect = |number| Suspect {
            kernel: if number == 5 {
                "shift(float*)"
            } else {
                "scale(float*)"
            }
            .into(),
            queue: number,
            packet: 0,
            launch: Some(SuspectLaunch {
                number,
                tid: 7,
                grid: [1; 3],
                call_stack: None,
                capture_stack: None,
            }),
        };
        let found = finding(&Crash {
            pid: 7,
            cause: CrashCause::QueueError { status: 42 },
            gpu: Some(1),
            suspects: (1..=5).map(suspect).collect(),
        });
        assert_eq!(found.kind, Kind::KernelTrap);
        assert_eq!(found.kernels, ["scale(float*)", "shift(float*)"]);
        assert_eq!(
            found.summary,
            "pid 7: an illegal instruction on GPU 1 in launch 1 of scale or launch 5 of shift or launch 2 of scale or launch 3 of scale or 1 more."
        );
    }
}
