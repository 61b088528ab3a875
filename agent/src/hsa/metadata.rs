//! Reads the layout of each kernel's arguments from a code object's metadata.
//!
//! The descriptor of a kernel that was written in assembly, as rocBLAS's are, gives no size for them.
//!
//! HIP appends hidden arguments to a kernel's own, and fills in only those that it has a use for. The other bytes keep
//! whatever an earlier launch left there, such as the address of a pinned buffer that the kernel knows nothing of.

use rmpv::ValueRef;
use rustc_hash::FxHashMap;
use zerocopy::FromBytes;

/// These are the `.value_kind`s of the hidden pointers, as in LLVM's `AMDGPUUsage`.
const POINTERS: [&str; 3] = [
    "hidden_hostcall_buffer",
    "hidden_printf_buffer",
    "hidden_heap_v1",
];

/// This says how long a kernel's arguments are, where the hidden ones start, and which of those are pointers.
#[derive(Debug, PartialEq)]
pub struct ArgumentLayout {
    pub bytes: usize,
    /// The offset of the first hidden argument.
    hidden_start: Option<usize>,
    hidden_pointers: Vec<usize>,
}

impl ArgumentLayout {
    /// Zeroes all hidden arguments but the pointers.
    pub fn clear_leftovers(&self, arguments: &mut [u8]) {
        let Some(hidden_start) = self.hidden_start else {
            return;
        };
        for (offset, byte) in arguments.iter_mut().enumerate().skip(hidden_start) {
            if !self
                .hidden_pointers
                .iter()
                .any(|&start| (start..start + size_of::<usize>()).contains(&offset))
            {
                *byte = 0;
            }
        }
    }
}

/// Returns the layout of each kernel's arguments, by its symbol. `notes` is the code object's segment of notes.
pub fn argument_layouts(mut notes: &[u8]) -> FxHashMap<Vec<u8>, ArgumentLayout> {
    let mut layouts = FxHashMap::default();
    // A code object that was linked from several, as rocBLAS's are, has a note for each.
    while let Some(mut note) = next_metadata_note(&mut notes) {
        if let Ok(metadata) = rmpv::decode::read_value_ref(&mut note)
            && let Some(kernels) = field(&metadata, "amdhsa.kernels").and_then(ValueRef::as_array)
        {
            layouts.extend(kernels.iter().filter_map(of_kernel));
        }
    }
    layouts
}

fn of_kernel(kernel: &ValueRef) -> Option<(Vec<u8>, ArgumentLayout)> {
    let bytes = field(kernel, ".kernarg_segment_size")?.as_u64()?;
    let mut layout = ArgumentLayout {
        bytes: u32::try_from(bytes).ok()? as usize,
        hidden_start: None,
        hidden_pointers: Vec::new(),
    };
    let arguments = field(kernel, ".args").and_then(ValueRef::as_array);
    for argument in arguments.into_iter().flatten() {
        let kind = text(field(argument, ".value_kind")?)?;
        let offset = field(argument, ".offset")?.as_u64()? as usize;
        if kind.starts_with("hidden_") {
            layout.hidden_start.get_or_insert(offset);
        } else {
            // Only the hidden arguments behind the last of the kernel's own count.
            layout.hidden_start = None;
        }
        if POINTERS.contains(&kind) {
            layout.hidden_pointers.push(offset);
        }
    }
    Some((text(field(kernel, ".symbol")?)?.into(), layout))
}

fn field<'a>(map: &'a ValueRef<'a>, name: &str) -> Option<&'a ValueRef<'a>> {
    let ValueRef::Map(entries) = map else {
        return None;
    };
    entries
        .iter()
        .find(|(key, _)| text(key) == Some(name))
        .map(|(_, value)| value)
}

fn text<'a>(value: &'a ValueRef) -> Option<&'a str> {
    let ValueRef::String(string) = value else {
        return None;
    };
    string.as_str()
}

/// A note has the lengths of its name and its contents, and its type. Then come those two, each padded to four bytes.
fn next_metadata_note<'a>(notes: &mut &'a [u8]) -> Option<&'a [u8]> {
    const AMDGPU_METADATA: u32 = 32;
    loop {
        let ([name, length, kind], rest) = <[u32; 3]>::read_from_prefix(notes).ok()?;
        let contents = rest.get((name as usize).next_multiple_of(4)..)?;
        let end = (length as usize).next_multiple_of(4);
        *notes = contents.get(end..).unwrap_or_default();
        if kind == AMDGPU_METADATA {
            return contents.get(..length as usize);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use rmpv::Value;
    use zerocopy::IntoBytes;

    /// The note of a code object with one kernel, whose arguments take eight bytes each.
    fn note(symbol: &str, kinds: &[&str]) -> Vec<u8> {
        let argument = |(index, &kind): (usize, &&str)| {
            Value::Map(vec![
                (".value_kind".into(), kind.into()),
                (".offset".into(), (8 * index).into()),
            ])
        };
        let kernel = vec![
            (".symbol".into(), symbol.into()),
            (".kernarg_segment_size".into(), (8 * kinds.len()).into()),
            (
                ".args".into(),
                kinds.iter().enumerate().map(argument).collect(),
            ),
        ];
        let mut metadata = Vec::new();
        let kernels = Value::Map(vec![(
            "amdhsa.kernels".into(),
            Value::Array(vec![Value::Map(kernel)]),
        )]);
        rmpv::encode::write_value(&mut metadata, &kernels).unwrap();
        let mut note = [
            [7, metadata.len() as u32, 32].as_bytes(),
            b"AMDGPU\0\0",
            &metadata,
        ]
        .concat();
        note.resize(note.len().next_multiple_of(4), 0);
        note
    }

    #[test]
    fn only_the_hidden_arguments_that_point_somewhere_are_kept() {
        let kinds = [
            "global_buffer",
            "hidden_block_count_x",
            "hidden_hostcall_buffer",
        ];
        let other_note = [1u32, 2, 3, 0, 0];
        let notes = [other_note.as_bytes(), &note("k.kd", &kinds)].concat();

        let mut words = [1u64, 2, 3, 4];
        argument_layouts(&notes)[&b"k.kd"[..]].clear_leftovers(words.as_mut_bytes());
        assert_eq!(words, [1, 0, 3, 0]);
        assert!(argument_layouts(&notes[..notes.len() - 4]).is_empty());
    }

    #[test]
    fn each_linked_kernel_has_its_size_and_keeps_its_own_arguments() {
        let notes = [
            note("a.kd", &["by_value"]),
            note("b.kd", &["global_buffer"; 2]),
        ]
        .concat();
        let layouts = argument_layouts(&notes);
        assert_eq!(layouts[&b"a.kd"[..]].bytes, 8);
        assert_eq!(layouts[&b"b.kd"[..]].bytes, 16);

        let mut words = [1u64, 2];
        layouts[&b"b.kd"[..]].clear_leftovers(words.as_mut_bytes());
        assert_eq!(words, [1, 2]);
    }
}
