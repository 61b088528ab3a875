use std::sync::Arc;

use gpu_trace_model::{
    row::{CodeObjectId, DispatchId, GpuId, KernelId, Row, StackId},
    samples::{self, Code, Instruction, Run, Samples, Sampling, Snapshot},
};
use gpu_trace_rocpd::{
    fixture::{Actor, Recording},
    trace::Trace,
};

use super::*;

const WAITCNT: Option<(bool, u8)> = Some((false, 3));
const BARRIER: Option<(bool, u8)> = Some((false, 5));
/// As on hardware, it comes with a reason.
const ISSUED: Option<(bool, u8)> = Some((true, 8));

/// `count` samples of a dispatch that has no row, as it never ended.
fn samples(
    Actor(thread): Actor,
    kernel: u64,
    offset: u64,
    count: usize,
    state: Option<(bool, u8)>,
) -> Row {
    let code = Code {
        id: CodeObjectId(thread.process.0),
        info: Default::default(),
        target: String::new(),
        image: vec![],
    };
    let snapshot = state.map(|(is_issued, stall_reason)| Snapshot {
        is_issued,
        instruction_type: 1,
        stall_reason,
        waves: 2,
    });
    let run = Run {
        dispatch: DispatchId(kernel),
        stack_id: StackId(kernel),
        kernel: KernelId(kernel),
        pass: 0,
    };
    Row::Sampling(Sampling::Samples(Samples {
        process: thread.process,
        tid: thread.tid,
        gpu: GpuId(1),
        run: (kernel > 0).then_some(run),
        code: (kernel > 0).then(|| Arc::new(code)),
        samples: vec![
            samples::Sample {
                time: 5000,
                exec_mask: u32::MAX.into(),
                offset,
                snapshot
            };
            count
        ],
    }))
}

fn annotation() -> Annotation {
    let first = Actor::new(1, 100);
    let second = Actor::new(2, 200);
    let listing = [
        (0x1f0, "s_waitcnt vmcnt(0)", 7),
        (0x1f4, "v_add_u32 v0, v1, v2", 8),
        (0x1fc, "s_endpgm", 9),
    ];
    let instructions =
        (listing.into_iter().chain([(0x200, "s_nop 0", 20)])).map(|(offset, text, line)| {
            Instruction {
                offset,
                text: text.into(),
                source: format!("/src/moe.hip:{line}"),
            }
        });
    let rows = [
        first.kernel(1, "moe(int*)"),
        first.kernel(2, "void moe_gate<4>(int*)"),
        second.kernel(3, "moe(int*)"),
        samples(first, 1, 0x1f0, 30, WAITCNT),
        samples(first, 1, 0x1f0, 10, BARRIER),
        samples(first, 1, 0x1f4, 60, ISSUED),
        samples(first, 2, 0x200, 7, WAITCNT),
        samples(first, 0, 0x7f00_0000, 3, ISSUED),
        samples(second, 3, 0x1f0, 20, None),
        Row::Sampling(Sampling::Listing {
            code: CodeObjectId(1),
            instructions: instructions.collect(),
        }),
    ];
    let recording = Recording::of(&[first.start("one"), second.start("two"), rows.into()].concat());
    recording.assert_sound();
    Annotation::load(&Trace::open([&recording.path]).unwrap()).unwrap()
}

#[test]
fn kernels_are_listed_by_process() {
    let annotation = annotation();
    assert_eq!(annotation.unattributed_samples, 3);
    let expected = [
        " SHARE  SAMPLES  DISPATCHES  PID  KERNEL\n",
        " 78.7%      100           1  100  moe(int*)\n",
        " 15.7%       20           1  200  moe(int*)\n",
        "  5.5%        7           1  100  void moe_gate<4>(int*)\n",
    ];
    assert_eq!(annotation.render_kernels(usize::MAX), expected.concat());
}

#[test]
fn only_stochastic_samples_have_stalls_and_only_if_not_issued() {
    let mut annotation = annotation();
    annotation.keep_named("moe");
    annotation.keep_rows(Order::Count, 0);
    let expected = [
        "moe(int*)\npid 100: 100 samples (stochastic) in 1 dispatch\n\n",
        " SHARE  COUNT  ISSUED  STALLED  STALL                       OFFSET  INSTRUCTION           SOURCE\n",
        " 60.0%     60      60        0  -                           0x01f4  v_add_u32 v0, v1, v2  moe.hip:8\n",
        " 40.0%     40       0       40  WAITCNT:30,BARRIER_WAIT:10  0x01f0  s_waitcnt vmcnt(0)    moe.hip:7\n",
        "\nmoe(int*)\npid 200: 20 samples (host_trap) in 1 dispatch\n\n",
        "  SHARE  COUNT  OFFSET  INSTRUCTION  SOURCE\n",
        " 100.0%     20  0x01f0  -            N/A\n",
    ];
    assert_eq!(annotation.render_rows(usize::MAX), expected.concat());
    assert_eq!(
        annotation
            .kernels
            .iter()
            .map(|kernel| kernel.notes().len())
            .collect::<Vec<_>>(),
        [0, 3]
    );
}

#[test]
fn a_kernel_has_all_of_its_own_instructions_and_none_of_its_neighbours() {
    let mut annotation = annotation();
    let offsets = |annotation: &Annotation| -> Vec<Vec<_>> {
        annotation
            .kernels
            .iter()
            .map(|kernel| kernel.rows.iter().map(|row| row.offset).collect())
            .collect()
    };
    assert_eq!(
        offsets(&annotation),
        [vec![0x1f0, 0x1f4, 0x1fc], vec![0x1f0], vec![0x200]]
    );
    annotation.keep_rows(Order::Offset, 1);
    assert_eq!(offsets(&annotation), [[0x1f0], [0x1f0], [0x200]]);
}

#[test]
fn a_name_may_be_whole_mangled_bare_or_a_part() {
    for (name, count) in [
        ("moe(int*)", 2),
        ("_Z3moePi", 2),
        ("moe_gate", 1),
        ("mo", 3),
        ("other", 0),
    ] {
        let mut annotation = annotation();
        annotation.keep_named(name);
        assert_eq!(annotation.kernels.len(), count, "{name}");
    }
}

#[test]
fn thirty_two_lanes_fill_a_radeons_wave() {
    let actor = Actor::new(1, 100);
    let rows = vec![actor.kernel(1, "moe"), samples(actor, 1, 0x1f0, 5, None)];
    let recording = Recording::of(&[actor.start("one"), rows].concat());
    let percent = || {
        let annotation = Annotation::load(&Trace::open([&recording.path]).unwrap()).unwrap();
        annotation.kernels[0].rows[0].active_thread_percent
    };
    assert_eq!(percent(), Some(50.0));
    recording.edit("UPDATE rocpd_info_agent{set} SET name = 'gfx1201'");
    assert_eq!(percent(), Some(100.0));
}
