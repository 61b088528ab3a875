//! Tells by its name whether a kernel is a collective: one that waits for other GPUs, and writes their memory.

/// These begin a word in the names of the kernels of RCCL, MSCCL and vLLM.
const LIBRARIES: [&str; 5] = ["nccl", "rccl", "msccl", "crossdevice", "quickreduce"];
/// "Reduce", "gather" and "broadcast" alone are missing, as most kernels with those names work on one GPU.
const OPERATIONS: [&str; 6] = [
    "allreduce",
    "allgather",
    "alltoall",
    "all2all",
    "reducescatter",
    "sendrecv",
];
/// These make another word of "all".
const PREFIXES: [&str; 2] = ["sm", "over"];

/// `name` is demangled. Case and underscores do not matter, and neither do the types of its parameters.
pub fn is_collective(name: &str) -> bool {
    let name = name.as_bytes();
    let mut depth = 0_usize;
    for (position, &letter) in name.iter().enumerate() {
        depth += usize::from(letter == b'(');
        depth = depth.saturating_sub(usize::from(letter == b')'));
        if depth > 0 || !letter.is_ascii_alphabetic() {
            continue;
        }
        let (before, rest) = name.split_at(position);
        let starts_word = before.last().is_none_or(|last| {
            !last.is_ascii_alphabetic() || last.is_ascii_lowercase() && letter.is_ascii_uppercase()
        });
        let is_match = if starts_word {
            let mut known = LIBRARIES.iter().chain(&OPERATIONS);
            known.any(|words| starts_with_words(rest, words))
        } else {
            // A name may run its words together, as `oneshotallreduce` does.
            OPERATIONS.iter().any(|it| rest.starts_with(it.as_bytes()))
                && !PREFIXES.iter().any(|it| before.ends_with(it.as_bytes()))
        };
        if is_match {
            return true;
        }
    }
    false
}

fn starts_with_words(text: &[u8], words: &str) -> bool {
    let letters = text.iter().filter(|&&letter| letter != b'_');
    let letters = letters.map(u8::to_ascii_lowercase);
    letters.take(words.len()).eq(words.bytes())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_kernels_of_libraries_and_custom_ones_are_collectives() {
        for name in [
            "ncclDevKernel_Generic_4(ncclDevKernelArgsStorage<4096ul>)",
            "ncclKernel_Broadcast_RING_LL",
            "rccl_main_kernel",
            "mscclKernel_Sum_half",
            "void meta::ddaAllReduceFlatIpc<float>(float*)",
            "void vllm::cross_device_reduce_1stage<half, 8>(int)",
            "(anonymous namespace)::ring_all_reduce(int*)",
            "oneshotallreduce",
            "fused_ALLGATHER_gemm",
            "ReduceScatterKernel",
            "moe_all_to_all",
        ] {
            assert!(is_collective(name), "{name}");
        }
    }

    #[test]
    fn kernels_that_only_sound_like_them_are_none() {
        for name in [
            "small_reduce_kernel",
            "smallReduce",
            "smallreduce",
            "overall_gather",
            "broadcast_bias",
            "scatter_reduce",
            "syncClear",
            "gemm<cutlass::gemm::collective::CollectiveMma<4> >",
            "fill(ncclComm*, AllReduceArguments)",
            "",
        ] {
            assert!(!is_collective(name), "{name}");
        }
    }
}
