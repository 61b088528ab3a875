//! HIP's calls. Each costs two readings of the clock and one record, and calls that HIP makes to itself cost nothing.

mod copies;
mod graphs;
mod table;
mod tracer_callback;

use self::{copies::Signature, graphs::GraphCall};
use super::{call_context, libraries::Library, library_watcher::Found, pause, send, wants};
use crate::{agent, clock, environment, link::Link, stacks};
use gpu_trace_common::{
    hip::{COUNT, DIRECT_DISPATCH_VARIABLE, FUNCTIONS, Function},
    timeline::{
        CallContext, HIP_CALLS, HipCall, LIBRARY_CALLS, PER_THREAD_STREAM, SELECTED_REGIONS, STACKS,
    },
};
use std::{
    cell::Cell,
    sync::{
        LazyLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

/// Whether HIP submits work inside the call that asks for it. It is set before any copy is recorded.
static IS_DIRECT: AtomicBool = AtomicBool::new(true);

thread_local! {
    /// The stream that the thread last gave to `hipConfigureCall`.
    static CONFIGURED_STREAM: Cell<u64> = const { Cell::new(0) };
}

/// The traits are computed before the first hook is installed.
static TRAITS: LazyLock<[Traits; COUNT]> = LazyLock::new(|| FUNCTIONS.each_ref().map(Traits::of));

/// What a function's name says about it.
#[derive(Clone, Copy)]
struct Traits {
    may_block: bool,
    has_status: bool,
    names_graph: bool,
    /// Its first argument points to a launch's configuration, which has the stream.
    has_configuration: bool,
    /// It gives the stream of the next function that `takes_stream`.
    leaves_stream: bool,
    takes_stream: bool,
    /// The collector must hear of it even during a pause, as the handle may be reused.
    destroys: bool,
    copies: Option<Signature>,
    graph_call: Option<GraphCall>,
    /// No stream means the thread's own.
    is_per_thread: bool,
    /// It allocates as many bytes of device memory as the product of these words of its arguments, if there are any.
    allocates: &'static [usize],
}

impl Traits {
    fn of(function @ &Function { name, .. }: &Function) -> Self {
        let has_any = |parts: &[&str]| parts.iter().any(|part| name.contains(part));
        Self {
            may_block: has_any(&["Synchronize", "hipMemcpy", "Free"])
                && !has_any(&["Async", "Graph"]),
            has_status: !has_any(&[
                "ApiName",
                "hipGetError",
                "NameRef",
                "CreateChannelDesc",
                "GetStreamDeviceId",
            ]),
            names_graph: function.launches_graph() || function.destroys_graph(),
            has_configuration: matches!(name, "hipLaunchKernelExC" | "hipDrvLaunchKernelEx"),
            leaves_stream: name == "hipConfigureCall",
            takes_stream: name == "hipLaunchByPtr",
            destroys: function.destroys_graph() || function.destroys_stream(),
            copies: Signature::of(name),
            graph_call: GraphCall::of(function),
            allocates: match name {
                "hipMalloc"
                | "hipExtMallocWithFlags"
                | "hipMallocManaged"
                | "hipMemCreate"
                | "hipMallocAsync"
                | "hipMallocFromPoolAsync" => &[1],
                "hipMallocPitch" | "hipMemAllocPitch" => &[2, 3],
                "hipMalloc3D" => &[6, 7, 8],
                _ => &[],
            },
            is_per_thread: name.ends_with("_spt"),
        }
    }

    /// The stream of a call, given any that is among its arguments, and the first of those.
    #[inline(always)]
    fn stream(&self, stream: Option<u64>, first: u64) -> u64 {
        let stream = match stream {
            // SAFETY: HIP reads it too. Both kinds of configuration have the stream here.
            None if self.has_configuration && first != 0 => unsafe {
                (first as *const u64).add(4).read()
            },
            None if self.takes_stream => CONFIGURED_STREAM.get(),
            stream => stream.unwrap_or(0),
        };
        if self.leaves_stream {
            CONFIGURED_STREAM.set(stream);
        }
        if self.is_per_thread && stream == 0 {
            PER_THREAD_STREAM
        } else {
            stream
        }
    }
}

/// Notes how HIP submits, and remarks on what that hides.
pub fn begin(link: &Link) {
    // HIP reads its switches in this way.
    let is_on =
        |value: String| value == "true" || value.trim().parse().is_ok_and(|it: i64| it != 0);
    let is_direct = environment::value_of(DIRECT_DISPATCH_VARIABLE).is_none_or(is_on);
    IS_DIRECT.store(is_direct, Relaxed);
    if !is_direct && wants(LIBRARY_CALLS | SELECTED_REGIONS) {
        link.remark(
            "has AMD_DIRECT_DISPATCH off, so HIP's own threads submit its kernels and copies after their calls: \
             they have no call, stream, graph or range, and a pause applies to them when they are submitted",
        );
    }
}

pub fn find(library: &Library) -> Found {
    LazyLock::force(&TRAITS);
    // It calls HIP, which may be hooked already.
    let table = call_context::unrecorded(|| table::find(library));
    tracer_callback::borrow(library, table.is_ok());
    table
}

/// A call that has begun.
#[derive(Clone, Copy)]
struct Call(HipCall);

impl Call {
    /// `first` is the call's first argument. Returns `None` if the call is not to be recorded.
    #[inline(always)]
    fn enter(function: usize, stream: Option<u64>, first: u64) -> Option<Self> {
        let outer = call_context::current();
        if !wants(HIP_CALLS) || outer.call != 0 {
            return None;
        }
        let traits = &TRAITS[function];
        let stream = traits.stream(stream, first);
        let graph = if traits.names_graph { first } else { 0 };
        let cause = CallContext {
            call: if pause::is_on() {
                CallContext::PAUSED
            } else {
                call_context::next_number()
            },
            stream,
            graph,
            ..outer
        };
        call_context::set(cause);
        let call = HipCall {
            start: clock::now(),
            end: 0,
            cause,
            tid: 0,
            function: function as u16,
            result: 0,
        };
        if traits.may_block && !cause.is_paused() {
            Self(call).announce();
        }
        Some(Self(call))
    }

    #[inline(never)]
    fn announce(&self) {
        let mut call = self.0;
        if wants(STACKS) {
            call.cause.stack = agent::with(stacks::current).unwrap_or(0);
        }
        send(|tid| HipCall { tid, ..call }, &[]);
    }

    #[inline(never)]
    fn exit(&self, result: u64) {
        let &Self(mut call) = self;
        let end = clock::now();
        if wants(STACKS) {
            call.cause.stack = stacks::taken_in_call();
        }
        call_context::set(CallContext {
            marker: call_context::current().marker,
            ..CallContext::default()
        });
        let traits = &TRAITS[usize::from(call.function)];
        let result = if traits.has_status { result as u16 } else { 0 };
        if wants(HIP_CALLS) && (traits.destroys || !call.cause.is_paused()) {
            send(
                move |tid| HipCall {
                    end,
                    tid,
                    result,
                    ..call
                },
                &[],
            );
        }
    }
}
