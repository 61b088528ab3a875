//! HIP's calls. Each costs two readings of the clock and one record, and calls that HIP makes to itself cost nothing.

mod table;

use super::{call_context, libraries::Library, library_watcher::Found, send, wants};
use crate::clock;
use gpu_trace_common::{
    hip::{COUNT, FUNCTIONS, Function},
    timeline::{CallContext, HIP_CALLS, HipCall, PER_THREAD_STREAM},
};
use std::sync::LazyLock;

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
            allocates: match name {
                "hipMalloc"
                | "hipExtMallocWithFlags"
                | "hipMallocAsync"
                | "hipMallocFromPoolAsync" => &[1],
                "hipMallocPitch" | "hipMemAllocPitch" => &[2, 3],
                "hipMalloc3D" => &[6, 7, 8],
                _ => &[],
            },
            is_per_thread: name.ends_with("_spt"),
        }
    }
}

pub fn find(library: &Library) -> Found {
    LazyLock::force(&TRAITS);
    // It calls HIP, which may be hooked already.
    call_context::unrecorded(|| table::find(library))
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
        let traits = TRAITS[function];
        let stream = match stream {
            // SAFETY: HIP is about to read it too. Both kinds of configuration have the stream here.
            None if traits.has_configuration && first != 0 => unsafe {
                (first as *const u64).add(4).read()
            },
            stream => stream.unwrap_or(0),
        };
        let stream = if traits.is_per_thread && stream == 0 {
            PER_THREAD_STREAM
        } else {
            stream
        };
        let graph = if traits.names_graph { first } else { 0 };
        let cause = CallContext {
            call: call_context::next_number(),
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
        if traits.may_block {
            Self(call).announce();
        }
        Some(Self(call))
    }

    #[inline(never)]
    fn announce(&self) {
        send(|tid| HipCall { tid, ..self.0 }, &[]);
    }

    #[inline(never)]
    fn exit(&self, result: u64) {
        let &Self(call) = self;
        let end = clock::now();
        call_context::set(CallContext {
            marker: call_context::current().marker,
            ..CallContext::default()
        });
        let result = if TRAITS[usize::from(call.function)].has_status {
            result as u16
        } else {
            0
        };
        if wants(HIP_CALLS) {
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
