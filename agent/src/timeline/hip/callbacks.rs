//! HIP 5.2 has two callbacks for each function: one lends it room for the arguments, and the other is then told of the
//! entry and the exit. Where another tool has set them, we use its room and pass each call on.

use super::{Call, HeldSignal};
use crate::timeline::{
    libraries::Library,
    scout::{Found, Route},
};
use gpu_trace_common::hip::FUNCTIONS;
use std::{
    cell::{Cell, UnsafeCell},
    ffi::{CStr, c_char},
    mem::transmute,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};

const MAX_IDS: u32 = 1024;
/// In words of HIP's own list: where the callbacks of id 0 would be, and how far apart they are.
const FIRST: usize = 6;
const STRIDE: usize = 5;
/// In words of `hip_api_data_t`, which has 104.
const PHASE: usize = 1;
const ARGUMENTS: usize = 2;
const ROOM: usize = 192;

type Register = extern "C" fn(u32, usize, usize) -> u32;
type Remove = extern "C" fn(u32) -> u32;
type Callback = unsafe extern "C" fn(u32, u32, *const u64, usize);

struct Callbacks {
    functions: Vec<Function>,
    register: Register,
    register_lender: Register,
    remove_lender: Remove,
}

struct Function {
    id: u32,
    /// A position in [`FUNCTIONS`].
    index: usize,
    /// HIP's own words: the lender, its argument, the callback and its argument.
    words: &'static [AtomicUsize; 4],
}

/// The argument of [`callback`]. Never freed, as a call may outlast the recording.
struct Context {
    index: usize,
    other: Option<Callback>,
    others_argument: usize,
}

pub fn find(library: &Library) -> Found {
    let callbacks = callbacks(library).ok_or("its HIP keeps its callbacks in an unknown way")?;
    library.code().take(1).for_each(HeldSignal::expect_from);
    Ok(Box::new(callbacks))
}

fn callbacks(library: &Library) -> Option<Callbacks> {
    // SAFETY: these are their types.
    let (name_of, register, register_lender, remove_lender) = unsafe {
        (
            library.function::<extern "C" fn(u32) -> *const c_char>(c"hipApiName")?,
            library.function(c"hipRegisterApiCallback")?,
            library.function(c"hipRegisterActivityCallback")?,
            library.function(c"hipRemoveActivityCallback")?,
        )
    };
    // There is no getter. The first address that the setter takes is that of the list.
    let is_lea = |[prefix, opcode, mode]: [u8; 3]| prefix & 0xf8 == 0x48 && opcode == 0x8d && mode & 0xc7 == 5;
    let list = library.variables_named_by(c"hipRegisterApiCallback", is_lea)?;
    let function = |id| {
        // SAFETY: it has a name for any id.
        let name = unsafe { CStr::from_ptr(name_of(id)) }.to_str().ok()?;
        let name = if name == "hipGetDeviceProperties" { "hipGetDevicePropertiesR0000" } else { name };
        let index = FUNCTIONS.iter().position(|function| function.name == name)?;
        Some(Function { id, index, words: list.get(FIRST + STRIDE * id as usize..)?.first_chunk()? })
    };
    let functions = (1..MAX_IDS).filter_map(function).collect();
    Some(Callbacks { functions, register, register_lender, remove_lender }).filter(Callbacks::is_as_assumed)
}

impl Callbacks {
    /// Sets the first and the last callback that seem to be free to a null with a telling argument, and looks for that.
    fn is_as_assumed(&self) -> bool {
        let lands = |Function { id, words, .. }: &Function| {
            let (token, [.., function, argument]) = (std::ptr::from_ref(self) as usize, words);
            function.load(Relaxed) != 0 || {
                (self.register)(*id, 0, token);
                let has_landed = argument.load(Relaxed) == token;
                (self.register)(*id, 0, 0);
                has_landed
            }
        };
        self.functions.first().is_some_and(lands) && self.functions.last().is_some_and(lands)
    }
}

impl Route for Callbacks {
    fn hook(&self) {
        for &Function { id, index, words } in &self.functions {
            let [lender, _, other, others_argument] = words.each_ref().map(|word| word.load(Relaxed));
            if other != callback as *const () as usize {
                // SAFETY: HIP calls it as one.
                let other = unsafe { transmute::<usize, Option<Callback>>(other) };
                let context = Box::into_raw(Box::new(Context { index, other, others_argument }));
                (self.register)(id, callback as *const () as usize, context as usize);
            }
            if lender == 0 {
                (self.register_lender)(id, lend as *const () as usize, 1);
            }
        }
    }

    fn renew(&self) {
        self.hook();
    }

    fn unhook(&self) {
        for &Function { id, words, .. } in &self.functions {
            let [lender, _, function, context] = words.each_ref().map(|word| word.load(Relaxed));
            if lender == lend as *const () as usize {
                (self.remove_lender)(id);
            }
            if function == callback as *const () as usize {
                // SAFETY: it was registered with our callback.
                let Context { other, others_argument, .. } = unsafe { (context as *const Context).read() };
                (self.register)(id, other.map_or(0, |other| other as usize), others_argument);
            }
        }
    }
}

/// `argument` is 0 at a call's entry, and ours at its exit.
extern "C" fn lend(_id: u32, _record: usize, _data: usize, argument: usize) -> *mut u64 {
    thread_local!(static DATA: UnsafeCell<[u64; ROOM]> = const { UnsafeCell::new([0; ROOM]) });
    let data = DATA.with(UnsafeCell::get).cast::<u64>();
    if argument == 0 {
        // SAFETY: it is this thread's own.
        unsafe { data.add(PHASE).write(0) };
    }
    data
}

unsafe extern "C" fn callback(domain: u32, id: u32, data: *const u64, context: usize) {
    thread_local! {
        static OPEN: Cell<Option<Call>> = const { Cell::new(None) };
        static DEPTH: Cell<u32> = const { Cell::new(0) };
    }
    // SAFETY: HIP passes what we registered, and a `hip_api_data_t` that it has filled in for this function.
    unsafe {
        let Context { index, other, others_argument } = (context as *const Context).read();
        other.inspect(|other| other(domain, id, data, others_argument));
        let word = |at| data.add(at).read();
        let is_entry = word(PHASE) as u32 == 0;
        DEPTH.set(if is_entry { DEPTH.get() + 1 } else { DEPTH.get().saturating_sub(1) });
        match (is_entry, DEPTH.get()) {
            (true, 1) => OPEN.set(Call::enter(index, FUNCTIONS[index].stream_in_data.map(word), word(ARGUMENTS))),
            (false, 0) => _ = OPEN.take().inspect(|call| call.exit(0)),
            _ => {}
        }
    }
}
