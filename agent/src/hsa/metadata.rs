//! Reads, from a code object's metadata, which of the arguments that the runtime appends to a kernel's own are pointers.
//!
//! HIP fills in only the hidden arguments that it has a use for. The other bytes keep whatever an earlier launch left
//! there, such as the address of a pinned buffer that the kernel knows nothing of.

use rmpv::ValueRef;
use rustc_hash::FxHashMap;
use zerocopy::FromBytes;

/// These are the `.value_kind`s of the hidden pointers, as in LLVM's `AMDGPUUsage`.
const POINTERS: [&str; 3] = [
    "hidden_hostcall_buffer",
    "hidden_printf_buffer",
    "hidden_heap_v1",
];

/// This says where a kernel's hidden arguments start, and which of them are pointers.
#[derive(Debug, PartialEq)]
pub struct HiddenArguments {
    /// The offset of the first hidden argument.
    start: usize,
    pointers: Vec<usize>,
}

impl HiddenArguments {
    /// Zeroes all hidden arguments but the pointers.
    pub fn keep_pointers(&self, arguments: &mut [u8]) {
        for (offset, byte) in arguments.iter_mut().enumerate().skip(self.start) {
            if !self
                .pointers
                .iter()
                .any(|&start| (start..start + size_of::<usize>()).contains(&offset))
            {
                *byte = 0;
            }
        }
    }
}

/// Returns the hidden arguments of each kernel that has any, by its symbol. `notes` is the code object's segment of
/// notes.
pub fn hidden_arguments(notes: &[u8]) -> FxHashMap<Vec<u8>, HiddenArguments> {
    let metadata =
        metadata_note(notes).and_then(|mut bytes| rmpv::decode::read_value_ref(&mut bytes).ok());
    let kernels = metadata
        .as_ref()
        .and_then(|metadata| field(metadata, "amdhsa.kernels")?.as_array());
    kernels
        .into_iter()
        .flatten()
        .filter_map(of_kernel)
        .collect()
}

fn of_kernel(kernel: &ValueRef) -> Option<(Vec<u8>, HiddenArguments)> {
    let mut start = None;
    let mut pointers = Vec::new();
    for argument in field(kernel, ".args")?.as_array()? {
        let kind = text(field(argument, ".value_kind")?)?;
        let offset = field(argument, ".offset")?.as_u64()? as usize;
        if kind.starts_with("hidden_") {
            start.get_or_insert(offset);
        } else {
            // Only the hidden arguments behind the last of the kernel's own count.
            start = None;
        }
        if POINTERS.contains(&kind) {
            pointers.push(offset);
        }
    }
    Some((
        text(field(kernel, ".symbol")?)?.into(),
        HiddenArguments {
            start: start?,
            pointers,
        },
    ))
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
fn metadata_note(mut notes: &[u8]) -> Option<&[u8]> {
    const AMDGPU_METADATA: u32 = 32;
    loop {
        let ([name, length, kind], rest) = <[u32; 3]>::read_from_prefix(notes).ok()?;
        let contents = rest.get((name as usize).next_multiple_of(4)..)?;
        if kind == AMDGPU_METADATA {
            return contents.get(..length as usize);
        }
        notes = contents.get((length as usize).next_multiple_of(4)..)?;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use rmpv::Value;
    use zerocopy::IntoBytes;

    #[test]
    fn only_the_hidden_arguments_that_point_somewhere_are_kept() {
        let argument = |(kind, offset): (&str, u64)| {
            Value::Map(vec![
                (".value_kind".into(), kind.into()),
                (".offset".into(), offset.into()),
            ])
        };
        let arguments = [
            ("global_buffer", 0),
            ("hidden_block_count_x", 8),
            ("hidden_hostcall_buffer", 16),
        ];
        let kernel = vec![
            (".symbol".into(), "k.kd".into()),
            (".args".into(), Value::Array(arguments.map(argument).into())),
        ];
        let mut metadata = Vec::new();
        let kernels = Value::Map(vec![(
            "amdhsa.kernels".into(),
            Value::Array(vec![Value::Map(kernel)]),
        )]);
        rmpv::encode::write_value(&mut metadata, &kernels).unwrap();
        let other_note = [1u32, 2, 3, 0, 0];
        let notes = [
            other_note.as_bytes(),
            [7, metadata.len() as u32, 32].as_bytes(),
            b"AMDGPU\0\0",
            &metadata,
        ]
        .concat();

        let mut words = [1u64, 2, 3, 4];
        hidden_arguments(&notes)[&b"k.kd"[..]].keep_pointers(words.as_mut_bytes());
        assert_eq!(words, [1, 0, 3, 0]);
        assert!(hidden_arguments(&notes[..notes.len() - 1]).is_empty());
    }
}
