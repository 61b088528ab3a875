//! The counters of a roofline, and the work that follows from them.

use std::collections::BTreeMap;

use gpu_trace_common::gfx::{Architecture, KNOWN};
use serde::Serialize;
use strum::VariantArray;

/// Names something of which a GPU can do only so much in a second.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, VariantArray)]
#[serde(rename_all = "snake_case")]
pub enum Resource {
    VectorF16,
    VectorF32,
    VectorF64,
    MatrixF16,
    MatrixBf16,
    MatrixF32,
    MatrixF64,
    MatrixI8,
    MatrixF8,
    MatrixF6F4,
    /// Vector instructions of every kind. This also shows work on integers, and packed work, in full.
    VectorInstructions,
    Lds,
    L2,
    Memory,
}

use Resource::*;

/// Counters, each with what one count amounts to.
type Terms = Vec<(String, f64)>;

const L2_WRITES: (&str, f64) = ("TCP_TCC_WRITE_REQ_sum", 64.0);

impl Resource {
    /// Those that an architecture has counters for.
    pub(super) fn all_of(target: &str) -> impl Iterator<Item = Self> {
        Self::VARIANTS
            .iter()
            .copied()
            .filter(|it| !it.terms(target).is_empty())
    }

    pub fn text(self) -> &'static str {
        match self {
            VectorF16 => "vector f16",
            VectorF32 => "vector f32",
            VectorF64 => "vector f64",
            MatrixF16 => "matrix f16",
            MatrixBf16 => "matrix bf16",
            MatrixF32 => "matrix f32",
            MatrixF64 => "matrix f64",
            MatrixI8 => "matrix i8",
            MatrixF8 => "matrix f8",
            MatrixF6F4 => "matrix f6 and f4",
            VectorInstructions => "vector instructions",
            Lds => "LDS cycles",
            L2 => "L2",
            Memory => "memory",
        }
    }

    pub fn is_operations(self) -> bool {
        !matches!(self, VectorInstructions | Lds | L2 | Memory)
    }

    pub fn is_floating_point(self) -> bool {
        self.is_operations() && self != MatrixI8
    }

    pub fn is_compute(self) -> bool {
        !matches!(self, Lds | L2 | Memory)
    }

    fn terms(self, target: &str) -> Terms {
        let architecture = Architecture::of(target);
        let Some(target) = architecture.counters_of else {
            return Terms::new();
        };
        let named = |terms: &[(&str, f64)]| {
            terms
                .iter()
                .map(|&(name, factor)| (name.into(), factor))
                .collect()
        };
        let vector = |precision: &str| {
            let kinds = [("ADD", 1.0), ("MUL", 1.0), ("FMA", 2.0), ("TRANS", 1.0)];
            kinds
                .map(|(kind, operations)| {
                    (
                        format!("SQ_INSTS_VALU_{kind}_{precision}"),
                        64.0 * operations,
                    )
                })
                .into()
        };
        let matrix =
            |precision: &str| vec![(format!("SQ_INSTS_VALU_MFMA_MOPS_{precision}"), 512.0)];
        let is_radeon = architecture.wave_size == 32;
        match self {
            VectorInstructions => named(&[("SQ_INSTS_VALU", 1.0)]),
            // Without its writes, which it cannot count by size, the figure would mislead.
            Memory if target == "gfx1201" => Terms::new(),
            Memory => named(&[("FETCH_SIZE", 1024.0), ("WRITE_SIZE", 1024.0)]),
            Lds if is_radeon => named(&[("SQC_LDS_IDX_ACTIVE", 1.0)]),
            _ if is_radeon => Terms::new(),
            Lds => named(&[("SQ_LDS_IDX_ACTIVE", 1.0)]),
            L2 => named(&[
                (
                    "TCP_TCC_READ_REQ_sum",
                    if target == "gfx90a" { 64.0 } else { 128.0 },
                ),
                L2_WRITES,
                ("TCP_TCC_ATOMIC_WITH_RET_REQ_sum", 64.0),
                ("TCP_TCC_ATOMIC_WITHOUT_RET_REQ_sum", 64.0),
            ]),
            VectorF16 => vector("F16"),
            VectorF32 => vector("F32"),
            VectorF64 => vector("F64"),
            MatrixF16 => matrix("F16"),
            MatrixBf16 => matrix("BF16"),
            MatrixF32 => matrix("F32"),
            MatrixF64 => matrix("F64"),
            MatrixI8 => matrix("I8"),
            MatrixF8 if target != "gfx90a" => matrix("F8"),
            MatrixF6F4 if target == "gfx950" => matrix("F6F4"),
            MatrixF8 | MatrixF6F4 => Terms::new(),
        }
    }
}

/// The counters of the LDS's cycles, and of those among them that bank conflicts cost.
fn lds_counters(target: &str) -> Option<[String; 2]> {
    let (active, _) = Lds.terms(target).pop()?;
    let conflicts = active.replace("IDX_ACTIVE", "BANK_CONFLICT");
    Some([active, conflicts])
}

/// What `record --roofline` counts on an architecture. It is empty if that has no roofline.
pub fn counter_names(target: &str) -> Vec<String> {
    let terms = Resource::VARIANTS.iter().flat_map(|it| it.terms(target));
    let conflicts = lds_counters(target).map(|[_, conflicts]| conflicts);
    terms.map(|(name, _)| name).chain(conflicts).collect()
}

/// Whether it counts that on any architecture.
pub fn is_roofline_counter(name: &str) -> bool {
    static NAMES: std::sync::LazyLock<std::collections::BTreeSet<String>> =
        std::sync::LazyLock::new(|| {
            KNOWN
                .iter()
                .flat_map(|(target, _)| counter_names(target))
                .collect()
        });
    NAMES.contains(name)
}

/// Adds up the counters of one shape.
///
/// Under rotation each counter comes from other launches, which may differ in their work. So each is held against the
/// time of the very launches that it was counted in.
#[derive(Clone, Debug, Default)]
pub struct Counts {
    pub(super) launches: u64,
    nanoseconds: f64,
    by_name: BTreeMap<String, Sum>,
}

#[derive(Clone, Copy, Debug, Default)]
struct Sum {
    count: f64,
    launches: f64,
    nanoseconds: f64,
}

/// Says how much of a resource one launch used.
#[derive(Default)]
pub(super) struct Work {
    pub amount: f64,
    pub per_second: f64,
}

impl Counts {
    pub fn add_launch(&mut self, nanoseconds: u64) {
        self.launches += 1;
        self.nanoseconds += nanoseconds as f64;
    }

    /// Adds a counter's value in a launch that took so long.
    pub fn add(&mut self, name: &str, count: f64, nanoseconds: u64) {
        let sum = self.by_name.entry(name.to_owned()).or_default();
        sum.count += count;
        sum.launches += 1.0;
        sum.nanoseconds += nanoseconds.max(1) as f64;
    }

    pub(super) fn mean_ns(&self) -> u64 {
        (self.nanoseconds / self.launches as f64) as u64
    }

    /// `None` unless all its counters have a value.
    pub(super) fn work(&self, resource: Resource, target: &str) -> Option<Work> {
        let mut work = Work::default();
        for (name, factor) in resource.terms(target) {
            let sum = self.by_name.get(&name)?;
            work.amount += factor * sum.count / sum.launches;
            work.per_second += factor * 1e9 * sum.count / sum.nanoseconds;
        }
        Some(work)
    }

    /// What one launch wrote to L2.
    pub(super) fn l2_written_bytes(&self) -> Option<f64> {
        let (name, bytes) = L2_WRITES;
        let sum = self.by_name.get(name)?;
        Some(bytes * sum.count / sum.launches)
    }

    /// `None` if the LDS was not used.
    pub(super) fn lds_conflict_share(&self, target: &str) -> Option<f64> {
        let [active, conflicts] = lds_counters(target)?.map(|name| {
            let sum = self.by_name.get(&name)?;
            Some(sum.count / sum.launches)
        });
        Some((conflicts? / active.filter(|&cycles| cycles > 0.0)?).min(1.0))
    }
}
